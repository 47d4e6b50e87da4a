"""Failures that a program's exit status need not show: those of its other processes, its threads and its ops."""

from collections.abc import Iterator

from msgspec.structs import replace

from hangbisect.diagnosis import endings, frames, suspect
from hangbisect.diagnosis.failure import Failure
from hangbisect.diagnosis.recording import (
    Began,
    Died,
    EndingsLogged,
    Recording,
    ThreadDied,
    UncaughtError,
    WorkerBegan,
)
from hangbisect.model import messages
from hangbisect.model.call import Call
from hangbisect.model.outcome import Verdict

# An op that never ended counts as stuck only after this many seconds. A program that gives up waits longer.
_STUCK_AFTER = 0.75


def faults(recording: Recording, *, with_unfinished_ops: bool) -> list[Failure]:
    """Return the GPU errors, crashes and stuck ops, which are failures even if the program handled them."""
    found = [*_gpu_errors(recording), *_crashes(recording)]
    if with_unfinished_ops:
        found += _unfinished_ops(recording)
    return sorted(found, key=lambda failure: failure.call.began if failure.call else float("inf"))


def other_errors(recording: Recording) -> list[Failure]:
    """Return the uncaught exceptions and non-zero exits of the program and its workers.

    Those of helper commands, and errors during shutdown, are ignored.
    """
    deaths: list[UncaughtError] = [*recording.events(Died), *recording.events(ThreadDied)]
    counted = [death for death in deaths if _counts(death, recording)]
    # An error that only reports another's failure comes last.
    counted.sort(key=lambda death: (bool(endings.OF_A_CHILD.search(death.with_causes)), death.time))
    exits = [
        Failure("error", f"{endings.process_name(recording, pid)} ended with exit code {code}", None)
        for pid in dict.fromkeys(event.pid for event in recording.events(Began))
        if (code := endings.exit_status(recording, pid) or 0) > 0
        and _was_launched_to_work(pid, recording)
        and endings.signalled_at(recording, pid) is None
        and not endings.uncaught_error(recording, pid)
    ]
    return [*(_of_a_death(death, recording) for death in counted), *exits]


def ended_unseen(recording: Recording) -> list[int]:
    """Return the Pythons that did the work behind a shell, and vanished: they were killed, or called `os._exit`."""
    return [
        event.pid
        for event in recording.events(EndingsLogged)
        if _has_run_an_op(event.pid, recording)
        and _was_launched_to_work(event.pid, recording)
        and not _is_a_worker(event.pid, recording)
        and endings.exit_status(recording, event.pid) is None
        and not (endings.exiting_at(recording, event.pid) or endings.signalled_at(recording, event.pid))
    ]


def _of_a_death(death: UncaughtError, recording: Recording) -> Failure:
    who = death.who if isinstance(death, ThreadDied) else endings.process_name(recording, death.pid)
    call = suspect.call_behind(death, recording)
    error = (call and call.error) or death.message
    verdict = "oom" if messages.OUT_OF_MEMORY.search(error) else _verdict_of_an_error(error, call)
    line = None if call else next(filter(frames.is_users, death.lines), None)
    return Failure(verdict, f"{who} died: {error}{frames.at(line)}", call)


def _verdict_of_an_error(error: str, call: Call | None) -> Verdict:
    is_bad_index = call is not None and messages.may_be_a_bad_index(call.op, error)
    return "hang" if messages.is_gpu_reset(error) and not is_bad_index else "error"


def _gpu_errors(recording: Recording) -> Iterator[Failure]:
    deaths: list[UncaughtError] = [*recording.events(Died), *recording.events(ThreadDied)]
    fatal = [_of_a_death(death, recording) for death in deaths if messages.is_gpu_error(death.with_causes)]
    yield from fatal
    uncaught = [failure.call for failure in fatal]
    for call in suspect.raised_calls(recording):
        if call.error and messages.is_gpu_error(call.error) and call not in uncaught:
            yield Failure(_verdict_of_an_error(call.error, call), call.error, call)


