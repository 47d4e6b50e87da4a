"""From what the supervisor saw to a verdict."""

import re
import signal
from dataclasses import dataclass

import msgspec

from hangbisect.outcome import STARTUP_PHASES, KernelLog, Outcome, Process, Verdict, same_failure

UNTESTABLE_STATUS = 125

_GPU_HANG = re.compile(r"^.*(?:GPU Hang|the launch timed out).*$", re.MULTILINE)
_NO_CODE = re.compile(
    r"^.*(?:rocBLAS error: Cannot read|invalid device function|no kernel image is available"
    r"|hipErrorNoBinaryForGpu).*$",
    re.MULTILINE,
)
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|^MemoryError|bad_alloc|_STATUS_ALLOC_FAILED"
    r"|hipErrorOutOfMemory",
    re.IGNORECASE,
)
_UNSUPPORTED = re.compile(
    r"not implemented for|^NotImplementedError|No available kernel|No viable backend|_STATUS_NOT_SUPPORTED"
    r"|module 'torch[\w.]*' has no attribute|No module named 'torch|unable to find an engine"
)
_GPU_ERROR = re.compile(r"(?:CUDA|HIP|cuDNN|MIOpen)\w* ?(?:error|status)|_STATUS_|AcceleratorError", re.IGNORECASE)
_LAST_WORDS = re.compile(r"^.*(?:fault|error|assert|abort|exception|what\(\)).*$", re.IGNORECASE | re.MULTILINE)
# Only a cold start prints the warnings of `import torch`, and a fork has to read the same.
_WARNINGS = re.compile(r"^(?:\S.*:\d+: \w*Warning: .*(?:\n  .*)?|\[W.*)$", re.MULTILINE)
_DUMP = "Fatal Python error: "
_TRACEBACK = "Traceback (most recent call last):"
_OUR_FRAMES = re.compile(
    r'^  File "(?:<frozen runpy>|<string>|.*/(?:runpy|hangbisect_far/host)\.py)".*\n(?:    .*\n)*', re.M
)
_LONGEST_STACK = 6000


class Observation(msgspec.Struct, frozen=True):
    """The supervisor's account of one run."""

    status: int | None
    timed_out: bool
    phase: str
    clock: str
    step: int | None
    imported: bool
    forked: bool
    seconds: float
    wall: float
    op_seconds: float | None
    facts: str  # JSON, as the control printed it
    stderr: str
    process: Process | None
    survivor: Process | None
    oom_killed: bool
    kernel_log: KernelLog | None = None


@dataclass(frozen=True)
class Expectation:
    timeout: float
    deadline: float
    slow_after: float | None = None
    # A user's program has no phases to get through, and says by its exit code what could not be tested.
    foreign: bool = False
    # With made-up inputs an exception is most likely our doing, unless it is the GPU's or this very one.
    invented_inputs: bool = False
    traced_error: str | None = None


def judge(seen: Observation, expected: Expectation) -> Outcome:
    verdict, message = _verdict(seen, expected)
    if verdict == "pass" and not seen.survivor:
        seconds, wall = round(seen.seconds, 4), round(seen.wall, 4)
        return Outcome("pass", seconds=seconds, wall=wall, op_seconds=seen.op_seconds, forked=seen.forked)
    if verdict == "pass":
        verdict, message = "hang", "it ended, but left a process that cannot be killed"
    return Outcome(
        verdict,
        phase=None if verdict == "slow" else seen.phase,
        message=message[:500],
        status=seen.status,
        step=seen.step,
        seconds=round(seen.seconds, 4),
        wall=round(seen.wall, 4),
        timed_out=seen.timed_out,
        cut_short=seen.timed_out and seen.clock == "work" and expected.deadline < expected.timeout,
        forked=seen.forked,
        stack=stack_in(seen.stderr),
        process=seen.process,
        survivor=seen.survivor,
        kernel_log=seen.kernel_log,
    )


def _verdict(seen: Observation, expected: Expectation) -> tuple[Verdict, str]:
    said = _WARNINGS.sub("", seen.stderr.partition(_DUMP)[0])
    if seen.timed_out or seen.status is None:
        return "hang", f"no answer in {expected.deadline if seen.clock == 'work' else seen.wall:.3g} s"
    if seen.status == 0:
        if not expected.foreign and seen.phase != "exit":
            return "error", "the process left with exit code 0 before its last phase"
        if expected.slow_after is not None and seen.seconds > expected.slow_after:
            return "slow", f"took {seen.seconds:.1f} s, over the {expected.slow_after:.1f} s allowed"
        return "pass", ""
    if match := _GPU_HANG.search(said):
        return "hang", match[0].strip()
    if match := _NO_CODE.search(said):
        return "unsupported", match[0].strip()
    if seen.oom_killed:
        return "oom", "the kernel killed it for lack of memory"
    if seen.status < 0:
        last_words = _LAST_WORDS.findall(said)[-1:]
        return "crash", ": ".join([signal_name(-seen.status), *map(str.strip, last_words)])
    message = _last_error(said) or f"exit code {seen.status}"
    return _error_verdict(seen, expected, message), message.removeprefix("AssertionError: ")


def _error_verdict(seen: Observation, expected: Expectation, message: str) -> Verdict:
    if expected.foreign and seen.status == UNTESTABLE_STATUS:
        return "unsupported"
    if _OUT_OF_MEMORY.search(message):
        return "oom"
    if seen.phase in STARTUP_PHASES:
        return "unsupported"
    if expected.foreign:
        return "error"
    if message.startswith("AssertionError: wrong values"):
        return "wrong"
    if _UNSUPPORTED.search(message):
        return "unsupported"
    if expected.invented_inputs and not _GPU_ERROR.search(message):
        traced = Outcome("error", message=expected.traced_error or "")
        return "error" if same_failure(traced, Outcome("error", message=message)) else "unsupported"
    return "error"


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
