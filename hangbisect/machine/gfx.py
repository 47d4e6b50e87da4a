"""AMD's GFX targets, and which overrides suit one."""

import re
from collections.abc import Sequence

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"

# Community practice, not AMD's word. An override changes only the label, so across these lines the GPU
# would run another instruction set.
_SUITABLE = {
    r"gfx90[29c]": ("9.0.0",),
    r"gfx101[1-3]": ("10.1.0",),
    r"gfx103[1-6]": ("10.3.0",),
    r"gfx110[1-3]": ("11.0.0",),
    r"gfx115[0-3]": ("11.5.1", "11.0.0"),
}
_GENERATIONS = (r"gfx90[0246c9]", r"gfx94.", r"gfx101.", r"gfx103.", r"gfx11..", r"gfx120.")


def target_of(override: str) -> str | None:
    """`9.0.10` is gfx90a. None for text that the runtime refuses."""
    match = re.fullmatch(r"([0-9]+)\.([0-9]+)\.([0-9]+)", override)
    return f"gfx{int(match[1])}{int(match[2]):x}{int(match[3]):x}" if match else None


def same_generation(one: str, other: str) -> bool:
    return one == other or any(re.fullmatch(g, one) and re.fullmatch(g, other) for g in _GENERATIONS)


def overrides_for(target: str, arch_list: Sequence[str]) -> list[str]:
    # RDNA 3.5 is reported to fail under either override, so they are a last resort for it.
    if target.startswith("gfx115") and target in arch_list:
        return []
    values = (value for pattern, values in _SUITABLE.items() if re.fullmatch(pattern, target) for value in values)
    return [value for value in values if target_of(value) != target]
