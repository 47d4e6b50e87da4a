"""Finds the op behind an error that was raised before anything was dispatched.

torch decomposes a composite op, such as quantile, above the dispatch mode, so the mode never sees it or its checks.
When such an error ends the program, the call is read from the traceback, and its arguments are evaluated again if
that runs none of the program's own code.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import linecache
from types import FrameType, TracebackType
from typing import Any

import torch

from .expressions import CannotEvaluate, call_parts, is_torchs, value_of


def failed_call(error: BaseException) -> tuple[Any, Any, Any, FrameType] | None:
    """Return the aten op that raised, its arguments, its keywords and its caller, or None if not recoverable."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not isinstance(error, (RuntimeError, IndexError, ValueError)):
        return None
    try:
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        without_modes = torch._C._DisableTorchDispatch
        with without_modes(), torch._C.DisableTorchFunction(), torch.no_grad(), torch.random.fork_rng(gpus):
            function, args, kwargs = call_parts(_call_at(last), last.tb_frame)
            if not is_torchs(function):
                return None
            if inspect.isbuiltin(function) and isinstance(function.__self__, torch.Tensor):
                args = [function.__self__, *args]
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
        value_of(call, frame)
    except Exception as error:
        return not isinstance(error, CannotEvaluate)
    return False