def _crashes(recording: Recording) -> Iterator[Failure]:
    for pid in endings.crashed(recording):
        call = suspect.in_flight_at_crash(recording, pid)
        is_in_an_op = call is not None and suspect.is_an_op(call)
        # Outside an op, a crash may be just what a helper process was started to test for.
        if is_in_an_op or _is_a_worker(pid, recording) or _was_launched_to_work(pid, recording):
            line = None if call else endings.crashed_at(recording, pid)
            who, reason = endings.process_name(recording, pid), endings.crash_reason(recording, pid)
            yield _in_an_op("crash", f"{who} crashed: {reason}{frames.at(line)}", call)


def _in_an_op(verdict: Verdict, message: str, call: Call | None) -> Failure:
    return Failure(verdict, message, call and replace(call, error=message))


def _unfinished_ops(recording: Recording) -> Iterator[Failure]:
    """Yield the ops that never ended, in processes that are not known to have crashed."""
    if not recording.events(EndingsLogged):
        return  # without that log, a process that was ended on purpose looks like one that died
    for pid in recording.rings.keys() - set(endings.crashed(recording)):
        for call in suspect.in_flight(recording, pid):
            if failure := _of_an_unfinished_op(call, recording):
                yield failure


def _of_an_unfinished_op(call: Call, recording: Recording) -> Failure | None:
    pid, who = call.pid, endings.process_name(recording, call.pid)
    if any(event.pid == pid and event.time > call.began for event in recording.events(Began)):
        return None  # the process called exec
    left_at = endings.signalled_at(recording, pid) or endings.exiting_at(recording, pid)
    ended_at, status = endings.ended_at(recording, pid), endings.exit_status(recording, pid)
    if not left_at and ended_at and call.tid == pid and (status or 0) >= 0:
        # Its main thread was in the op, so the process did not choose to leave.
        how = f"with exit code {status}" if status else "and no crash was recorded"
        return _in_an_op("crash", f"{who} died in the middle of an op, {how}", call)
    seconds = (left_at or ended_at or recording.last_time) - call.began
    if seconds < _STUCK_AFTER or not suspect.is_an_op(call) or suspect.is_usual_time(call, seconds, recording):
        return None
    return _in_an_op("hang", f"an op never ended: it had run for {seconds:.1f} s when {who} ended", call)


def _counts(death: UncaughtError, recording: Recording) -> bool:
    """Return whether this exception means that the program's work was not done."""
    pid = death.pid
    # Workers and daemon threads often raise as the program takes them down.
    shutdowns = [endings.exiting_at(recording, member) for member in endings.lineage(recording, pid)]
    if any(time is not None and time < death.time for time in [*shutdowns, endings.signalled_at(recording, pid)]):
        return False
    if endings.OF_A_PEER.search(death.with_causes) or death.message.startswith("EOFError"):
        return False
    if isinstance(death, ThreadDied):
        ran_ops = any(call.thread == death.ident for call in recording.rings.get(pid, ()))
        return ran_ops or any(map(frames.is_users, death.lines))  # and not a library's download or telemetry
    if endings.exit_status(recording, pid) == 0:
        return False  # it called `sys.excepthook` only to print an error
    return _is_a_worker(pid, recording) or _was_launched_to_work(pid, recording)


def _was_launched_to_work(pid: int, recording: Recording) -> bool:
    """Return whether this process is the real program, started by a shell or a launcher that runs no op itself."""
    if _is_a_helper(pid, recording):
        return False
    if recording.cases:
        return _has_run_an_op(pid, recording)
    # No op was run at all. An earlier Python of a shell script may have been a check that is allowed to fail.
    pythons = {event.pid for event in recording.events(Began)}
    return [pid] == [event.pid for event in recording.events(Began) if event.parent not in pythons][-1:]


def _is_a_helper(pid: int, recording: Recording) -> bool:
    """Return whether this process is a helper command that the real program ran, and whose failure it handles."""
    is_forked = all(event.pid != pid for event in recording.events(EndingsLogged))
    if is_forked or _is_a_worker(pid, recording):
        return False
    return any(_has_run_an_op(other, recording) for other in endings.lineage(recording, pid)[1:])


def _is_a_worker(pid: int, recording: Recording) -> bool:
    return any(event.pid == pid for event in recording.events(WorkerBegan))


def _has_run_an_op(pid: int, recording: Recording) -> bool:
    return any(map(suspect.is_an_op, recording.rings.get(pid, ())))
