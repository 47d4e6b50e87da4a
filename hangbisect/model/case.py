"""A case, the changes that can be made to one, and the one definition of "smaller"."""

import enum
import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

SEQUENCE = "sequence"
ARGUMENT_NAMES = "names"  # a key of an `aten` case's params: what the op's schema calls its `args`
# Params that only limit the search or name the case. Cases that differ only in these are the same case.
_NOT_IDENTITY = ("floors", "alternatives", "name", ARGUMENT_NAMES)

SwitchValue = bool | int | str


class Harm(enum.IntEnum):
    """How much a kind of workaround may cost a program in speed, memory and precision, from least to most."""

    FLAG = enum.auto()
    BACKEND = enum.auto()
    LAYOUT = enum.auto()
    PIECES = enum.auto()
    PADDING = enum.auto()
    WIDER_DTYPE = enum.auto()
    SIMPLER_OPS = enum.auto()
    SLOWING_FLAG = enum.auto()
    CPU = enum.auto()


class Hook(msgspec.Struct, frozen=True, omit_defaults=True):
    """Sends calls of these aten ops through a workaround.

    `method` (the workaround) and `when` (the condition for it) are Python expressions, evaluated in workaround.py.
    """

    ops: tuple[str, ...]
    method: str
    when: str | None = None


class Patch(msgspec.Struct, frozen=True):
    """A workaround for one op."""

    name: str  # the kind of workaround, such as "pieces". Patches with the same name are alternatives
    description: str  # what it does, worded to follow "now"
    harm: Harm
    hooks: tuple[Hook, ...]  # the outermost first


class Loop(msgspec.Struct, frozen=True, omit_defaults=True):
    """Says to repeat a case in one process, until the limit on seconds or on repeats is reached."""

    seconds: float
    times: int = 10**12
    wait_every: int = 1  # how many repeats are queued on the GPU between syncs

    def __post_init__(self) -> None:
        # A journal gives 20 back as 20.0, and the case has to keep its key.
        msgspec.structs.force_setattr(self, "seconds", float(self.seconds))


class Case(msgspec.Struct, frozen=True, omit_defaults=True):
    """One op, sequence or command to run. `params` are fixed facts, such as a stride, that no search varies."""

    op: str
    dims: dict[str, int]
    choices: dict[str, str]
    env: dict[str, str]
    params: dict[str, Any] = {}
    steps: "tuple[Case, ...]" = ()  # quoted as a whole, or Python 3.10 leaves the name unresolved
    switches: dict[str, SwitchValue] = {}  # torch's global settings, by their names in switches.py
    files: dict[str, str] = {}  # the files beside its script: each name, and the digest under which it is stored
    loop: Loop | None = None

    @property
    def key(self) -> bytes:
        """A digest that identifies the case, for use as a dictionary key."""
        params = {name: value for name, value in self.params.items() if name not in _NOT_IDENTITY}
        fields = (self.op, self.dims, self.choices, self.env, params, self.switches, self.files, self.loop)
        own = msgspec.json.encode(fields, order="deterministic")
        return hashlib.blake2b(own + b"".join(step.key for step in self.steps), digest_size=16).digest()

    @property
    def floors(self) -> dict[str, int]:
        """The minimum size of each dim whose minimum is not 1."""
        return dict(self.params.get("floors", {}))

    @property
    def alternatives(self) -> dict[str, list[str]]:
        """For each choice that the user declared, the values that it may take."""
        return dict(self.params.get("alternatives", {}))

    @property
    def parts(self) -> tuple["Case", ...]:
        """The steps of a sequence, or the case itself."""
        return self.steps or (self,)

    @property
    def axes(self) -> dict[str, int]:
        """The size of every dim, by name. In a sequence, `2.out` is the `out` of the second step."""
        if not self.steps:
            return self.dims
        return {f"{n}.{dim}": size for n, step in enumerate(self.steps, 1) for dim, size in step.dims.items()}

    @property
    def size(self) -> int:
        return sum(math.prod(part.dims.values()) for part in self.parts)

    def resized(self, sizes: Mapping[str, int]) -> "Case":
        if not self.steps:
            return replace(self, dims={**self.dims, **sizes})
        steps = (
            step.resized({dim: sizes.get(f"{n}.{dim}", size) for dim, size in step.dims.items()})
            for n, step in enumerate(self.steps, 1)
        )
        return replace(self, steps=tuple(steps))


class Change(msgspec.Struct, frozen=True, omit_defaults=True):
    """A remedy: flags and switches to set (None unsets one), choices to make, and patches to apply."""

    env: dict[str, str | None]
    choices: dict[str, str]
    switches: dict[str, SwitchValue | None] = {}
    patches: tuple[Patch, ...] = ()

    def __str__(self) -> str:
        settings = {**self.env, **self.switches}
        flags = [f"{name} unset" if value is None else f"{name}={value}" for name, value in settings.items()]
        choices = [f"{name} {value}" for name, value in self.choices.items()]
        return " and ".join([*flags, *choices, *(patch.description for patch in self.patches)])


def merged(changes: Iterable[Change]) -> Change:
    env: dict[str, str | None] = {}
    choices: dict[str, str] = {}
    switches: dict[str, SwitchValue | None] = {}
    patches: list[Patch] = []
    for change in changes:
        patches += [patch for patch in change.patches if patch not in patches]
        env |= change.env
        choices |= change.choices
        switches |= change.switches
    return Change(env, choices, switches, tuple(patches))


def changed(case: Case, change: Change) -> Case:
    """Return the case with the change applied, except for its patches, which need a file.

    In a sequence, the choices are applied to every step.
    """
    return replace(
        case,
        env={name: value for name, value in {**case.env, **change.env}.items() if value is not None},
        choices={name: change.choices.get(name, value) for name, value in case.choices.items()},
        switches={name: value for name, value in {**case.switches, **change.switches}.items() if value is not None},
        # On Python 3.10 an empty generator makes a new empty tuple, which the JSON would not omit.
        steps=tuple(changed(step, Change({}, change.choices)) for step in case.steps) or (),
    )


def sequence(steps: Iterable[Case], **params: Any) -> Case:
    """Return a case that runs these steps in order in one process, with the flags and switches of the first."""
    parts = [part for step in steps for part in step.parts]
    bare = tuple(replace(part, env={}, switches={}) for part in parts)
    return Case(SEQUENCE, {}, {}, parts[0].env, params, bare, parts[0].switches)


def order(case: Case) -> tuple[int, int, int]:
    """Return a sort key that puts smaller cases first: by number of steps, then size, then number of flags."""
    return len(case.steps), case.size, len(case.env) + len(case.switches)
