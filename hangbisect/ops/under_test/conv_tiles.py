"""Splits convolutions into pieces: any rank, transposed or not, forward and backward."""

from __future__ import annotations

from typing import Any

from hangbisect.under_test.workaround.in_pieces import Axis, at_least_fp32, empty_like, zero_padded
from hangbisect.under_test.workaround.op_calls import Arguments, Kernel


def conv_axes(op: Any, args: Arguments) -> dict[str, Axis]:
    """Return the axes along which a convolution can be split.

    `bias_apart` must wrap the split, or each piece adds the bias.
    """
    shape, backward = args["input"].shape, "grad_output" in args
    outs, ins = (1, 0) if args["transposed"] else (0, 1)  # the weight's axes for output and input channels
    sides = zip(("width", "height", "depth"), range(len(shape) - 1, 1, -1))
    found = {name: Axis(shape[dim], {"input": dim}, cut=in_tiles) for name, dim in sides}
    found["batch"] = Axis(shape[0], {"input": 0, "grad_output": 0}, (0, None, None))
    if args["groups"] > 1:
        inputs = {"input": 1, "grad_output": 1, "weight": 0, "bias_sizes": 0, "groups": 0}
        return {**found, "channels": Axis(shape[1], inputs, (1, 0, 0), shape[1] // args["groups"])}
    inputs = {"weight": outs, "grad_output": 1, "bias_sizes": 0}
    return {
        "channels": Axis(shape[1], {"input": 1, "weight": ins}, (1, ins, None) if backward else (None,)),
        "filters": Axis(args["weight"].shape[outs], inputs, (None, outs, 0) if backward else (1,)),
        **found,
    }


def bias_apart(kernel: Kernel, op: Any, args: Arguments, method: Any = None) -> Any:
    """Run the convolution without its bias, through `method` if one is given, and handle the bias separately."""
    sides, backward = range(2, args["input"].ndim), "grad_output" in args
    has_bias = args["output_mask"][2] if backward else args["bias"] is not None
    bare = {**args, "output_mask": [*args["output_mask"][:2], False]} if backward else {**args, "bias": None}
    if backward and not any(args["output_mask"][:2]):
        result: Any = None, None
    elif method:
        result = method(kernel, op, bare)
    else:
        result = kernel(bare) if has_bias else NotImplemented
    if result is NotImplemented:
        return result
    if backward:
        return (*result[:2], args["grad_output"].sum([0, *sides]) if has_bias else None)
    return result.add_(args["bias"].view(-1, *(1 for _ in sides))) if has_bias else result


def in_tiles(kernel: Kernel, args: Arguments, axis: Any, step: int) -> Any:
    """Run the convolution in tiles along one spatial dim of the image.

    Each position in the coarse tensor (the result, unless transposed) corresponds to a window in the fine one. So
    the coarse tensor is cut into slices, and the fine one into their windows, which overlap.
    """
    dim, transposed, backward = axis.inputs["input"], args["transposed"], "grad_output" in args
    window = {name: (list(args[name]) * 3)[: args["input"].ndim - 2] for name in ("padding", "output_padding")}
    padding, extra = window["padding"][dim - 2], window["output_padding"][dim - 2]
    stride, dilation = ((list(args[name]) * 3)[dim - 2] for name in ("stride", "dilation"))
    window["padding"][dim - 2] = window["output_padding"][dim - 2] = 0
    reach = dilation * (args["weight"].shape[dim] - 1) + 1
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
        piece = {**args, **window}
        if coarse_name in args:
            piece[coarse_name] = args[coarse_name].narrow(dim, start, count)
        if fine_name in args:
            piece[fine_name] = zero_padded(
                args[fine_name].narrow(dim, first, inside), dim, before, span - before - inside
            )
        part, weight = kernel(piece)[:2] if backward else (kernel(piece), None)
        if weight is not None:
            weights = at_least_fp32(weight) + (weights if start else 0)
        if part is not None and transposed == backward:
            whole = empty_like(part, dim, coarse) if whole is None else whole
            whole.narrow(dim, start, count).copy_(part)
        elif part is not None:
            whole = empty_like(at_least_fp32(part), dim, fine).zero_() if whole is None else whole
            whole.narrow(dim, first, inside).add_(part.narrow(dim, before, inside))
    return (whole, weights, None) if backward else whole
