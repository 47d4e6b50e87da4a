"""The op behind an error that was raised before anything was dispatched.

torch takes a composite op, such as quantile, apart above the dispatch mode, so the mode never sees it or its
checks. When such an error ends the program, the call is read from the traceback, and its arguments are
worked out again.
"""

from __future__ import annotations

import ast
import copy
import inspect
import itertools
import linecache
from types import FrameType, TracebackType
from typing import Any

import torch

_HARMLESS = (abs, bool, float, int, len, list, max, min, range, round, tuple)
_RUNS_CODE = (ast.Await, ast.Lambda, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.comprehension)


def failed_call(error: BaseException) -> tuple[Any, Any, Any, FrameType] | None:
    """The aten op, its arguments, its keywords and its caller, if all of them can be had without side effects."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not isinstance(error, (RuntimeError, IndexError, ValueError)):
        return None
    try:
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            function, args, kwargs = _evaluate(_call_at(last), last.tb_frame)
            if isinstance(function.__self__, torch.Tensor):
                args = (function.__self__, *args)
            overload = torch._C._jit_resolve_packet(f"aten::{function.__name__}", *args, **kwargs)
            return getattr(getattr(torch.ops.aten, function.__name__), overload), args, kwargs, last.tb_frame
    except Exception:  # it is no call of an aten op, or not one that can be read
        return None


def _call_at(entry: TracebackType) -> ast.Call:
    code, number = entry.tb_frame.f_code, entry.tb_lineno
    tree = ast.parse("".join(linecache.getlines(code.co_filename, entry.tb_frame.f_globals)))
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    if hasattr(code, "co_positions"):
        _, line, _, column = next(itertools.islice(code.co_positions(), entry.tb_lasti // 2, None))
        return next(call for call in calls if (call.end_lineno, call.end_col_offset) == (line, column))
    # Before Python 3.11 only the line is known. Of its calls, take the innermost that fails again.
    return next(call for call in reversed(calls) if call.lineno == number and _raises(call, entry.tb_frame))


def _raises(call: ast.Call, frame: FrameType) -> bool:
    try:
        function, args, kwargs = _evaluate(call, frame)
        _guarded(function, *args, **kwargs)
    except Exception as error:
        return not isinstance(error, PermissionError)
    return False


def _evaluate(call: ast.Call, frame: FrameType) -> tuple[Any, Any, Any]:
    if any(isinstance(node, _RUNS_CODE) for node in ast.walk(call)):
        raise PermissionError
    guarded: Any = _GuardCalls().visit(copy.deepcopy(call))
    guarded.func = ast.Name("_hangbisect_parts", ast.Load())
    scope = {**frame.f_globals, **frame.f_locals, "_hangbisect_call": _guarded, "_hangbisect_parts": _parts}
    return eval(compile(ast.fix_missing_locations(ast.Expression(guarded)), "<call>", "eval"), scope)  # type: ignore[no-any-return]


class _GuardCalls(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        return ast.Call(ast.Name("_hangbisect_call", ast.Load()), [node.func, *node.args], node.keywords)


def _parts(function: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
    if not _is_torchs(function):
        raise PermissionError
    return function, args, kwargs


def _guarded(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    changes_nothing = _is_torchs(function) and not function.__name__.endswith("_") and "out" not in kwargs
    if not changes_nothing and function not in _HARMLESS:
        raise PermissionError
    return function(*args, **kwargs)


def _is_torchs(function: Any) -> bool:
    if not inspect.isbuiltin(function):
        return False
    in_torch = str(function.__module__).startswith("torch") and hasattr(torch.ops.aten, function.__name__)
    return in_torch or isinstance(function.__self__, torch.Tensor)
