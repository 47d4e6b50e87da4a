"""AMD's GFX targets, and the values of HSA_OVERRIDE_GFX_VERSION that suit each."""

import re
from collections.abc import Mapping, Sequence

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
_MOST_NODES = 128
# Each of these applies to one node of the kernel's GPU topology, where it wins over the general override.
NODE_OVERRIDES = tuple(f"{OVERRIDE}_{node}" for node in range(_MOST_NODES))

# The overrides that suit each target: community practice, not AMD's advice. An override changes only the reported
# target, so one from another row would give the GPU code for another instruction set.
_SUITABLE = {
    r"gfx90[29c]": ("9.0.0",),
    r"gfx101[1-3]": ("10.1.0",),
    r"gfx103[1-6]": ("10.3.0",),
    r"gfx1101": ("11.0.0",),
    r"gfx1103": ("11.0.2",),
}
# With these overrides, kernels may need more registers than the card has, or are reported to hang it.
_RISKY = {
    r"gfx110[23]": ("11.0.0",),
    r"gfx115[0-3]": ("11.5.1", "11.0.0"),
}
_GENERATIONS = (r"gfx90[0246c9]", r"gfx94.", r"gfx101.", r"gfx103.", r"gfx11..", r"gfx120.")


def target_of(override: str) -> str | None:
    """Return the target that an override names (`9.0.10` is gfx90a), or None if the runtime would refuse it."""
    match = re.fullmatch(r"([0-9]+)\.([0-9]+)\.([0-9]+)", override)
    return f"gfx{int(match[1])}{int(match[2]):x}{int(match[3]):x}" if match else None


def same_generation(one: str, other: str) -> bool:
    return one == other or any(re.fullmatch(g, one) and re.fullmatch(g, other) for g in _GENERATIONS)


def suitable_overrides(target: str) -> list[str]:
    return _overrides(_SUITABLE, target)


def risky_overrides(target: str) -> list[str]:
    return _overrides(_RISKY, target)


def _overrides(table: Mapping[str, Sequence[str]], target: str) -> list[str]:
    values = (value for pattern, values in table.items() if re.fullmatch(pattern, target) for value in values)
    return [value for value in values if target_of(value) != target]
