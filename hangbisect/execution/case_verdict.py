"""Turns what the supervisor saw of a probe into a verdict."""

import dataclasses
import re
from dataclasses import dataclass

from msgspec.structs import replace

from hangbisect.model import known_issues, messages
from hangbisect.model.machine import Machine
from hangbisect.model.outcome import STARTUP_PHASES, Outcome, Verdict, same_failure
from hangbisect.under_test.common.protocol import CLOCKS, PATIENCE, Observation
from hangbisect.under_test.os import exits

UNTESTABLE_STATUS = 125
_ABORT_ON_WINDOWS = 3

_WHY_STOPPED = {
    "deadline": "no answer in {:.3g} s",
    "op": "no answer in {:.3g} s",
    "collective": "a collective did not end in {:.3g} s",
    "silence": "no op ended in {:.3g} s",
    "time": "it had not ended after {:.3g} s",
}
_ERROR_LINE = re.compile(r"^.*(?:fault|error|assert|abort|exception|what\(\)).*$", re.IGNORECASE | re.MULTILINE)
# Warnings are removed: only a cold start prints those of `import torch`, and a fork's output has to match.
_WARNINGS = re.compile(r"^(?:\S.*:\d+: \w*Warning: .*(?:\n  .*)?|\[W.*)$", re.MULTILINE)
_OUR_NOTICES = re.compile(r"(?:workaround\.py|hangbisect): (?:active:|it may |that Python )")
# Matches the form of an error report, which a line that merely mentions errors lacks.
_ERROR_REPORT = re.compile(r"(?:[Ee]rror|ERROR|failure) ?[:\[]|_STATUS_(?!SUCCESS)")
# A warning, a fallback, TensorFlow's start-up log, or a report that all is well.
_HARMLESS = re.compile(
    r"warn|fall(?:ing|s)? ?back|rocblaslt error|: [WE] \S+\.cc:|error\W+(?:none|no error|0)$", re.IGNORECASE
)
# A crash, as faulthandler, C++, a shell and torch's launchers report one.
_CRASH_REPORT = re.compile(
    r"^Fatal Python error: .*|^terminate called after .*|^(?:\S.*: +\d+ +)?(?:Segmentation fault|Aborted|Bus error"
    r"|Illegal instruction)(?: +\(core dumped\).*|  .*)?$"
    r"|(?:terminated with|killed by) signal:? (?:SIG(?:SEGV|ABRT)|Segm|Abort).*",
    re.MULTILINE,
)
_TRACEBACK = "Traceback (most recent call last):"
_OUR_FRAMES = re.compile(
    r'^  File "(?:<frozen runpy>|<string>|.*[/\\](?:runpy|hangbisect_remote.supervisor.host)\.py)"'
    r".*\n(?:    .*\n)*",
    re.M,
)
_LONGEST_STACK = 6000
_LONGEST_MESSAGE = 500


@dataclass(frozen=True)
class Expectation:
    timeout: float
    slow_after: float | None = None
    # These two are explained in codegen/kinds.py.
    judged_by_exit_code: bool = False
    errors_of_its_own: tuple[str, ...] | None = None


def judge(seen: Observation, expected: Expectation) -> Outcome:
    """Return the outcome of one script or command, from what the supervisor saw of it."""
    stderr, stdout = map(messages.with_one_crash_heading, (seen.stderr, seen.stdout))
    seen = dataclasses.replace(seen, stderr=stderr, stdout=stdout)
    verdict, message = _verdict(seen, expected)
    count = seen.count
    if count and count.repeats > 1 and verdict in ("oom", "unsupported"):
        verdict = "error"  # the same call had just worked, so something has leaked or broken
    if count and verdict == "slow" and not seen.stopped_for:
        count = dataclasses.replace(count, repeats=count.slowest)
    common = Outcome(
        verdict,
        count=count,
        seconds=round(seen.seconds, 4),
        wall=round(seen.wall, 4),
        forked=seen.forked,
        shared=seen.shared,
    )
    common = replace(common, spare=seen.spare, alone=seen.alone)
    if expected.judged_by_exit_code and verdict in ("pass", "interrupted"):
        common = replace(common, printed_failure=_printed_failure(seen.stderr) or _printed_failure(seen.stdout))
        errors = (_last_error(output) for output in (seen.stderr, seen.stdout) if _TRACEBACK in output)
        common = replace(common, printed_error=next(errors, "")[:_LONGEST_MESSAGE])
    if verdict == "pass":
        return replace(common, op_seconds=seen.op_seconds, left_running=seen.left_running)
    timed_out = seen.stopped_for not in (None, "user")
    return replace(
        common,
        phase=None if verdict == "slow" and not timed_out else seen.phase,
        message=message[:_LONGEST_MESSAGE],
        status=seen.status,
        step=seen.step,
        timed_out=timed_out,
        cut_short=seen.stopped_for == "deadline"
        and seen.phase not in CLOCKS
        and seen.limit < expected.timeout
        and not seen.progress
        and not messages.is_gpu_error(message),
        stack=stack_in(seen.stderr),
        clues=known_issues.clues_in(seen.stderr),
        process=seen.process,
        survivor=seen.survivor,
        kernel_log=None if verdict == "wrong" and _may_be_of_others(seen) else seen.kernel_log,
        snapshot=seen.snapshot,
        stopped_for=seen.stopped_for,
        stuck_op=seen.stuck_op,
    )


