"""What a probe showed, and the one definition of "the same failure"."""

import re
from typing import Literal, Protocol

import msgspec

from hangbisect.model import messages
from hangbisect.under_test.common.protocol import KernelLog as KernelLog
from hangbisect.under_test.common.protocol import LoopCount as LoopCount
from hangbisect.under_test.common.protocol import ProcessState, Snapshot, StopCause

Verdict = Literal[
    "pass", "hang", "crash", "error", "wrong", "slow", "oom", "unsupported", "overflow", "nan", "interrupted"
]

FAILURES = ("hang", "crash", "error", "wrong", "slow", "overflow", "nan")
# The case's own lines have not begun in these phases.
STARTUP_PHASES = ("start", "import", "setup", "init")

# Names that are made up anew in each run: a temporary file's, a UUID, a hash.
_RANDOM_NAMES = re.compile(
    r"(?<![\w.-])/(?:var/tmp|tmp|dev/shm)/\S+|\btmp[\w.]{6,}"
    r"|\b[\da-f]{8}(?:-[\da-f]{4,12}){4}\b|(?<![\w.])(?=\d*[a-f])[\da-f]{8,}\b"
)
_NUMBERS = re.compile(r"0x[0-9a-f]+|-?\d[\d.,]*(?:e[-+]?\d+)?(?: ?(?:[kmgt]i?b|bytes)\b)?|-?\b(?:nan|inf)\b")


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True):
    verdict: Verdict
    phase: str | None = None
    message: str = ""
    status: int | None = None  # the exit code, or the negated signal number
    step: int | None = None  # the step of a sequence that was running, from 1
    count: LoopCount | None = None  # how far it got, for a case that loops
    seconds: float = 0.0  # the time that counts towards the deadline, so without start-up and exit
    wall: float = 0.0
    op_seconds: float | None = None  # as the script timed its op and sync, over all steps
    timed_out: bool = False
    cut_short: bool = False  # timed out before the full timeout, so it is only presumed to hang
    forked: bool = False
    shared: bool = False  # it ran in a process that other cases may have used before it
    spare: bool = False  # its process was started ahead of time
    alone: bool = True  # it was not a spare, and no spare was alive while it ran
    fatal: bool = False  # the machine went down with this probe in flight
    wedged: bool = False  # the device had to be waited for afterwards
    stack: str = ""
    clues: tuple[str, ...] = ()  # to known issues, from its stderr
    process: ProcessState | None = None  # the process's state at the deadline
    survivor: ProcessState | None = None  # a process that was still there after SIGKILL
    kernel_log: KernelLog | None = None
    snapshot: Snapshot | None = None  # every process and thread, at the deadline
    stopped_for: StopCause | None = None
    stuck_op: tuple[int, int] | None = None  # in a traced program: the pid, and the op's number in its ring
    left_running: tuple[int, ...] = ()  # a program's processes that outlived its command, and that we then killed
    # A GPU error or a crash on the stderr of a command that exited with 0, or that the user stopped.
    printed_failure: tuple[Verdict, str] | None = None
    printed_error: str = ""  # likewise, the exception of its last traceback, which it may have caught

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def failed(self) -> bool:
        return self.verdict in FAILURES


class Judged(Protocol):
    """Anything that has a verdict: an outcome, a finding, a trace, a program's failure."""

    @property
    def verdict(self) -> Verdict | None: ...
    @property
    def message(self) -> str: ...


def same_failure(one: Judged, other: Judged, *, as_replay: bool = False) -> bool:
    """Return whether both show the same failure, or the same lack of support.

    `as_replay` compares a program with a replay of its op, by kind of verdict alone: a fault that is an exception
    in one can be an abort in the other, and a hang that was given more time is `slow`.
    """
    verdicts = {one.verdict, other.verdict}
    if not verdicts <= {*FAILURES, "unsupported"}:
        return False
    # A GPU reports a bad access late and in many ways, by an abort or by an exception.
    if messages.GPU_FAULT.search(one.message) and messages.GPU_FAULT.search(other.message):
        return True
    if as_replay and (verdicts <= {"error", "crash", "unsupported"} or verdicts <= {"hang", "slow"}):
        return True
    if len(verdicts) > 1:
        return False
    # One driver bug can show as a timeout, an abort or a dead machine, and in any phase. Likewise, garbage output
    # can be a wrong number or a NaN.
    if one.verdict in ("hang", "wrong"):
        return True
    same_message = _comparable(one.message) == _comparable(other.message)
    if isinstance(one, Outcome) and isinstance(other, Outcome) and one.failed:
        return same_message and (one.phase, one.status) == (other.phase, other.status)
    return same_message


def _comparable(message: str) -> str:
    return message if message.startswith("exit code ") else without_numbers(message)


def without_numbers(message: str) -> str:
    """Return the message in lower case, with `#` for each number and each randomly generated name."""
    return _NUMBERS.sub("#", _RANDOM_NAMES.sub("#", message.lower()))
