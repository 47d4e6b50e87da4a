"""A case, the changes that can be made to one, and the one definition of "smaller"."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

SEQUENCE = "sequence"


class Case(msgspec.Struct, frozen=True, omit_defaults=True):
    """One thing to run. `params` are fixed facts of the op, such as a stride: the search never varies them."""

    op: str
    dims: dict[str, int]
    choices: dict[str, str]
    env: dict[str, str]
    params: dict[str, Any] = {}
    steps: "tuple[Case, ...]" = ()  # quoted whole, or Python 3.10 leaves the name unresolved

    @property
    def key(self) -> bytes:
        """Equal for equal cases, and hashable."""
        fields = (self.op, self.dims, self.choices, self.env, self.params)
        return msgspec.json.encode(fields, order="deterministic") + b"".join(step.key for step in self.steps)

    @property
    def parts(self) -> tuple["Case", ...]:
        """The steps of a sequence, or the case itself."""
        return self.steps or (self,)

    @property
    def axes(self) -> dict[str, int]:
        """Every dim by name. In a sequence, `2.out` is the `out` of the second step."""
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


class Change(msgspec.Struct, frozen=True):
    """Flags to set (None unsets one) and choices to switch. In a sequence a choice switches in every step."""

    env: dict[str, str | None]
    choices: dict[str, str]

    def __str__(self) -> str:
        flags = [f"{name} unset" if value is None else f"{name}={value}" for name, value in self.env.items()]
        return " and ".join([*flags, *(f"{name} {value}" for name, value in self.choices.items())])


def merged(changes: Iterable[Change]) -> Change:
    env: dict[str, str | None] = {}
    choices: dict[str, str] = {}
    for change in changes:
        env |= change.env
        choices |= change.choices
    return Change(env, choices)


def changed(case: Case, change: Change) -> Case:
    return replace(
        case,
        env={name: value for name, value in {**case.env, **change.env}.items() if value is not None},
        choices={name: change.choices.get(name, value) for name, value in case.choices.items()},
        # On Python 3.10 an empty generator makes a new empty tuple, which the JSON would not omit.
        steps=tuple(changed(step, Change({}, change.choices)) for step in case.steps) or (),
    )


def sequence(steps: Iterable[Case], **params: Any) -> Case:
    """Cases run in order in one process, which has one environment: that of the first."""
    parts = [part for step in steps for part in step.parts]
    return Case(SEQUENCE, {}, {}, parts[0].env, params, tuple(replace(part, env={}) for part in parts))


def order(case: Case) -> tuple[int, int, int]:
    """Smaller sorts first. A step is harder to read than a big dim, and a big dim than a flag."""
    return len(case.steps), case.size, len(case.env)
