"""Evaluates an expression in one of the program's frames, without running any of the program's code.

Only stored values are read, and only Python's and torch's own functions are called, on plain values.
"""

from __future__ import annotations

import ast
import inspect
import operator
import types
from typing import Any

import torch

_HARMLESS = (abs, bool, float, int, len, list, max, min, range, round, tuple)
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SCALARS = (bool, int, float, complex, str, range, type(None), type(...))
_OF_TORCH = (*_TENSORS, torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format)
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class CannotEvaluate(Exception):
    """Raised if a value cannot be evaluated without running the program's code, or changing its data."""


def value_of(node: Any, frame: types.FrameType) -> Any:
    """Return what this node of a syntax tree evaluates to in that frame, or raise `CannotEvaluate`."""

    def plain(part: Any) -> Any:
        return None if part is None else _plain(value_of(part, frame))

    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return {**frame.f_builtins, **frame.f_globals, **frame.f_locals}[node.id]
    if isinstance(node, ast.Attribute):
        return _attribute(value_of(node.value, frame), node.attr)
    if isinstance(node, ast.Subscript):
        return _item(value_of(node.value, frame), plain(node.slice))
    if isinstance(node, ast.Slice):
        return slice(plain(node.lower), plain(node.upper), plain(node.step))
    if type(node).__name__ == "Index":  # Python 3.8 puts this around a subscript
        return value_of(node.value, frame)
    if isinstance(node, (ast.List, ast.Tuple)):
        items = _items(node.elts, frame)
        return items if isinstance(node, ast.List) else tuple(items)
    if isinstance(node, ast.UnaryOp):
        return _operator(node.op)(plain(node.operand))
    if isinstance(node, ast.BinOp):
        return _operator(node.op)(plain(node.left), plain(node.right))
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        return _operator(node.ops[0])(plain(node.left), plain(node.comparators[0]))
    if isinstance(node, ast.Call):
        function, args, kwargs = call_parts(node, frame)
        changes_nothing = is_torchs(function) and not function.__name__.endswith("_") and "out" not in kwargs
        if changes_nothing or any(function is harmless for harmless in _HARMLESS):
            return function(*args, **kwargs)
    raise CannotEvaluate


def call_parts(call: ast.Call, frame: types.FrameType) -> tuple[Any, list[Any], dict[str, Any]]:
    """Return a call's function, arguments and keywords, without making the call."""
    kwargs: dict[str, Any] = {}
    for keyword in call.keywords:
        value = _plain(value_of(keyword.value, frame))
        kwargs.update(value if keyword.arg is None else {keyword.arg: value})
    return value_of(call.func, frame), _items(call.args, frame), kwargs


def is_torchs(function: Any) -> bool:
    """Return whether this is one of torch's native functions that stands for an aten op."""
    if type(function) is not types.BuiltinFunctionType:
        return False
    is_native = type(function.__self__) in _TENSORS or str(function.__module__).startswith("torch")
    # `half` and the like have no op of their own name.
    is_a_cast = type(function.__self__) in _TENSORS and isinstance(vars(torch).get(function.__name__), torch.dtype)
    return is_native and (is_a_cast or hasattr(torch.ops.aten, function.__name__))


def _items(nodes: list[Any], frame: types.FrameType) -> list[Any]:
    items = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            items.extend(_plain(value_of(node.value, frame)))
        else:
            items.append(_plain(value_of(node, frame)))
    return items


def _operator(node: ast.AST) -> Any:
    if type(node) not in _OPERATORS:
        raise CannotEvaluate
    return _OPERATORS[type(node)]


def _plain(value: Any) -> Any:
    """Return the value if no operation on it can call one of the program's methods, and raise otherwise."""
    kind = type(value)
    if kind is list or kind is tuple:
        parts = value
    elif kind is dict:
        parts = [*value, *value.values()]
    elif kind is slice:
        parts = [value.start, value.stop, value.step]
    elif kind in _SCALARS or kind in _OF_TORCH:
        parts = []
    else:
        raise CannotEvaluate
    for part in parts:
        _plain(part)
    return value


def _item(container: Any, index: Any) -> Any:
    return (container if type(container) in (list, tuple, dict) else _plain(container))[index]


def _attribute(owner: Any, name: str) -> Any:
    """Return an attribute that is stored, or native to a plain tensor.

    Raise for any other: a property is never run.
    """
    missing = object()
    found = inspect.getattr_static(owner, name, missing)
    if found is missing and issubclass(type(owner), torch.nn.Module):
        for table in ("_parameters", "_buffers", "_modules"):
            found = inspect.getattr_static(owner, table).get(name, found)
    is_native = type(found) in (types.MethodDescriptorType, types.GetSetDescriptorType)
    if type(found) is types.MemberDescriptorType or (is_native and type(owner) in _OF_TORCH):
        return found.__get__(owner)
    if found is missing or inspect.getattr_static(type(found), "__get__", None) is not None:
        raise CannotEvaluate
    return found
