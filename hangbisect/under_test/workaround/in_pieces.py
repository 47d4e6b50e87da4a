"""The methods that change an op's sizes. `axes(op, a)` says what sizes a call has, and how each is cut."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch

from .dispatch import STRICT, Arguments, Call
from .same_size import each, on_copies


class Axis(NamedTuple):
    size: int
    inputs: dict[str, int] | None = None  # where it lies in each argument. With none, it cannot be cut
    outputs: tuple[int | None, ...] = ()  # the same for each result, or None where the pieces add up
    grain: int = 1  # a piece is a multiple of this
    cut: Any = None  # what does the cutting, where `in_slices` does not


def beyond(passes: list[dict[str, int]], axes: dict[str, Axis]) -> bool:
    """Whether a call is larger, in some way, than each of those that were seen to pass."""
    return all(any(axis.size > sizes.get(name, 1) for name, axis in axes.items()) for sizes in passes)


def in_pieces(call: Call, op: Any, a: Arguments, axes: Any, most: dict[str, int]) -> Any:
    found: dict[str, Axis] = axes(op, a)
    steps = {name: min(x.size, most.get(name, x.size)) if x.inputs else x.size for name, x in found.items()}
    if 0 in steps.values():
        return call(a)
    if STRICT and any(steps[name] > most.get(name, steps[name]) for name in found):
        raise NotImplementedError(f"{op} cannot be cut down to {most}")
    # Where a size is too large and cannot be cut, others make up for it: first the one that cured the fault.
    cured, *others = most
    room = math.prod(most.values())
    if found.keys() <= most.keys():
        room = most[cured] * math.prod(min(most[name], steps.get(name, 1)) for name in others)
    for name in (name for name in (cured, *found) if name in found and found[name].inputs):
        while math.prod(steps.values()) > room and steps[name] > 1:
            steps[name] -= steps[name] // 2
    cuts = [(axis, steps[name]) for name, axis in found.items() if steps[name] < axis.size]
    if cuts and op.name() != "aten::copy_":
        call = partial(on_copies, call, op, copy=without_gaps)
    for axis, step in cuts:
        call = partial(axis.cut or in_slices, call, axis=axis, step=step)
    return call(a)


def without_gaps(t: Any) -> Any:
    """A slice keeps the strides of the whole, and a kernel may fail on those too."""
    return t.clone() if sum((n - 1) * stride for n, stride in zip(t.shape, t.stride())) >= t.numel() else t


def share(value: Any, dim: int, start: int, count: int, size: int) -> Any:
    """The part of an argument that goes with `count` of an axis's `size`."""
    if isinstance(value, list) and isinstance(value[0], int):  # a shape
        return [n * count // size if at == dim % len(value) else n for at, n in enumerate(value)]
    if isinstance(value, list):
        return [share(item, dim, start, count, size) for item in value]
    if isinstance(value, int):
        return value * count // size
    if value is None or value.ndim < -dim or value.shape[dim] == 1:  # it is broadcast
        return value
    return value.narrow(dim, value.shape[dim] * start // size, value.shape[dim] * count // size)


def in_slices(call: Call, a: Arguments, axis: Axis, step: int, adjust: Any = None) -> Any:
    """`adjust(piece, start)` gives a piece's arguments, where slicing them is not all."""
    step, size = max(step - step % axis.grain, axis.grain), axis.size
    wholes: dict[int, Any] = {}
    for start in range(0, size, step):
        count = min(step, size - start)
        sliced = {
            name: share(a[name], n, start, count, size) for name, n in (axis.inputs or {}).items() if name in a
        }
        piece = adjust({**a, **sliced}, start) if adjust else {**a, **sliced}
        result = call(piece)
        parts = result if isinstance(result, tuple) else (result,)
        for n, (part, dim) in enumerate(zip(parts, axis.outputs)):
            if part is None or not part.numel():
                wholes[n] = part
            elif part is piece.get("self"):  # it was changed in place
                wholes[n] = a["self"]
            elif dim is None:
                wholes[n] = wholes[n].add_(part) if start else fit_to_sum(part)
            else:
                if not start:
                    wholes[n] = longer(part, dim, part.shape[dim] * size // count)
                share(wholes[n], dim, start, count, size).copy_(part)
    joined = [None if part is None else wholes[n].to(part.dtype) for n, part in enumerate(parts)]
    return tuple(joined) if isinstance(result, tuple) else joined[0]


def fit_to_sum(t: Any) -> Any:
    return t.float() if t.dtype in (torch.float16, torch.bfloat16) else t


def longer(t: Any, dim: int, length: int) -> Any:
    """An empty tensor that lies in memory as `t` does."""
    shape = list(t.shape)
    shape[dim] = length
    order = range(t.ndim) if t.is_contiguous() else sorted(range(t.ndim), key=lambda n: -t.stride(n))
    return torch.empty_permuted(shape, list(order), dtype=t.dtype, device=t.device)


def zero_padded(t: Any, dim: int, before: int, behind: int) -> Any:
    return torch.constant_pad_nd(t, [0, 0] * (t.ndim - 1 - dim % t.ndim) + [before, behind])


def padded(call: Call, op: Any, a: Arguments, axes: Any, multiples: dict[str, int]) -> Any:
    for name, axis in axes(op, a).items():
        extra = -axis.size % multiples.get(name, 1)
        if extra and axis.inputs and axis.grain == 1 and "groups" not in axis.inputs:
            call = partial(with_zeros, call, axis=axis, extra=extra)
    return call(a)


def with_zeros(call: Call, a: Arguments, axis: Axis, extra: int) -> Any:
    def grown(value: Any, dim: int) -> Any:
        if not isinstance(value, torch.Tensor):
            return share(value, dim, 0, axis.size + extra, axis.size)
        fits = value.ndim >= -dim and value.shape[dim] == axis.size
        return zero_padded(value, dim, 0, extra) if fits else value

    def cropped(part: Any) -> Any:
        dim = next(dims)
        return part if part is None or dim is None else part.narrow(dim, 0, axis.size).contiguous()

    dims = iter(axis.outputs)
    return each(
        cropped, call({**a, **{name: grown(a[name], n) for name, n in (axis.inputs or {}).items() if name in a}})
    )
