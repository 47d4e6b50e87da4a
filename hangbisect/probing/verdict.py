"""From what the supervisor saw to a verdict."""

import re
import signal
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from hangbisect.machine import messages
from hangbisect.outcome import STARTUP_PHASES, KernelLog, Outcome, Process, Verdict, same_failure
from hangbisect.supervisor.protocol import CLOCKS, PATIENCE, Observation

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
    r'^  File "(?:<frozen runpy>|<string>|.*/(?:runpy|hangbisect_far/supervisor/host)\.py)".*\n(?:    .*\n)*', re.M
)
_LONGEST_STACK = 6000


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
        return msgspec.structs.replace(common, op_seconds=seen.op_seconds)
    timed_out = seen.stopped_for not in (None, "user")
    return msgspec.structs.replace(
        common,
        phase=None if verdict == "slow" and not timed_out else seen.phase,
        message=message[:500],
        status=seen.status,
        step=seen.step,
        timed_out=timed_out,
        cut_short=seen.stopped_for == "deadline"
        and seen.phase not in CLOCKS
        and seen.limit < expected.timeout
        and not seen.progress,
        stack=stack_in(seen.stderr),
        process=_as(Process, seen.process),
        survivor=_as(Process, seen.survivor),
        kernel_log=_as(KernelLog, seen.kernel_log),
        snapshot=seen.snapshot,
        stopped_for=seen.stopped_for,
        stuck_op=seen.stuck_op,
    )


def _as(kind: type[_Struct], seen: object) -> _Struct | None:
    return None if seen is None else msgspec.convert(seen, kind, from_attributes=True)


def _verdict(seen: Observation, expected: Expectation) -> tuple[Verdict, str]:
    if seen.stopped_for == "user":
        return "unsupported", "it was stopped by the user"
    if seen.stopped_for and seen.progress:
        return (
            "slow",
            f"it was stopped after {PATIENCE} timeouts, still {seen.progress}; it is not known to be stuck",
        )
    if seen.stopped_for:
        return "hang", _WHY_STOPPED[seen.stopped_for].format(seen.limit)
    if seen.status:
        return _failure(seen, seen.status, expected)
    if seen.survivor:
        return "hang", "it ended, but left a process that cannot be killed"
    if not expected.judged_by_exit_code and seen.phase != "exit":
        return "error", "the process left with exit code 0 before its last phase"
    if expected.slow_after is not None and seen.seconds > expected.slow_after:
        return "slow", f"took {seen.seconds:.1f} s, over the {expected.slow_after:.1f} s allowed"
    return "pass", ""


def _failure(seen: Observation, status: int, expected: Expectation) -> tuple[Verdict, str]:
    said = _WARNINGS.sub("", seen.stderr.partition(_DUMP)[0])
    # What a program printed before the traceback that ended it, it may well have got over.
    last_part = said.rpartition(_TRACEBACK)[2] if status > 0 else said
    if match := messages.GPU_HANG.search(said):
        return "hang", match[0].strip()
    if match := messages.NO_CODE.search(last_part):
        return "unsupported", match[0].strip()
    if seen.oom_killed:
        return "oom", "the kernel killed it for lack of memory"
    if status < 0:
        last_words = _LAST_WORDS.findall(said)[-1:]
        return "crash", ": ".join([signal_name(-status), *map(str.strip, last_words)])
    message = _last_error(said) or f"exit code {status}"
    return _error_verdict(seen, expected, message), message.removeprefix("AssertionError: ")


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
