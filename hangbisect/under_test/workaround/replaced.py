"""Applies the workarounds to torch functions that Python code has replaced, which may never reach the aten op."""

from __future__ import annotations

from types import BuiltinFunctionType
from typing import Any

import torch

from .dispatch import try_methods
from .op_calls import Arguments


def wrap_if_replaced(owner: Any, name: str, by_methods: Any) -> None:
    """If `owner.name` is not torch's own function, try `by_methods(function, ...)` before each call of it."""
    function = getattr(owner, name)

    def wrapper(*positional: Any, **named: Any) -> Any:
        result = by_methods(function, *positional, **named)
        return function(*positional, **named) if result is NotImplemented else result

    path = getattr(getattr(function, "__code__", None), "co_filename", "")
    if not isinstance(function, BuiltinFunctionType) and path != torch.nn.functional.__file__:
        setattr(owner, name, wrapper)


def wrapped_linear(linear: Any, input: Any, weight: Any, bias: Any = None) -> Any:
    def kernel(args: Arguments) -> Any:
        left = args["self" if bias is None else "mat1"]
        return linear(left[None], args["mat2"].t(), args["self"] if args.get("beta") else None)[0]

    if weight.ndim != 2 or not input.numel():
        return NotImplemented
    rows = input.reshape(-1, input.shape[-1])
    if bias is None:
        result = try_methods(kernel, torch.ops.aten.mm.default, {"self": rows, "mat2": weight.t()})
    else:
        args = {"self": bias, "mat1": rows, "mat2": weight.t(), "beta": 1, "alpha": 1}
        result = try_methods(kernel, torch.ops.aten.addmm.default, args)
    return result if result is NotImplemented else result.reshape(*input.shape[:-1], len(weight))


def wrapped_softmax(softmax: Any, input: Any, dim: Any = None, *positional: Any, **named: Any) -> Any:
    if dim is None or positional or named.get("dtype") or "out" in named:
        return NotImplemented
    args = {"self": input, "dim": dim, "half_to_float": False}
    return try_methods(
        lambda changed: softmax(changed["self"], dim, **named), torch.ops.aten._softmax.default, args
    )


def wrapped_conv2d(conv2d: Any, *positional: Any, **named: Any) -> Any:
    defaults: Arguments = dict.fromkeys(("input", "weight", "bias"))
    defaults.update(stride=1, padding=0, dilation=1, groups=1)
    args = {**defaults, **dict(zip(defaults, positional)), **named, "transposed": False, "output_padding": [0, 0]}
    if isinstance(args["padding"], str) or args["input"].ndim != 4:
        return NotImplemented
    args.update(
        {name: [args[name]] * 2 for name in ("stride", "padding", "dilation") if isinstance(args[name], int)}
    )
    op = torch.ops.aten.convolution.default
    return try_methods(lambda changed: conv2d(*(changed[name] for name in defaults)), op, args)


def wrapped_attention(attention: Any, *positional: Any, **named: Any) -> Any:
    def kernel(args: Arguments) -> Any:
        options = {name: args[name] for name in list(args)[3:] if args[name] is not defaults.get(name)}
        return attention(args["query"], args["key"], args["value"], **options)

    op = torch.ops.aten.scaled_dot_product_attention.default
    defaults = {formal.name: formal.default_value for formal in op._schema.arguments}
    return try_methods(kernel, op, {**defaults, **dict(zip(defaults, positional)), **named})
