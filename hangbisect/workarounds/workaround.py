"""A workaround, and the one order of how much harm each does."""

import enum

import msgspec

from hangbisect.case import Case, Change
from hangbisect.machine import flags
from hangbisect.scripts.kinds import kind_of

NO_CHANGE = Change({}, {})
# These slow every op of a program, which the time of one op does not show.
_SLOWING = {*flags.SERIALISING, "OMP_NUM_THREADS", "threads", "ATEN_CPU_CAPABILITY"}


class Harm(enum.IntEnum):
    """From the least: what a method may cost a program in speed, memory and digits."""

    FLAG = enum.auto()
    BACKEND = enum.auto()
    LAYOUT = enum.auto()
    PIECES = enum.auto()
    PADDING = enum.auto()
    WIDER_DTYPE = enum.auto()
    SIMPLER_OPS = enum.auto()
    SLOWING_FLAG = enum.auto()
    COARSER_DTYPE = enum.auto()
    CPU = enum.auto()


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    """One call of `mend` in the file. `method` and `when` are Python, over the names in runtime/."""

    ops: tuple[str, ...]
    method: str
    when: str | None = None


class Workaround(msgspec.Struct, frozen=True, omit_defaults=True):
    subject: str  # what it works around
    words: str  # what it does, to follow "now"
    harm: Harm
    change: Change = NO_CHANGE  # the flags and switches that it sets
    steps: tuple[Step, ...] = ()  # the outermost first
    seconds: float | None = None  # that the starting case's op took with it

    @property
    def ops(self) -> tuple[str, ...]:
        """The aten ops that it acts on, such as `addmm` or `cumsum.default`. Flags alone act on none."""
        return tuple(dict.fromkeys(op for step in self.steps for op in step.ops))


def flags_workaround(change: Change, reason: str) -> Workaround:
    """Only flags and switches. `reason` is what they work around."""
    settings = Change(change.env, {}, change.switches)
    return Workaround(reason, f"with {settings}", harm_of(settings), settings)


def subject_of(case: Case) -> str:
    """Without the case's flags, which are the user's own and may be many."""
    return kind_of(case).description(case)


def harm_of(change: Change) -> Harm:
    names = {name for name, value in {**change.env, **change.switches}.items() if value is not None}
    return Harm.SLOWING_FLAG if names & _SLOWING else Harm.FLAG


def together(first: Workaround, *others: Workaround) -> Workaround:
    """Several methods for one subject, of which at most the first sets flags."""
    every = (first, *others)
    return Workaround(
        first.subject,
        " and ".join(one.words for one in every),
        max(one.harm for one in every),
        first.change,
        tuple(step for one in every for step in one.steps),
    )
