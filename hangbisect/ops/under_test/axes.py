"""The sizes of each family of ops, and along which of them pieces give the same result as the whole."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Iterable

import torch

from hangbisect.under_test.workaround.dispatch import Arguments, Call, tensors
from hangbisect.under_test.workaround.in_pieces import Axis, in_slices
from hangbisect.under_test.workaround.same_size import laid_out, with_backends


def factors(a: Arguments) -> list[str]:
    return [name for name in a if name in ("self", "mat1", "mat2", "batch1", "batch2")][-2:]


def matrix_axes(op: Any, a: Arguments) -> dict[str, Axis]:
    left, right = factors(a)
    bias = ["self"] * (left != "self")
    add_bias_once = partial(in_slices, adjust=lambda b, start: {**b, "beta": 0} if start and bias else b)
    return {
        "inner": Axis(a[left].shape[-1], {left: -1, right: -2}, (None,), cut=add_bias_once),
        "columns": Axis(a[right].shape[-1], dict.fromkeys([right, *bias], -1), (-1,)),
        "rows": Axis(a[left].shape[-2], dict.fromkeys([left, *bias], -2), (-2,)),
        "batch": Axis(math.prod(a[left].shape[:-2]), dict.fromkeys([left, right, *bias], -3), (-3,)),
    }


def matrices_laid_out(call: Call, op: Any, a: Arguments, first: int, second: int) -> Any:
    return laid_out(call, op, a, dict(zip(factors(a), (first, second))))


def into_out(call: Call, op: Any, a: Arguments, method: Any) -> Any:
    """A product that is told where to put its result, as those in compiled code are."""
    inputs = {name: value for name, value in a.items() if name != "out"}
    result = method(lambda b: call({**b, "out": tensors(b)[-1].new_empty(0)}), op.overloadpacket.default, inputs)
    return a["out"].resize_(result.shape).copy_(result)


def attention_axes(op: Any, a: Arguments) -> dict[str, Axis]:
    def causal_from(b: Arguments, start: int) -> Arguments:
        if not b["is_causal"] or not start:
            return b
        seen = b["query"].new_ones(b["query"].shape[-2], keys, dtype=torch.bool).tril(start)
        return {**b, "is_causal": False, "attn_mask": seen}

    def cut_queries(call: Call, b: Arguments, axis: Axis, step: int) -> Any:
        cut = partial(in_slices, call, axis=axis, step=step, adjust=causal_from)
        return with_backends(cut, op, b, math=True) if b["is_causal"] else cut(b)  # flash takes no mask

    inputs = ("query", "key", "value", "attn_mask")
    batch, heads, queries, width = (1, 1, *a["query"].shape)[-4:]
    key_heads, keys, _ = (1, *a["key"].shape)[-3:]
    value_heads = (1, *a["value"].shape)[-3]
    groups = math.gcd(*(count if count > 1 else heads for count in (key_heads, value_heads)))
    sharing_a_key = max(heads // max(groups, 1), 1)
    return {
        "queries": Axis(queries, {"query": -2, "attn_mask": -2}, (-2,), cut=cut_queries),
        "heads": Axis(heads, dict.fromkeys(inputs, -3), (-3,), sharing_a_key),
        "batch": Axis(batch, dict.fromkeys(inputs, -4), (-4,)),
        "keys": Axis(keys),
        "width": Axis(width),
    }


def copies_between(from_gpu: bool, to_gpu: bool, a: Arguments) -> bool:
    return (getattr(a["src"], "is_cuda", False), a["self"].is_cuda) == (from_gpu, to_gpu)


def copy_axes(op: Any, a: Arguments) -> dict[str, Axis]:
    """A copy between contiguous tensors is one row."""
    target = a["self"]
    flat = target.is_contiguous() and all(t.is_contiguous() and t.shape == target.shape for t in tensors(a))
    length = target.numel() if flat or not target.ndim else target.shape[-1]

    def in_parts(call: Call, b: Arguments, axis: Axis, step: int) -> Any:
        whole, source = b["self"], b["src"].expand_as(b["self"])
        if axis is found["bytes"]:
            pair = (t.view(-1) if flat else t for t in (whole, source))
            parts = [t.split(max(step // target.element_size(), 1), -1) for t in pair]
        elif math.prod(whole.shape[1:-1]) <= step:
            parts = [t.split(step // math.prod(whole.shape[1:-1])) for t in (whole, source)]
        else:
            parts, call = [whole.unbind(), source.unbind()], partial(in_parts, call, axis=axis, step=step)
        for part, source_part in zip(*parts):
            call({**b, "self": part, "src": source_part})
        return whole

    inputs = {"self": 0, "src": 0} if isinstance(a["src"], torch.Tensor) and target.ndim else None
    found = {
        "bytes": Axis(length * target.element_size(), inputs, cut=in_parts),
        "rows": Axis(target.numel() // max(length, 1), inputs, cut=in_parts),
    }
    return found


def shape_axes(a: Arguments, cuts: dict[int, Axis]) -> dict[str, Axis]:
    """The axes of the arguments of highest rank. Only those in `cuts` can be cut."""
    shapes = [t.shape for t in tensors(a)]
    rank = max(map(len, shapes))
    sizes = [max(column) for column in zip(*(shape for shape in shapes if len(shape) == rank))]
    return {f"axis {n} of {rank}": cuts.get(n) or Axis(size) for n, size in enumerate(sizes)}


def batch_axes(a: Arguments, free: Iterable[int], reduced: Iterable[int] = ()) -> dict[str, Axis]:
    """Each `free` axis runs through the arguments of highest rank, and through results that lack the `reduced`."""
    rank, cuts = max(t.ndim for t in tensors(a)), {}
    widest = {name: value for name, value in a.items() if any(t.ndim == rank for t in tensors({name: value}))}
    for n in free:
        size, *others = {t.shape[n] for t in tensors(widest) if t.ndim == rank}
        place = n - sum(dim < n for dim in reduced)
        # A backward op's later results are the gradients of weights, which all the pieces share.
        outputs = (place, None, None) if "output_mask" in a and "grid" not in a else (place,) * 4
        cuts[n] = Axis(size, dict.fromkeys([*widest, "input_size"], n - rank), outputs) if not others else None
    return shape_axes(a, {n: axis for n, axis in cuts.items() if axis})


def pointwise_axes(op: Any, a: Arguments) -> dict[str, Axis]:
    """Any op that is known to no other family comes here, so it is cut only if torch calls it pointwise."""
    copies = op.name() == "aten::copy_" or (op.name() == "aten::_to_copy" and not a["non_blocking"])
    if torch.Tag.pointwise not in op.tags and not copies:
        return shape_axes(a, {})
    given = {name: value for name, value in a.items() if isinstance(value, torch.Tensor)}
    rank = max(t.ndim for t in given.values())
    sizes = {n: max(t.shape[n] for t in given.values() if t.ndim >= -n) for n in range(-rank, 0)}
    return shape_axes(a, {rank + n: Axis(size, dict.fromkeys(given, n), (n, n)) for n, size in sizes.items()})


def dim_axes(op: Any, a: Arguments) -> dict[str, Axis]:
    """Ops that work along `dim`, as softmax does, or reduce it. With no `dim` they work along all."""
    rank, dims = max(t.ndim for t in tensors(a)), a.get("dim", a.get("dims"))
    dims = [dim % max(rank, 1) for dim in ([dims] if isinstance(dims, int) else dims or range(rank))]
    return batch_axes(a, [n for n in range(rank) if n not in dims], dims if a.get("keepdim") is False else ())


def trailing_axes(op: Any, a: Arguments, count: int = 0) -> dict[str, Axis]:
    """Ops that work on their last `count` axes, as pools do. Pads and layer norms say how many."""
    count = count or len(a.get("normalized_shape", ())) or len(a["pad"]) // 2
    return batch_axes(a, range(max(t.ndim for t in tensors(a)) - count))


def group_norm_axes(op: Any, a: Arguments) -> dict[str, Axis]:
    batch, channels = a["input"].shape[:2]
    grain = channels // a.get("group", a.get("num_groups"))
    per_sample = ("input", "grad_out", "mean", "rstd")
    per_channel = {
        **dict.fromkeys(per_sample, 1),
        **dict.fromkeys(("weight", "bias", "C", "group", "num_groups"), 0),
    }
    backward = "grad_out" in a
    cuts = {
        0: Axis(batch, dict.fromkeys((*per_sample, "N"), 0), (0, None, None) if backward else (0, 0, 0)),
        1: Axis(channels, per_channel, (1, 0, 0) if backward else (1, 1, 1), grain),
    }
    return shape_axes(a, cuts)


def batch_norm_axes(op: Any, a: Arguments) -> dict[str, Axis]:
    inputs = {name: min(value.ndim - 1, 1) for name, value in a.items() if isinstance(value, torch.Tensor)}
    return shape_axes(a, {1: Axis(a["input"].shape[1], inputs, (1, 0, 0, 0))})