def _may_be_of_others(seen: Observation) -> bool:
    """Return whether the kernel log was read, but its lines could not be matched with our processes."""
    return bool(seen.kernel_log and seen.kernel_log.source and seen.kernel_log.problem)


def on_this_machine(outcome: Outcome, machine: Machine) -> Outcome:
    """Return the outcome once the machine's facts and its kernel's log are taken into account."""
    message = outcome.message
    if not outcome.failed or outcome.verdict in ("hang", "slow") or messages.is_programs_error(message):
        return outcome
    if reset := _first_line(messages.GPU_RESET, "\n".join(outcome.kernel_log.lines if outcome.kernel_log else ())):
        log = "the event log says" if machine.is_windows else "the kernel logged"
        return replace(outcome, verdict="hang", message=f"{message}; {log}: {reset}")
    if messages.LAUNCH_FAILURE.search(message) and (machine.backend == "rocm" or messages.is_gpu_reset(message)):
        return replace(outcome, verdict="hang", message=f"{message}, which is how HIP reports a GPU reset")
    is_silent_segfault = exits.is_segfault(outcome.status) and not messages.is_gpu_error(message)
    if is_silent_segfault and machine.backend == "rocm" and (lack := machine.missing_code):
        return replace(outcome, verdict="unsupported", message=f"{lack}, which HIP shows as a SIGSEGV")
    return outcome


def _verdict(seen: Observation, expected: Expectation) -> tuple[Verdict, str]:
    if seen.stopped_for == "user":
        return "interrupted", "it was stopped by the user"
    said = _said(seen.stderr)
    # After a fault or a reset a process may never end, and is then stopped for what had already happened.
    if (seen.status or seen.stopped_for == "deadline") and (trouble := _gpu_trouble(said, seen.status)):
        return trouble
    if seen.stopped_for and seen.progress:
        return (
            "slow",
            f"it was stopped after {PATIENCE} timeouts, still {seen.progress}; it is not known to be stuck",
        )
    if seen.stopped_for:
        return "hang", _WHY_STOPPED[seen.stopped_for].format(seen.limit)
    if seen.status:
        return _failure(seen, seen.status, said, expected)
    if seen.survivor:
        return "hang", "it ended, but left a process that cannot be killed"
    if not expected.judged_by_exit_code and seen.phase != "exit":
        return "error", "the process left with exit code 0 before it had printed its last phase on stdout"
    if expected.slow_after is not None and seen.seconds > expected.slow_after:
        return "slow", f"took {seen.seconds:.1f} s, over the {expected.slow_after:.1f} s allowed"
    return "pass", ""


def _said(stderr: str) -> str:
    """Return the process's own stderr, without faulthandler's dump, warnings, our notices and core dumps."""
    lines = _WARNINGS.sub("", stderr.partition(messages.FATAL_ERROR)[0]).splitlines()
    return "\n".join(line for line in lines if not (messages.CORE_DUMP.search(line) or _OUR_NOTICES.match(line)))


def _first_line(pattern: re.Pattern[str], said: str) -> str | None:
    """Return the first line that matches, but not an indented one, which is a traceback's quotation of source."""
    return next((line.strip() for line in said.splitlines() if line[:2] != "  " and pattern.search(line)), None)


