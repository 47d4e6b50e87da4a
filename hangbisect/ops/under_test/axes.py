"""The axes of each family of ops: their sizes, and which can be split without changing the result."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Iterable

import torch

from hangbisect.under_test.workaround.dispatch import autograd_sees_parts
from hangbisect.under_test.workaround.in_pieces import Axis, in_slices
from hangbisect.under_test.workaround.op_calls import Arguments, Kernel, is_pointwise, tensors
from hangbisect.under_test.workaround.same_size import laid_out


def factors(args: Arguments) -> list[str]:
    """Return the names of a product's two matrices."""
    return [name for name in args if name in ("self", "mat1", "mat2", "batch1", "batch2")][-2:]


def matrix_axes(op: Any, args: Arguments) -> dict[str, Axis]:
    left, right = factors(args)
    bias = [] if left == "self" else ["self"]
    add_bias_once = partial(
        in_slices, adjust=lambda piece, start: {**piece, "beta": 0} if start and bias else piece
    )
    return {
        "inner": Axis(args[left].shape[-1], {left: -1, right: -2}, (None,), cut=add_bias_once),
        "columns": Axis(args[right].shape[-1], dict.fromkeys([right, *bias], -1), (-1,)),
        "rows": Axis(args[left].shape[-2], dict.fromkeys([left, *bias], -2), (-2,)),
        "batch": Axis(math.prod(args[left].shape[:-2]), dict.fromkeys([left, right, *bias], -3), (-3,)),
    }


def matrices_laid_out(kernel: Kernel, op: Any, args: Arguments, first: int, second: int) -> Any:
    return laid_out(kernel, op, args, dict(zip(factors(args), (first, second))))


def copies_between(from_gpu: bool, to_gpu: bool, args: Arguments) -> bool:
    return (getattr(args["src"], "is_cuda", False), args["self"].is_cuda) == (from_gpu, to_gpu)


def copy_axes(op: Any, args: Arguments) -> dict[str, Axis]:
    """Return a copy's axes. A copy between contiguous tensors counts as a single row."""
    target = args["self"]
    flat = target.is_contiguous() and all(t.is_contiguous() and t.shape == target.shape for t in tensors(args))
    length = target.numel() if flat or not target.ndim else target.shape[-1]

    def in_parts(kernel: Kernel, piece: Arguments, axis: Axis, step: int) -> Any:
        whole, source = piece["self"], piece["src"].expand_as(piece["self"])
        if axis is found["bytes"]:
            pair = (t.view(-1) if flat else t for t in (whole, source))
            parts = [t.split(max(step // target.element_size(), 1), -1) for t in pair]
        elif math.prod(whole.shape[1:-1]) <= step:
            parts = [t.split(step // math.prod(whole.shape[1:-1])) for t in (whole, source)]
        else:
            parts, kernel = [whole.unbind(), source.unbind()], partial(in_parts, kernel, axis=axis, step=step)
        for part, source_part in zip(*parts):
            kernel({**piece, "self": part, "src": source_part})
        return whole

    inputs = {"self": 0, "src": 0} if isinstance(args["src"], torch.Tensor) and target.ndim else None
    found = {
        "bytes": Axis(length * target.element_size(), inputs, cut=in_parts),
        "rows": Axis(target.numel() // max(length, 1), inputs, cut=in_parts),
    }
    return found


def shape_axes(args: Arguments, cuts: dict[int, Axis]) -> dict[str, Axis]:
    """Return the axes of the arguments of highest rank. Only those in `cuts` can be cut."""
    shapes = [t.shape for t in tensors(args)]
    rank = max(map(len, shapes))
    sizes = [max(column) for column in zip(*(shape for shape in shapes if len(shape) == rank))]
    return {f"axis {n} of {rank}": cuts.get(n) or Axis(size) for n, size in enumerate(sizes)}


def batch_axes(args: Arguments, free: Iterable[int], reduced: Iterable[int] = ()) -> dict[str, Axis]:
    """Return the axes of an op that can be split along the `free` axes, like a batch.

    Its results lack the `reduced` ones.
    """
    rank, cuts = max(t.ndim for t in tensors(args)), {}
    widest = {name: value for name, value in args.items() if any(t.ndim == rank for t in tensors(value))}
    for n in free:
        size, *others = {t.shape[n] for t in tensors(widest) if t.ndim == rank}
        place = n - sum(dim < n for dim in reduced)
        # A backward op's later results are the gradients of weights, which all the pieces share.
        outputs = (place, None, None) if "output_mask" in args and "grid" not in args else (place,) * 4
        cuts[n] = Axis(size, dict.fromkeys([*widest, "input_size"], n - rank), outputs) if not others else None
    return shape_axes(args, {n: axis for n, axis in cuts.items() if axis})


def pointwise_axes(op: Any, args: Arguments) -> dict[str, Axis]:
    """Return the axes of an op that fits no other family.

    They can be split only if torch tags the op as pointwise.
    """
    copies = op.name() == "aten::copy_" or (op.name() == "aten::_to_copy" and not args["non_blocking"])
    if not (is_pointwise(op) or copies) or torch.Tag.data_dependent_output in op.tags:
        return shape_axes(args, {})
    if autograd_sees_parts(op, args):  # each piece's gradient of a broadcast operand would be rounded, or overflow
        return shape_axes(args, {})
    given = {name: value for name, value in args.items() if isinstance(value, torch.Tensor)}
    rank = max(t.ndim for t in given.values())
    sizes = {n: max(t.shape[n] for t in given.values() if t.ndim >= -n) for n in range(-rank, 0)}
    return shape_axes(args, {rank + n: Axis(size, dict.fromkeys(given, n), (n, n)) for n, size in sizes.items()})


def dim_axes(op: Any, args: Arguments) -> dict[str, Axis]:
    """Return the axes of an op that works along `dim`, as softmax does, or reduces it. No `dim` means all."""
    rank, dims = max(t.ndim for t in tensors(args)), args.get("dim", args.get("dims"))
    dims = [dim % max(rank, 1) for dim in ([dims] if isinstance(dims, int) else dims or range(rank))]
    return batch_axes(args, [n for n in range(rank) if n not in dims], dims if args.get("keepdim") is False else ())


def trailing_axes(op: Any, args: Arguments, count: int = 0) -> dict[str, Axis]:
    """Return the axes of an op that works on the last `count` axes, as pooling does.

    Pads and norms give their own count.
    """
    count = count or len(args.get("normalized_shape", ())) or len(args["pad"]) // 2
    return batch_axes(args, range(max(t.ndim for t in tensors(args)) - count))


def group_norm_axes(op: Any, args: Arguments) -> dict[str, Axis]:
    batch, channels = args["input"].shape[:2]
    grain = channels // args.get("group", args.get("num_groups"))
    per_sample = ("input", "grad_out", "mean", "rstd")
    per_channel = {
        **dict.fromkeys(per_sample, 1),
        **dict.fromkeys(("weight", "bias", "C", "group", "num_groups"), 0),
    }
    backward = "grad_out" in args
    cuts = {
        0: Axis(batch, dict.fromkeys((*per_sample, "N"), 0), (0, None, None) if backward else (0, 0, 0)),
        1: Axis(channels, per_channel, (1, 0, 0) if backward else (1, 1, 1), grain),
    }
    return shape_axes(args, cuts)


def batch_norm_axes(op: Any, args: Arguments) -> dict[str, Axis]:
    inputs = {name: min(value.ndim - 1, 1) for name, value in args.items() if isinstance(value, torch.Tensor)}
    return shape_axes(args, {1: Axis(args["input"].shape[1], inputs, (1, 0, 0, 0))})
