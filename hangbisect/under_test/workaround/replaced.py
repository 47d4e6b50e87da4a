"""Where Python code has taken the place of one of torch's functions, the methods go in front of that code too."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch

from .dispatch import Arguments, with_methods


def wrap_if_replaced(owner: Any, name: str, wrapper: Any) -> None:
    function = getattr(owner, name)
    path = getattr(getattr(function, "__code__", None), "co_filename", "")
    if not inspect.isbuiltin(function) and path != torch.nn.functional.__file__:
        setattr(owner, name, partial(wrapper, function))


def wrapped_linear(linear: Any, input: Any, weight: Any, bias: Any = None) -> Any:
    def call(b: Arguments) -> Any:
        if b is a:
            return linear(input, weight, bias)
        return linear(b["mat1"][None], b["mat2"].t(), b["self"] if b["beta"] else None)[0]

    a = {"self": bias, "mat1": input.reshape(-1, weight.shape[-1]), "mat2": weight.t(), "beta": 1, "alpha": 1}
    return with_methods(call, torch.ops.aten.addmm.default, a).reshape(*input.shape[:-1], *weight.shape[:-1])


def wrapped_softmax(softmax: Any, input: Any, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    a = {"self": input, "dim": dim, "half_to_float": False}
    return with_methods(lambda b: softmax(b["self"], dim, *args, **kwargs), torch.ops.aten._softmax.default, a)


def wrapped_conv2d(conv2d: Any, *args: Any, **kwargs: Any) -> Any:
    def call(b: Arguments) -> Any:
        return conv2d(*args, **kwargs) if b is a else conv2d(*(b[name] for name in named))

    named: Arguments = {
        "input": None,
        "weight": None,
        "bias": None,
        "stride": 1,
        "padding": 0,
        "dilation": 1,
        "groups": 1,
    }
    a = {**named, **dict(zip(named, args)), **kwargs, "transposed": False, "output_padding": [0]}
    if isinstance(a["padding"], str) or a["input"].ndim != 4:
        return call(a)
    a.update({name: [a[name]] * 2 for name in ("stride", "padding", "dilation") if isinstance(a[name], int)})
    return with_methods(call, torch.ops.aten.convolution.default, a)


def wrapped_attention(attention: Any, *args: Any, **kwargs: Any) -> Any:
    def call(b: Arguments) -> Any:
        options = {name: b[name] for name in list(b)[3:] if b[name] is not named.get(name)}
        return attention(b["query"], b["key"], b["value"], **options)

    op = torch.ops.aten.scaled_dot_product_attention.default
    named = {formal.name: formal.default_value for formal in op._schema.arguments}
    return with_methods(call, op, {**named, **dict(zip(named, args)), **kwargs})
