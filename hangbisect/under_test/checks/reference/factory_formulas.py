"""Reference formulas for ops that make a tensor from numbers alone. Any slice can be computed without the rest."""

from typing import Any, Callable, Optional

import torch

from .formula import Formula, Windows, labels_of
from .schema import Named, OpSchema, any_of

_FILLS = any_of("(new_)?(zeros|ones|full)")


def factory_formula(op: OpSchema, a: Named, got: Any, by_torch: Callable[[Named], Any]) -> Optional[Formula]:
    """Return the formula of a factory op, such as `zeros` or `arange`, or None for any other op."""
    labels = labels_of("*", got.dim())

    def with_window(a: Named, windows: Windows) -> Named:
        return {**a, "window": tuple(range(windows[label].start, windows[label].stop) for label in labels)}

    def places(a: Named, axis: int = 0) -> Any:
        """Return the indices, in the whole result, of the slice being checked along this axis."""
        window = a["window"][axis]
        dtype = torch.float64 if got.is_floating_point() else torch.int64
        return torch.arange(len(window), dtype=dtype, device="cpu") + window.start

    def arange(a: Named) -> Any:
        return a.get("start", 0) + a.get("step", 1) * places(a)

    def linspace(a: Named) -> Any:
        return a["start"] + (a["end"] - a["start"]) * places(a) / max(got.numel() - 1, 1)

    def eye(a: Named) -> Any:
        return places(a)[:, None] == places(a, 1)

    def filled(a: Named) -> Any:
        return by_torch({**a, "size": list(map(len, a["window"]))})

    if _FILLS(op.name):
        if "self" in a:  # only its dtype is used
            a["self"] = a["self"].new_empty(0)
        return Formula(filled, {}, "*", crop=with_window)
    if op.name == "linspace" and got.is_floating_point():
        a["steps"] = None  # or it would count as one of the input values
        return Formula(linspace, {}, "*", crop=with_window)
    compute = {"arange": arange, "eye": eye}.get(op.name)
    return Formula(compute, {}, "*", crop=with_window) if compute else None
