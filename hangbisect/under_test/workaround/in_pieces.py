"""The workarounds that change an op's sizes. `axes(op, args)` gives a call's sizes, and how to split each."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch

from .dispatch import STRICT
from .op_calls import Arguments, Kernel
from .same_size import on_copies


class Axis(NamedTuple):
    size: int
    inputs: dict[str, int] | None = None  # its dim in each argument. If None, it cannot be split
    outputs: tuple[int | None, ...] = ()  # its dim in each result, or None if the pieces' results are summed
    grain: int = 1  # a piece's size is a multiple of this
    cut: Any = None  # the function that splits it, if not `in_slices`


def larger_than(passes: list[dict[str, int]], axes: dict[str, Axis]) -> bool:
    """Return whether the call is larger, along some axis, than each of the calls that were seen to pass."""
    return all(any(axis.size > sizes.get(name, 1) for name, axis in axes.items()) for sizes in passes)


def in_pieces(kernel: Kernel, op: Any, args: Arguments, axes: Any, most: dict[str, int]) -> Any:
    """Run the op on pieces that are no larger than `most` along any axis, and join the results."""
    found: dict[str, Axis] = axes(op, args)
    steps = {name: min(x.size, most.get(name, x.size)) if x.inputs else x.size for name, x in found.items()}
    if 0 in steps.values():
        return NotImplemented
    if STRICT and any(steps[name] > most.get(name, steps[name]) for name in found):
        raise NotImplementedError(f"{op} cannot be cut down to {most}")
    # If an axis is too large and cannot be split, shrink others to make up for it, first the one that cured the
    # fault.
    cured, *others = most
    room = math.prod(most.values())
    if found.keys() <= most.keys():
        room = most[cured] * math.prod(min(most[name], steps.get(name, 1)) for name in others)
    for name in (name for name in (cured, *found) if name in found and found[name].inputs):
        while math.prod(steps.values()) > room and steps[name] > 1:
            steps[name] -= steps[name] // 2
    cuts = [(axis, steps[name]) for name, axis in found.items() if max(steps[name], axis.grain) < axis.size]
    if not cuts:
        return NotImplemented
    if op.name() != "aten::copy_":
        kernel = partial(on_copies, kernel, op, copy=without_gaps)
    for axis, step in cuts:
        kernel = partial(axis.cut or in_slices, kernel, axis=axis, step=step)
    return kernel(args)


def without_gaps(t: Any) -> Any:
    """Copy a slice that still has the strides of the whole, since a kernel may fail on those too."""
    return t.clone() if sum((n - 1) * stride for n, stride in zip(t.shape, t.stride())) >= t.numel() else t


def slice_of(value: Any, dim: int, start: int, count: int, size: int) -> Any:
    """Return the part of an argument for positions `start` to `start + count` of an axis of length `size`.

    A tensor is sliced along `dim` unless it is broadcast. Shapes and integers are scaled in proportion.
    """
    if isinstance(value, list) and isinstance(value[0], int):  # a shape
        return [n * count // size if at == dim % len(value) else n for at, n in enumerate(value)]
    if isinstance(value, list):
        return [slice_of(item, dim, start, count, size) for item in value]
    if isinstance(value, int):
        return value * count // size
    if value is None or value.ndim < -dim or value.shape[dim] == 1:  # it is broadcast
        return value
    return value.narrow(dim, value.shape[dim] * start // size, value.shape[dim] * count // size)


def in_slices(kernel: Kernel, args: Arguments, axis: Axis, step: int, adjust: Any = None) -> Any:
    """Run the op on slices of one axis. `adjust(piece, start)` changes a slice's other arguments to suit."""
    step, size = max(step - step % axis.grain, axis.grain), axis.size
    cut = {name: dim for name, dim in (axis.inputs or {}).items() if name in args}
    wholes: dict[int, Any] = {}
    for start in range(0, size, step):
        count = min(step, size - start)
        piece = {**args, **{name: slice_of(args[name], dim, start, count, size) for name, dim in cut.items()}}
        result = kernel(adjust(piece, start) if adjust else piece)
        parts = result if isinstance(result, tuple) else (result,)
        for n, (part, dim) in enumerate(zip(parts, axis.outputs)):
            if part is not None and part is piece.get("self"):  # it was changed in place
                wholes[n] = args["self"]
            elif part is None or (not part.numel() and part.ndim == 1):  # a result that was not asked for
                wholes[n] = part
            elif dim is None:
                wholes[n] = wholes[n].add_(part) if start else at_least_fp32(part)
            else:
                if not start:
                    wholes[n] = empty_like(part, dim, part.shape[dim] * size // count)
                slice_of(wholes[n], dim, start, count, size).copy_(part)
    return tuple(wholes.values()) if isinstance(result, tuple) else wholes[0]


def at_least_fp32(t: Any) -> Any:
    return t.float() if t.dtype in (torch.float16, torch.bfloat16) else t


def empty_like(t: Any, dim: int, length: int) -> Any:
    """Return an empty tensor with the memory layout of `t`, but with this length along `dim`."""
    shape = list(t.shape)
    shape[dim] = length
    order = range(t.ndim) if t.is_contiguous() else sorted(range(t.ndim), key=lambda n: -t.stride(n))
    return torch.empty_permuted(shape, list(order), dtype=t.dtype, device=t.device)


def zero_padded(t: Any, dim: int, before: int, behind: int) -> Any:
    return torch.constant_pad_nd(t, [0, 0] * (t.ndim - 1 - dim % t.ndim) + [before, behind])


def padded(kernel: Kernel, op: Any, args: Arguments, axes: Any, multiples: dict[str, int]) -> Any:
    """Run the op with these axes padded with zeros to their `multiples`, and crop the result."""
    padding = kernel
    for name, axis in axes(op, args).items():
        extra = -axis.size % multiples.get(name, 1)
        if extra and axis.inputs and "groups" not in axis.inputs:
            padding = partial(with_zeros, padding, axis=axis, extra=extra)
    return NotImplemented if padding is kernel else padding(args)


def with_zeros(kernel: Kernel, args: Arguments, axis: Axis, extra: int) -> Any:
    def grown(value: Any, dim: int) -> Any:
        if not isinstance(value, torch.Tensor):
            return slice_of(value, dim, 0, axis.size + extra, axis.size)
        has_axis = value.ndim >= -dim and value.shape[dim] == axis.size
        return zero_padded(value, dim, 0, extra) if has_axis else value

    def cropped(part: Any, dim: int | None) -> Any:
        return part if part is None or dim is None else part.narrow(dim, 0, axis.size).clone()

    larger = {name: grown(args[name], dim) for name, dim in (axis.inputs or {}).items() if name in args}
    result = kernel({**args, **larger})
    if isinstance(result, tuple):
        return tuple(map(cropped, result, axis.outputs))
    return cropped(result, axis.outputs[0])
