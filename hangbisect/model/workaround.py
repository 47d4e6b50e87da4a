"""A remedy as a program gets it, and how much harm it does."""

import msgspec

from hangbisect.model import flags, switches
from hangbisect.model.case import Change, Harm, Hook

# These slow every op of a program, which the time of one op does not show.
_SLOWING = {*flags.SERIALISING, "OMP_NUM_THREADS", "threads", "ATEN_CPU_CAPABILITY"}
# Turning these off disables a whole library's kernels. Without the efficient backend, only math supports every
# call.
_HARM_WHEN_OFF = {"cudnn.enabled": Harm.BACKEND, "mem_efficient_sdp": Harm.SIMPLER_OPS}


class Workaround(msgspec.Struct, frozen=True):
    subject: str  # what it works around
    change: Change  # flags, switches and patches. A program has no choices

    @property
    def description(self) -> str:
        """What the workaround does, worded to follow "now"."""
        switched = (switches.described(name, value) for name, value in self.change.switches.items())
        settings = " and ".join(filter(None, [str(Change(self.change.env, {})), *switched]))
        patches = [patch.description for patch in self.change.patches]
        return " and ".join([f"with {settings}", *patches] if settings else patches)

    @property
    def hooks(self) -> tuple[Hook, ...]:
        return tuple(hook for patch in self.change.patches for hook in patch.hooks)


def harm_of(change: Change) -> Harm:
    """Return the harm of the change's most harmful part."""
    names = {name for name, value in {**change.env, **change.switches}.items() if value is not None}
    of_flags = Harm.SLOWING_FLAG if names & _SLOWING else Harm.FLAG
    of_switches = (harm for name, harm in _HARM_WHEN_OFF.items() if change.switches.get(name) is False)
    return max([of_flags, *of_switches, *(patch.harm for patch in change.patches)])
