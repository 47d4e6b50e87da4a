"""The reference formulas for attention and its gradients, for the op of every backend."""

import math
from typing import Any

import torch

from .formula import Formula
from .schema import Named, OpSchema

# A row whose scores' logsumexp is below this is fully masked, and kernels differ on such rows.
_ALL_MASKED = -5e3


def attention_formula(op: OpSchema, a: Named, index: int) -> Formula:
    """Return the formula for the result, or for the gradient of the query, the key, the value or the mask."""
    query, key = a["query"], a["key"]
    a["mask"] = next(
        (mask for mask in (a.pop("attn_mask", None), a.pop("attn_bias", None)) if mask is not None), None
    )
    a["rows"] = torch.arange(query.size(-2), device="cpu")[:, None]
    a["columns"] = torch.arange(key.size(-2), device="cpu")
    if a.get("scale") is None:
        a["scale"] = query.size(-1) ** -0.5
    if a["is_causal"] and query.size(-2) != key.size(-2) and "flash" in op.name and "cpu" not in op.name:
        raise ValueError("releases differ on which corner the mask begins in")
    products = 4 * query.numel() * key.size(-2)
    if "backward" not in op.name:
        axes = {"query": "*qD", "key": "*KD", "value": "*KD", "mask": "*qK", "rows": "qK"}
        return Formula(_attended, axes, "*qD", products)

    if "grad_out_" in a:
        a["grad_out"] = a.pop("grad_out_")
    a["logsumexp"] = a["logsumexp"].flatten(2)[..., : query.size(-2), None]  # some backends pad it
    by_query, by_key = ("grad_out", "query", "out", "logsumexp"), ("key", "value")
    if index in (0, 3):
        axes = {**dict.fromkeys(by_query, "bhqD"), **dict.fromkeys(by_key, "bhKD"), "mask": "bhqK", "rows": "qK"}
        return Formula(_mask_gradient if index else _query_gradient, axes, "bhqD", 2 * products)
    a["every_key"], a["last_mask"] = key, None if a["mask"] is None else a["mask"][..., -1:, :]
    axes = {**dict.fromkeys(by_query, "bhQD"), **dict.fromkeys(by_key, "bhkD"), "mask": "bhQk", "columns": "k"}
    axes.update(every_key="bhKD", last_mask="bhQK")
    return Formula(_key_gradient if index == 1 else _value_gradient, axes, "bhkD", 2 * products)


def _for_each_head(a: Named, name: str) -> Any:
    """Return the keys or the values, repeated for the query's heads that share them."""
    query, shared = a["query"], a[name]
    if query.dim() == shared.dim() > 2 and 1 < shared.size(-3) < query.size(-3):
        return shared.repeat_interleave(query.size(-3) // shared.size(-3), -3)
    return shared


def _scores(a: Named) -> Any:
    scores, mask = a["query"] @ _for_each_head(a, "key").mT * a["scale"], a["mask"]
    if mask is not None:
        scores = scores + (mask.to(scores.dtype).log() if mask.dtype is torch.bool else mask)
    return scores.masked_fill(a["columns"] > a["rows"], -math.inf) if a["is_causal"] else scores


def _weights(a: Named, scores: Any, total: Any) -> Any:
    weights = (scores - total).exp()
    return weights if a["mask"] is None else weights.masked_fill(total < _ALL_MASKED, math.nan)


def _attended(a: Named) -> Any:
    scores = _scores(a)
    return _weights(a, scores, scores.logsumexp(-1, keepdim=True)) @ _for_each_head(a, "value")


def _verified_total(scores: Any, given: Any) -> Any:
    """Return the scores' logsumexp. Raise if it is not what the op was given, as in a replay on random inputs."""
    total = scores.logsumexp(-1, keepdim=True)
    if (((given - total).abs() > 0.05 * total.abs() + 0.05) & (total > _ALL_MASKED)).any():
        raise ValueError("its logsumexp is not that of its inputs")
    return total


def _weights_of_some_keys(a: Named) -> Any:
    """Return the attention weights for a slice of the keys, using the logsumexp that the op was given.

    Computing it would take all of the keys, so only its last row is verified.
    """
    last_row = {"query": a["query"][..., -1:, :], "rows": a["rows"][-1:], "mask": a["last_mask"]}
    every_key = {"key": a["every_key"], "columns": torch.arange(a["every_key"].size(-2), device="cpu")}
    _verified_total(_scores({**a, **last_row, **every_key}), a["logsumexp"][..., -1:, :])
    return _weights(a, _scores(a), a["logsumexp"].to(a["query"].dtype))


def _score_gradient(a: Named, weights: Any) -> Any:
    grad = a["grad_out"]
    return weights * (grad @ _for_each_head(a, "value").mT - (grad * a["out"]).sum(-1, keepdim=True))


def _mask_gradient(a: Named) -> Any:
    scores = _scores(a)
    return _score_gradient(a, _weights(a, scores, _verified_total(scores, a["logsumexp"])))


def _query_gradient(a: Named) -> Any:
    return _mask_gradient(a) @ _for_each_head(a, "key") * a["scale"]


def _key_gradient(a: Named) -> Any:
    return _summed_over_heads(a, _score_gradient(a, _weights_of_some_keys(a)).mT @ a["query"] * a["scale"])


def _value_gradient(a: Named) -> Any:
    return _summed_over_heads(a, _weights_of_some_keys(a).mT @ a["grad_out"])


def _summed_over_heads(a: Named, gradient: Any) -> Any:
    return gradient.unflatten(1, (a["key"].size(1), -1)).sum(2)
