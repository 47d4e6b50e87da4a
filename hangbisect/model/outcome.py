"""What a probe showed, and the one definition of "the same failure"."""

import re
from typing import Literal

import msgspec

from hangbisect.model import messages
from hangbisect.under_test.common.protocol import Snapshot, StopCause

Verdict = Literal["pass", "hang", "crash", "error", "wrong", "slow", "oom", "unsupported", "overflow", "nan"]

FAILURES = ("hang", "crash", "error", "wrong", "slow", "overflow", "nan")
# The case's own lines have not begun in these phases.
STARTUP_PHASES = ("start", "import", "setup", "init")

# Names that are made up anew in each run: a temporary file's, a UUID, a hash.
_RANDOM_NAMES = re.compile(
    r"(?<![\w.-])/(?:var/tmp|tmp|dev/shm)/\S+|\btmp[\w.]{6,}"
    r"|\b[\da-f]{8}(?:-[\da-f]{4,12}){4}\b|(?<![\w.])(?=\d*[a-f])[\da-f]{8,}\b"
)
_NUMBERS = re.compile(r"0x[0-9a-f]+|-?\d[\d.,]*(?:e[-+]?\d+)?(?: ?(?:[kmgt]i?b|bytes)\b)?|-?\b(?:nan|inf)\b")


class Process(msgspec.Struct, frozen=True):
    """A process as /proc showed it. `born` tells it from a later one with the same pid."""

    pid: int
    born: int
    state: str
    wchan: str | None


class KernelLog(msgspec.Struct, frozen=True, omit_defaults=True):
    """The GPU driver's lines. Without a `source` the log could not be read, and `problem` says why."""

    source: str | None
    lines: tuple[str, ...] = ()
    problem: str = ""


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True):
    verdict: Verdict
    phase: str | None = None
    message: str = ""
    status: int | None = None  # the exit code, or minus the signal
    step: int | None = None  # the step of a sequence that was running, from 1
    seconds: float = 0.0  # under the deadline: start-up and exit are not counted
    wall: float = 0.0
    op_seconds: float | None = None  # as the script timed its op and sync, over all steps
    timed_out: bool = False
    cut_short: bool = False  # timed out before the full timeout, so it is only presumed to hang
    forked: bool = False
    shared: bool = False  # it ran in a process that other cases may have used before it
    fatal: bool = False  # the machine went down with this probe in flight
    wedged: bool = False  # the device had to be waited for afterwards
    stack: str = ""
    process: Process | None = None  # as it stood at the deadline
    survivor: Process | None = None  # still there after SIGKILL
    kernel_log: KernelLog | None = None
    snapshot: Snapshot | None = None  # of every process and thread, at the deadline
    stopped_for: StopCause | None = None
    stuck_op: tuple[int, int] | None = None  # in a traced program: the pid, and the op's number in its ring

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def failed(self) -> bool:
        return self.verdict in FAILURES


def same_failure(one: Outcome, other: Outcome) -> bool:
    if not one.failed or not other.failed:
        return False
    # A GPU reports a bad access late and in many words, by an abort or by an exception.
    if messages.GPU_FAULT.search(one.message) and messages.GPU_FAULT.search(other.message):
        return True
    if one.verdict != other.verdict:
        return False
    # One driver bug shows now as a timeout, now as an abort or a dead machine, and in any phase.
    # Garbage is likewise now a wrong number and now a NaN.
    return one.verdict in ("hang", "wrong") or _signature(one) == _signature(other)


def _signature(outcome: Outcome) -> tuple[str | None, int | None, str]:
    return outcome.phase, outcome.status, without_numbers(outcome.message)


def without_numbers(message: str) -> str:
    """Nor the names that differ by chance."""
    return _NUMBERS.sub("#", _RANDOM_NAMES.sub("#", message.lower()))
