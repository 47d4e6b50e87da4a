"""How each process of a traced program ended: of an exception, by a signal, or with an exit code."""

import os
import re
from collections.abc import Sequence

from hangbisect.diagnosis import frames
from hangbisect.diagnosis.recording import Began, Died, Ended, Exiting, Reaped, Recording, Signalled
from hangbisect.model.messages import FATAL_ERROR
from hangbisect.model.outcome import Outcome
from hangbisect.under_test.os import exits

# What a parent says when a child has failed, and what a process says when the one it talks to has gone.
OF_A_CHILD = re.compile(
    "ChildFailed|Process(Exited|Raised)|CalledProcessError|BrokenProcessPool|killed by signal|exited unexpectedly"
)
OF_A_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|remote process exited|Timed out wait|SignalException|DistNetwork"
)


def main_pid(recording: Recording) -> int | None:
    """Return the pid of the program's first Python process."""
    return next((event.pid for event in recording.events(Began)), None)


def process_name(recording: Recording, pid: int) -> str:
    rank = recording.rank_of(pid)
    return f"process {pid}" if rank is None else f"rank {rank}"


def uncaught_error(recording: Recording, pid: int | None) -> Died | None:
    return next((death for death in reversed(recording.events(Died)) if death.pid == pid), None)


def exit_status(recording: Recording, pid: int) -> int | None:
    """Return the process's exit code or negated signal number, if it or its parent recorded one."""
    statuses = (event.status for event in recording.events(Reaped) if event.child == pid)
    return next(statuses, recording.exit_codes.get(pid))


def crash_reason(recording: Recording, pid: int) -> str | None:
    """Return what killed the process, such as `Segmentation fault`, unless the program ended it on purpose."""
    _, has_dumped, dump = recording.dumps.get(pid, "").rpartition(FATAL_ERROR)
    if has_dumped:
        return dump.partition("\n")[0]
    status = exit_status(recording, pid) or 0
    if status >= 0 or exits.is_request_to_stop(-status) or signalled_at(recording, pid) is not None:
        return None
    return f"killed by {exits.crash_name(status)}"


def cause_of_death(recording: Recording, pid: int) -> str | None:
    """Return the crash or the exception that ended the process, in one line."""
    death = uncaught_error(recording, pid)
    return crash_reason(recording, pid) or (death.message if death else None)


def crashed_at(recording: Recording, pid: int) -> str | None:
    """Return the user's own line in the thread that crashed."""
    dump = recording.dumps.get(pid, "").rpartition(FATAL_ERROR)[2]
    stack = dump.partition("Current thread")[2].partition("\n\n")[0]
    lines = (f"{path}:{number}" for path, number in re.findall(r'File "(.*)", line (\d+)', stack))
    return next(filter(frames.is_users, lines), None)


def signalled_at(recording: Recording, pid: int) -> float | None:
    """Return when the program last sent this process a signal to end it."""
    return max((event.time for event in _signals_to_end(recording, pid)), default=None)


def was_asked_to_stop(recording: Recording, pid: int) -> bool:
    """Return whether the program sent this process a signal such as SIGTERM, as a pool does when it shuts down."""
    return any(exits.is_request_to_stop(event.number) for event in _signals_to_end(recording, pid))


def _signals_to_end(recording: Recording, pid: int) -> list[Signalled]:
    """Return the stop or kill signals that others sent to `pid`, or to a process group that it may be in."""
    signals = recording.events(Signalled)
    targets = {0, pid, *(-leader for leader in lineage(recording, pid))} if signals else set()
    return [event for event in signals if event.target in targets and event.pid != pid]


def lineage(recording: Recording, pid: int) -> list[int]:
    """Return the pids of the process and its ancestors, up to the first that is not a traced Python."""
    parents = {event.pid: event.parent for event in recording.events(Began)}
    family = [pid]
    while family[-1] in parents and parents[family[-1]] not in family:
        family.append(parents[family[-1]])
    return family


def exiting_at(recording: Recording, pid: int) -> float | None:
    """Return when the process began an orderly exit, if it did."""
    return next((event.time for event in recording.events(Exiting) if event.pid == pid), None)


def ended_at(recording: Recording, pid: int) -> float | None:
    """Return when the process was seen to be gone. None if it outlived the program."""
    return next((event.time for event in recording.events(Ended) if event.pid == pid), None)


def has_left_all_work_running(program: Sequence[str], recording: Recording, outcome: Outcome) -> bool:
    """Return whether the command ended before any process that uses torch, or failing that before any Python."""
    left = set(outcome.left_running)
    if workers := set(recording.rings) or {event.pid for event in recording.events(Began)}:
        return workers <= left
    return bool(left) and not is_python(program)


def is_python(program: Sequence[str]) -> bool:
    """Return whether the command is a Python itself, and not a shell or a launcher."""
    return "python" in os.path.basename(program[0])


def first_to_fail(recording: Recording) -> int | None:
    """Return the process that made a failed program fail. Others may have died because it did."""
    deaths, main = recording.events(Died), main_pid(recording)
    of_main = uncaught_error(recording, main)
    if of_main and not OF_A_CHILD.search(of_main.with_causes):
        return main
    if main is not None and crash_reason(recording, main):
        return main
    if not recording.ranks and not of_main and recording.rings.get(main or 0):
        return main  # it ran ops itself and exited silently, so it may have recovered from a child's failure
    own = [d.pid for d in deaths if not OF_A_CHILD.search(d.with_causes) and not OF_A_PEER.search(d.with_causes)]
    silent_ranks = {rank.pid for rank in recording.ranks.values()} - {death.pid for death in deaths}
    vanished = [event.pid for event in recording.events(Ended) if event.pid in silent_ranks]
    return next(iter([*own, *crashed(recording), *vanished]), main)


def crashed(recording: Recording) -> list[int]:
    """Return the Python processes that crashed or were killed from outside."""
    dumped = {pid for pid, dump in recording.dumps.items() if FATAL_ERROR in dump}
    reaped = {event.child for event in recording.events(Reaped) if event.status < 0}
    pythons = {event.pid for event in recording.events(Began)}
    return [pid for pid in sorted(dumped | (reaped & pythons)) if crash_reason(recording, pid)]
