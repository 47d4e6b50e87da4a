"""From what the supervisor saw to a verdict."""

import re
import signal
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from hangbisect.model import messages
from hangbisect.model.machine import Machine
from hangbisect.model.outcome import STARTUP_PHASES, KernelLog, Outcome, Process, Verdict, same_failure
from hangbisect.under_test.common.protocol import CLOCKS, PATIENCE, Observation

UNTESTABLE_STATUS = 125

_Struct = TypeVar("_Struct")
_WHY_STOPPED = {
    "deadline": "no answer in {:.3g} s",
    "op": "no answer in {:.3g} s",
    "collective": "a collective did not end in {:.3g} s",
    "silence": "no op ended in {:.3g} s",
    "time": "it had not ended after {:.3g} s",
}
_LAST_WORDS = re.compile(r"^.*(?:fault|error|assert|abort|exception|what\(\)).*$", re.IGNORECASE | re.MULTILINE)
# Only a cold start prints the warnings of `import torch`, and a fork has to read the same.
_WARNINGS = re.compile(r"^(?:\S.*:\d+: \w*Warning: .*(?:\n  .*)?|\[W.*)$", re.MULTILINE)
_DUMP = "Fatal Python error: "
_TRACEBACK = "Traceback (most recent call last):"
_OUR_FRAMES = re.compile(
    r'^  File "(?:<frozen runpy>|<string>|.*/(?:runpy|hangbisect_remote/supervisor/host)\.py)".*\n(?:    .*\n)*',
    re.M,
)
_LONGEST_STACK = 6000
_LONGEST_MESSAGE = 500
_SEGFAULT = (-signal.SIGSEGV, 128 + signal.SIGSEGV)  # the second is how a shell passes it on


@dataclass(frozen=True)
class Expectation:
    timeout: float
    slow_after: float | None = None
    # These two are explained in scripts/kinds.py.
    judged_by_exit_code: bool = False
    errors_of_its_own: tuple[str, ...] | None = None


def judge(seen: Observation, expected: Expectation) -> Outcome:
    verdict, message = _verdict(seen, expected)
    common = Outcome(
        verdict, seconds=round(seen.seconds, 4), wall=round(seen.wall, 4), forked=seen.forked, shared=seen.shared
    )
    if verdict == "pass":
        return replace(common, op_seconds=seen.op_seconds)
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
        process=_as(Process, seen.process),
        survivor=_as(Process, seen.survivor),
        kernel_log=_as(KernelLog, seen.kernel_log),
        snapshot=seen.snapshot,
        stopped_for=seen.stopped_for,
        stuck_op=seen.stuck_op,
    )


def on_this_machine(outcome: Outcome, machine: Machine) -> Outcome:
    """The outcome once the machine's facts and its kernel's log are taken into account."""
    message = outcome.message
    if not outcome.failed or outcome.verdict in ("hang", "slow") or messages.is_programs_error(message):
        return outcome
    if reset := _first_line(messages.GPU_RESET, "\n".join(outcome.kernel_log.lines if outcome.kernel_log else ())):
        return replace(outcome, verdict="hang", message=f"{message}; the kernel logged: {reset}")
    is_hip = machine.backend == "rocm" or re.search(r"\bHIP\b|hipError", message)
    if is_hip and messages.LAUNCH_FAILURE.search(message):
        return replace(outcome, verdict="hang", message=f"{message}, which is how HIP reports a GPU reset")
    is_silent_segfault = outcome.status in _SEGFAULT and not messages.is_gpu_error(message)
    if is_silent_segfault and machine.backend == "rocm" and (lack := machine.missing_code):
        return replace(outcome, verdict="unsupported", message=f"{lack}, which HIP shows as a SIGSEGV")
    return outcome


def _as(kind: type[_Struct], seen: object) -> _Struct | None:
    return None if seen is None else msgspec.convert(seen, kind, from_attributes=True)


def _verdict(seen: Observation, expected: Expectation) -> tuple[Verdict, str]:
    if seen.stopped_for == "user":
        return "unsupported", "it was stopped by the user"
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
    """What it printed itself, less the lines that say nothing of why it failed."""
    lines = _WARNINGS.sub("", stderr.partition(_DUMP)[0]).splitlines()
    return "\n".join(line for line in lines if not messages.CORE_DUMP.search(line))


def _first_line(pattern: re.Pattern[str], said: str) -> str | None:
    """An indented line is a traceback's quotation of the source."""
    return next((line.strip() for line in said.splitlines() if line[:2] != "  " and pattern.search(line)), None)


def _gpu_trouble(said: str, status: int | None) -> tuple[Verdict, str] | None:
    """What the GPU's runtime reported is the cause of whatever came after, such as a segfault at exit."""
    if hang := _first_line(messages.GPU_HANG, said):
        return "hang", hang
    causes = (messages.GPU_FAULT, messages.QUEUE_ERROR, messages.LAUNCH_FAILURE)
    line = next(filter(None, (_first_line(cause, said) for cause in causes)), None)
    # A program may have got over what it printed before an error of its own.
    if line is None or messages.NO_CODE.search(line) or messages.is_programs_error(_last_error(said)):
        return None
    if messages.OUT_OF_MEMORY.search(line):
        return "oom", line
    if _TRACEBACK in said or (status or 0) > 0:
        return "error", line
    return "crash", f"{signal_name(-status)}: {line}" if status else line


def _failure(seen: Observation, status: int, said: str, expected: Expectation) -> tuple[Verdict, str]:
    if no_code := _no_code(said, status):
        return "unsupported", no_code
    if seen.oom_killed:
        return "oom", "the kernel killed it for lack of memory"
    if status < 0:
        last_words = _LAST_WORDS.findall(said)[-1:]
        return "crash", ": ".join([signal_name(-status), *map(str.strip, last_words)])
    message = _last_error(said) or f"exit code {status}"
    return _error_verdict(seen, expected, message), message.removeprefix("AssertionError: ")


def _no_code(said: str, status: int) -> str | None:
    # What a program printed before the traceback that ended it, it may well have got over.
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


def signal_name(signum: int) -> str:
    return signal.Signals(signum).name if signum in set(signal.Signals) else f"signal {signum}"


def _last_error(said: str) -> str:
    """The exception of the last traceback, or else the last line."""
    _, traceback, after = said.rpartition(_TRACEBACK)
    lines = [line for line in after.splitlines() if line.strip()]
    if traceback:
        return next((line for line in lines if not line.startswith(" ")), "").strip()
    return lines[-1].strip() if lines else ""


def stack_in(stderr: str) -> str:
    """faulthandler's dumps or the last traceback, less the warm host's own frames."""
    start = stderr.find(_DUMP) if _DUMP in stderr else stderr.rfind(_TRACEBACK)
    if start < 0:
        return ""
    stack = re.sub(rf"^(?:{_DUMP}|Extension modules: ).*\n*", "", stderr[start:], flags=re.MULTILINE)
    return _OUR_FRAMES.sub("", stack).strip()[:_LONGEST_STACK]
