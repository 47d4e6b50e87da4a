"""A remedy as a program gets it, and how much harm it does."""

import msgspec

from hangbisect.model import flags
from hangbisect.model.case import Change, Harm, Hook

# These slow every op of a program, which the time of one op does not show.
_SLOWING = {*flags.SERIALISING, "OMP_NUM_THREADS", "threads", "ATEN_CPU_CAPABILITY"}


class Workaround(msgspec.Struct, frozen=True):
    subject: str  # what it works around
    change: Change  # flags, switches and patches. A program has no choices

    @property
    def description(self) -> str:
        """What it does, to follow "now"."""
        settings = str(Change(self.change.env, {}, self.change.switches))
        patches = [patch.description for patch in self.change.patches]
        return " and ".join([f"with {settings}", *patches] if settings else patches)

    @property
    def hooks(self) -> tuple[Hook, ...]:
        return tuple(hook for patch in self.change.patches for hook in patch.hooks)


def harm_of(change: Change) -> Harm:
    """Return the harm of its most harmful part."""
    names = {name for name, value in {**change.env, **change.switches}.items() if value is not None}
    of_flags = Harm.SLOWING_FLAG if names & _SLOWING else Harm.FLAG
    return max([of_flags, *(patch.harm for patch in change.patches)])
