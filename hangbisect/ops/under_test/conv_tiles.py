"""Convolutions of any rank, transposed or not, forward and backward."""

from __future__ import annotations

from typing import Any

from hangbisect.under_test.workaround.dispatch import Arguments, Call
from hangbisect.under_test.workaround.in_pieces import Axis, fit_to_sum, longer, zero_padded


def conv_axes(op: Any, a: Arguments) -> dict[str, Axis]:
    """Pieces would each add the bias, so `bias_apart` comes first."""
    shape, backward = a["input"].shape, "grad_output" in a
    outs, ins = (1, 0) if a["transposed"] else (0, 1)  # in the weight
    sides = zip(("width", "height", "depth"), range(len(shape) - 1, 1, -1))
    found = {name: Axis(shape[dim], {"input": dim}, cut=in_tiles) for name, dim in sides}
    found["batch"] = Axis(shape[0], {"input": 0, "grad_output": 0}, (0, None, None))
    if a["groups"] > 1:
        inputs = {"input": 1, "grad_output": 1, "weight": 0, "bias_sizes": 0, "groups": 0}
        return {**found, "channels": Axis(shape[1], inputs, (1, 0, 0), shape[1] // a["groups"])}
    inputs = {"weight": outs, "grad_output": 1, "bias_sizes": 0}
    return {
        "channels": Axis(shape[1], {"input": 1, "weight": ins}, (1, ins, None) if backward else (None,)),
        "filters": Axis(a["weight"].shape[outs], inputs, (None, outs, 0) if backward else (1,)),
        **found,
    }


def bias_apart(call: Call, op: Any, a: Arguments) -> Any:
    sides = range(2, a["input"].ndim)
    if "grad_output" not in a:
        result = call({**a, "bias": None})
        return result if a["bias"] is None else result.add_(a["bias"].view(-1, *(1 for _ in sides)))
    *wanted, bias_wanted = a["output_mask"]
    gradients = call({**a, "output_mask": [*wanted, False]})[:2] if any(wanted) else (None, None)
    return (*gradients, a["grad_output"].sum([0, *sides]) if bias_wanted else None)


def in_tiles(call: Call, a: Arguments, axis: Any, step: int) -> Any:
    """Each place on the coarse side (the result's, unless transposed) goes with a window on the fine side.

    So the coarse side is cut in slices, and the fine side in their windows, which overlap by a halo.
    """
    dim, transposed, backward = axis.inputs["input"], a["transposed"], "grad_output" in a
    window = {name: (list(a[name]) * 3)[: a["input"].ndim - 2] for name in ("padding", "output_padding")}
    padding, extra = window["padding"][dim - 2], window["output_padding"][dim - 2]
    stride, dilation = ((list(a[name]) * 3)[dim - 2] for name in ("stride", "dilation"))
    window["padding"][dim - 2] = window["output_padding"][dim - 2] = 0
    reach = dilation * (a["weight"].shape[dim] - 1) + 1
    if transposed:
        coarse, fine = axis.size, (axis.size - 1) * stride + reach - 2 * padding + extra
    else:
        coarse, fine = (axis.size + 2 * padding - reach) // stride + 1, axis.size
        step = max((step - reach) // stride + 1, 1)
    coarse_name, fine_name = ("input", "grad_output") if transposed else ("grad_output", "input")
    whole = weights = None
    for start in range(0, coarse, step):
        count = min(step, coarse - start)
        low, span = start * stride - padding, (count - 1) * stride + reach
        first, last = (min(max(edge, 0), fine) for edge in (low, low + span))
        before, inside = min(max(first - low, 0), span), last - first
        piece = {**a, **window}
        if coarse_name in a:
            piece[coarse_name] = a[coarse_name].narrow(dim, start, count)
        if fine_name in a:
            piece[fine_name] = zero_padded(
                a[fine_name].narrow(dim, first, inside), dim, before, span - before - inside
            )
        part, weight = call(piece)[:2] if backward else (call(piece), None)
        if weight is not None:
            weights = fit_to_sum(weight) + (weights if start else 0)
        if part is not None and transposed == backward:
            whole = longer(part, dim, coarse) if whole is None else whole
            whole.narrow(dim, start, count).copy_(part)
        elif part is not None:
            whole = longer(part, dim, fine).zero_() if whole is None else whole
            whole.narrow(dim, first, inside).add_(part.narrow(dim, before, inside))
    return (whole, None if weights is None else weights.to(a["weight"].dtype), None) if backward else whole
