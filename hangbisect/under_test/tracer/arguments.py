"""Summarises an op's arguments without their data: as a quick key, and as JSON."""

from __future__ import annotations

import math
from typing import Any, Iterator

import torch

# A longer list would not fit in a record anyway, and an optimiser passes hundreds of tensors.
_LONGEST_LIST = 24
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_PLAIN_KINDS = frozenset(_PLAIN)


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def tensors_among(values: Any) -> Iterator[Any]:
    """Yield the tensors among these values, and in any lists among them."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_among(value)


def key(values: Any, *first: Any) -> tuple[Any, ...]:
    """Return a hashable summary of the values, prefixed by `first`, that keeps no tensor alive.

    Written for speed.
    """
    parts = list(first)
    for value in values:
        kind = type(value)
        if kind in _PLAIN_KINDS:
            parts += kind, value
        elif kind in _TENSORS or (kind is not list and isinstance(value, torch.Tensor)):
            try:
                parts += value.shape, value.stride(), value.dtype, value.is_cpu or value.device
            except RuntimeError:  # sparse or nested
                parts += kind, value.device
        elif kind is list or kind is tuple:
            parts.append(key(value) if len(value) <= _LONGEST_LIST else (len(value), key(value[:1])))
        else:
            parts.append(kind)
    return tuple(parts)


def identity(func: Any, args: Any, kwargs: Any) -> int:
    """Return a hash that is equal for calls of the same case.

    Scalar operands, such as a learning rate, are ignored.
    """
    given = [*zip(func._schema.arguments, args), *((None, value) for value in kwargs.values())]
    return hash((func, key(value for formal, value in given if not _is_operand(formal, value))))


def _is_operand(formal: Any, value: Any) -> bool:
    if type(value) is list and value:
        return type(value[0]) is float
    takes_numbers = formal is None or str(formal.type) in ("number", "Tensor", "Optional[number]")
    return type(value) is float or (type(value) is int and takes_numbers)


def encoded(value: Any, devices: list[Any]) -> Any:
    """Return an argument in its JSON form, and add each device that it names to `devices`."""
    if _is_dense(value):
        devices.append(value.device)
        sizes = {"shape": list(map(int, value.shape)), "stride": list(map(int, value.stride()))}
        return {**sizes, "dtype": str(value.dtype)[6:], "device": str(value.device)}
    if isinstance(value, (list, tuple)):
        if len(value) > _LONGEST_LIST:
            encoded(value[0], devices)
            return {"opaque": f"list of {len(value)}"}
        return [encoded(item, devices) for item in value]
    if isinstance(value, torch.device):
        devices.append(value)
        return {"device": str(value)}
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return {"torch": str(value)[6:]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, torch.Generator):
        return None
    if isinstance(value, torch.Tensor):
        devices.append(value.device)
    return value if isinstance(value, _PLAIN) else {"opaque": type(value).__name__}