def _gpu_trouble(said: str, status: int | None) -> tuple[Verdict, str] | None:
    """Return the failure that the GPU's runtime printed. It explains what followed, such as a segfault."""
    if hang := _first_line(messages.GPU_HANG, said):
        return "hang", hang
    causes = (messages.GPU_FAULT, messages.QUEUE_ERROR, messages.LAUNCH_FAILURE)
    line = next(filter(None, (_first_line(cause, said) for cause in causes)), None)
    # A program may have recovered from what it printed before an error of its own.
    if line is None or messages.NO_CODE.search(line) or messages.is_programs_error(_last_error(said)):
        return None
    if messages.OUT_OF_MEMORY.search(line):
        return "oom", line
    if _TRACEBACK in said or (status or 0) > 0:
        return "error", line
    return "crash", f"{exits.crash_name(status)}: {line}" if status else line


def _printed_failure(output: str) -> tuple[Verdict, str] | None:
    """Return a GPU error or a crash that the output shows, though the exit status does not."""
    said = _said(output)
    if hang := _first_line(messages.GPU_HANG, said):
        return "hang", hang[:_LONGEST_MESSAGE]
    errors = (line.strip() for line in said.splitlines() if _is_a_gpu_failure(line))
    if error := next(errors, None):
        return "error", error[:_LONGEST_MESSAGE]
    crash = _CRASH_REPORT.search(output)
    return ("crash", f"a process crashed: {crash[0].strip()}"[:_LONGEST_MESSAGE]) if crash else None


def _is_a_gpu_failure(line: str) -> bool:
    """Return whether the line reports a GPU failure. A warning may quote an error that a library recovered from."""
    if line.startswith("  ") or not messages.is_gpu_error(line):
        return False
    return bool(messages.GPU_FAULT.search(line) or (_ERROR_REPORT.search(line) and not _HARMLESS.search(line)))


def _failure(seen: Observation, status: int, said: str, expected: Expectation) -> tuple[Verdict, str]:
    if no_code := _no_code(said, status):
        return "unsupported", no_code
    if seen.oom_killed:
        return "oom", "the kernel killed it for lack of memory"
    has_aborted = status == _ABORT_ON_WINDOWS and f"{messages.FATAL_ERROR}Aborted" in seen.stderr
    if crash := "abort" if has_aborted else exits.crash_name(status):
        last_error_line = _ERROR_LINE.findall(said)[-1:]
        return "crash", ": ".join([crash, *map(str.strip, last_error_line)])
    message = _last_error(said) or f"exit code {status}"
    return _error_verdict(seen, expected, message), message.removeprefix("AssertionError: ")


def _no_code(said: str, status: int) -> str | None:
    # A program may well have recovered from what it printed before the traceback that ended it.
    last_part = said.rpartition(_TRACEBACK)[2] if status > 0 else said
    is_in_blas = "blas" in _last_error(said).lower()
    return _first_line(messages.NO_CODE, said if is_in_blas else last_part) or (
        _first_line(messages.NO_HIPBLASLT_CODE, said) if is_in_blas else None
    )


def _error_verdict(seen: Observation, expected: Expectation, message: str) -> Verdict:
    if expected.judged_by_exit_code and seen.status == UNTESTABLE_STATUS:
        return "unsupported"
    if messages.OUT_OF_MEMORY.search(message):
        return "oom"
    if seen.phase in STARTUP_PHASES:
        return "unsupported"
    if expected.judged_by_exit_code:
        return "error"
    if message.startswith("AssertionError: wrong values"):
        return "wrong"
    if messages.UNSUPPORTED.search(message):
        return "unsupported"
    if expected.errors_of_its_own is None or messages.is_gpu_error(message):
        return "error"
    raised = Outcome("error", message=message)
    is_its_own = any(same_failure(Outcome("error", message=own), raised) for own in expected.errors_of_its_own)
    return "error" if is_its_own else "unsupported"


def _last_error(said: str) -> str:
    """Return the exception of the last traceback, or else the last line."""
    _, traceback, after = said.rpartition(_TRACEBACK)
    lines = [line for line in after.splitlines() if line.strip()]
    if traceback:
        return next((line for line in lines if not line.startswith(" ")), "").strip()
    return lines[-1].strip() if lines else ""


def stack_in(stderr: str) -> str:
    """Return faulthandler's dumps or the last traceback, without the warm host's own frames."""
    start = stderr.find(messages.FATAL_ERROR) if messages.FATAL_ERROR in stderr else stderr.rfind(_TRACEBACK)
    if start < 0:
        return ""
    stack = re.sub(rf"^(?:{messages.FATAL_ERROR}|Extension modules: ).*\n*", "", stderr[start:], flags=re.MULTILINE)
    return _OUR_FRAMES.sub("", stack).strip()[:_LONGEST_STACK]
