"""`watch`: run a program untraced, diagnose it if it gets stuck, and say how it ended."""

import contextlib
import dataclasses
import os
import threading
import time

import msgspec
from msgspec.structs import replace

from hangbisect.commands.steps import looking
from hangbisect.commands.steps.draft import ResultDraft
from hangbisect.commands.steps.lookout import Lookout
from hangbisect.execution import case_verdict
from hangbisect.model import messages
from hangbisect.model.errors import UsageError
from hangbisect.model.machine import Machine
from hangbisect.model.results import Result, Trace
from hangbisect.under_test.common.identity import without_identity
from hangbisect.under_test.common.protocol import Observation
from hangbisect.under_test.os import exits, foreground, hardware, system_log
from hangbisect.under_test.os.interface import ForegroundProgram

_POLL_SECONDS = 0.05
_SECONDS_FOR_THE_LOOKOUT = 3.0
_LAST_LINES = 30
_LONGEST_LINE = 500
_START_ELSEWHERE = ("srun", "ssh", "docker", "podman", "kubectl")


def watch(draft: ResultDraft, argv: list[str]) -> Result:
    """Run and watch the program.

    `argv` is its command as typed, since the job's copy has placeholders for secrets.
    """
    run = draft.run
    argv = list(map(run.secrets.reveal, argv))  # it may have been copied from a report
    if os.path.basename(argv[0]) in _START_ELSEWHERE:
        run.observer.note(f"What {argv[0]} starts cannot be seen. Put `hangbisect watch` behind it.")
    system = msgspec.convert({**hardware.describe(), "flags": run.job.shell_flags}, Machine)
    draft.machine = looking.as_the_processes_have_it(system, None)
    draft.trace = Trace(program=run.job.program, verdict=None)
    draft.save("running")
    log, began = system_log.follow(), time.monotonic()
    try:
        program = foreground.start(argv, os.environ, run.observer.program_stdout)
    except OSError as error:
        raise UsageError(f"cannot start {run.job.program[0]}: {error.strerror}") from None
    with contextlib.closing(program):
        lookout = Lookout(draft, program)
        status = _wait(draft, program, lookout)
        trace = replace(draft.trace, seconds=round(time.monotonic() - began, 1))
        if status is None:
            trace = _killed(trace, program)
        stderr = run.secrets.hide(without_identity(program.end_of_stderr() or ""))
        if status is not None:
            seen = Observation(status, stderr=stderr, oom_killed=log.killed_for_memory(status))
            seen = dataclasses.replace(seen, kernel_log=log.since_mark(lookout.names))
            trace = _ended(trace, seen, draft.machine)
        draft.trace = trace if trace.verdict in ("pass", None) else replace(trace, stderr=_last_lines(stderr))
        try:
            return draft.save("finished")
        except UsageError as error:  # still exit with the program's own status
            run.observer.note(str(error))
            return draft.result("finished")


def _wait(draft: ResultDraft, program: ForegroundProgram, lookout: Lookout) -> int | None:
    """Return the program's status, or None as soon as it is stuck and is to be killed for that."""
    thread = threading.Thread(target=lookout.keep_looking, daemon=True)
    thread.start()
    try:
        while (status := program.poll()) is None and not (draft.run.job.kill and lookout.stuck.is_set()):
            time.sleep(_POLL_SECONDS)
        return status
    finally:
        draft.run.stop.request("termination")
        thread.join(_SECONDS_FOR_THE_LOOKOUT)


def _killed(trace: Trace, program: ForegroundProgram) -> Trace:
    if survivor := program.end():
        place = f"state {survivor.state}, in {survivor.wchan or 'the kernel'}"
        trace = replace(trace, notes=(*trace.notes, f"Process {survivor.pid} could not be killed ({place})."))
    return replace(trace, killed=True)


def _ended(trace: Trace, seen: Observation, machine: Machine) -> Trace:
    """Return the trace with the verdict on a program that ended by itself, or by somebody else's signal."""
    status = seen.status or 0
    signal = exits.crash_name(status)
    trace = replace(trace, exit_status=exits.as_exit_code(status), signal=signal, kernel_log=seen.kernel_log)
    expected = case_verdict.Expectation(0, judged_by_exit_code=True)
    outcome = case_verdict.on_this_machine(case_verdict.judge(seen, expected), machine)
    is_stopped = status < 0 and exits.is_request_to_stop(-status)
    stop = f"it was ended by {signal}"
    if trace.verdict == "hang":
        ending = stop if is_stopped else f"the program ended: {outcome.message or 'exit code 0'}"
        trace = replace(trace, notes=(*trace.notes, f"After that, {ending}."))
        return trace if status else replace(trace, verdict="pass", message="")
    if is_stopped:
        return replace(trace, message=stop)
    if not outcome.passed:
        return replace(trace, verdict=outcome.verdict, message=outcome.message)
    if outcome.printed_failure:
        note = "The program went on, or was behind a shell: the command's exit code was 0."
        verdict, message = outcome.printed_failure
        return replace(trace, verdict=verdict, message=message, notes=(*trace.notes, note))
    lines = seen.kernel_log.lines if seen.kernel_log else ()
    resets = [f"Meanwhile the kernel logged: {line}" for line in lines if messages.GPU_RESET.search(line)]
    return replace(trace, verdict="pass", notes=(*trace.notes, *resets[:1]))


def _last_lines(text: str) -> tuple[str, ...]:
    """Return the text's last lines as a terminal would show them: of a progress bar, only its last state."""
    lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    return tuple(line[:_LONGEST_LINE] for line in lines if line)[-_LAST_LINES:]
