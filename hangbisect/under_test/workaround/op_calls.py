"""Reading and changing the arguments of one call of an op."""

from __future__ import annotations

from typing import Any, Callable, Dict

import torch

Arguments = Dict[str, Any]  # of one call of an op, by their names in its schema
Kernel = Callable[[Arguments], Any]


def inputs_of(op: Any) -> list[tuple[str, str]]:
    return [(formal.name, str(formal.type)) for formal in op._schema.arguments if not formal.is_out]


def tensors(value: Any) -> list[Any]:
    """Return the tensors in a call's arguments or result."""
    if isinstance(value, (dict, list, tuple)):
        return [t for item in (value.values() if isinstance(value, dict) else value) for t in tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def each(change: Callable[[Any], Any], value: Any) -> Any:
    """Return a call's arguments or result, with `change` applied to each tensor."""
    if isinstance(value, dict):
        return {name: each(change, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(each(change, item) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def written_names(op: Any) -> list[str]:
    """Return the arguments that the op writes to. Batch norms update their statistics without declaring it."""
    formals = op._schema.arguments
    return [f.name for f in formals if (f.alias_info and f.alias_info.is_write) or f.name.startswith("running_")]


def is_pointwise(op: Any) -> bool:
    """Return whether the op is elementwise. torch leaves that tag off some in-place forms."""
    plain = getattr(torch.ops.aten, op.overloadpacket.__name__.rstrip("_"), None)
    return torch.Tag.pointwise in (*op.tags, *getattr(getattr(plain, op._overloadname, None), "tags", ()))


def call_by_name(function: Any, op: Any, args: Arguments) -> Any:
    """Call a function that takes the op's arguments, whatever names it gives the positional ones."""
    named = {formal.name: args[formal.name] for formal in op._schema.arguments if formal.kwarg_only}
    return function(*(args[name] for name, _ in inputs_of(op) if name not in named), **named)
