"""Workarounds for attention: in pieces, or by its math backend.

None changes the switches that all threads share.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from hangbisect.under_test.workaround.in_pieces import Axis, in_slices
from hangbisect.under_test.workaround.op_calls import Arguments, Kernel


def causal_as_mask(args: Arguments, first_query: int = 0) -> Arguments:
    """Return the arguments with `is_causal` merged into the mask, for queries that begin at `first_query`."""
    query, mask = args["query"], args["attn_mask"]
    if not args["is_causal"]:
        return args
    seen = query.new_ones(query.shape[-2], args["key"].shape[-2], dtype=torch.bool).tril(first_query)
    if mask is not None:
        seen = mask & seen if mask.dtype == torch.bool else mask.where(seen, -math.inf)
    return {**args, "is_causal": False, "attn_mask": seen}


def math_attention(kernel: Kernel, op: Any, args: Arguments) -> Any:
    """Run attention on the math backend directly, whichever backends the program has enabled."""
    if args["attn_mask"] is not None:
        args = causal_as_mask(args)
        mask = args["attn_mask"]
        if mask.dtype == torch.bool:
            args = {**args, "attn_mask": args["query"].new_zeros(mask.shape).where(mask, -math.inf)}
    return torch.ops.aten._scaled_dot_product_attention_math(**args)[0]


def with_any_backend(kernel: Kernel, op: Any, args: Arguments, method: Any) -> Any:
    """Apply a workaround whose calls the fused backends may refuse.

    If the program has disabled math, call it directly.
    """
    return method(
        kernel if torch.backends.cuda.math_sdp_enabled() else partial(math_attention, kernel, op), op, args
    )


def attention_axes(op: Any, args: Arguments) -> dict[str, Axis]:
    def cut_queries(kernel: Kernel, whole: Arguments, axis: Axis, step: int) -> Any:
        def cut(kernel: Kernel, *_: Any) -> Any:
            return in_slices(kernel, whole, axis, step, adjust=causal_as_mask)

        return (
            with_any_backend(kernel, op, whole, cut) if whole["is_causal"] else cut(kernel)
        )  # flash takes no mask

    inputs = ("query", "key", "value", "attn_mask")
    batch, heads, queries, width = (1, 1, *args["query"].shape)[-4:]
    key_heads, keys, _ = (1, *args["key"].shape)[-3:]
    value_heads = (1, *args["value"].shape)[-3]
    groups = math.gcd(*(count if count > 1 else heads for count in (key_heads, value_heads)))
    sharing_a_key = max(heads // max(groups, 1), 1)
    return {
        "queries": Axis(queries, {"query": -2, "attn_mask": -2}, (-2,), cut=cut_queries),
        "heads": Axis(heads, dict.fromkeys(inputs, -3), (-3,), sharing_a_key),
        "batch": Axis(batch, dict.fromkeys(inputs, -4), (-4,)),
        "keys": Axis(keys),
        "width": Axis(width),
    }
