"""Letting torch.compile work as it does untraced, though a dispatch mode is on."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable, Iterator

import torch
from torch.utils import _python_dispatch

_compiling = threading.local()


def hide_from_compiler(function: Any) -> bool:
    """Keep torch.compile out of a function and all that it calls, without importing it. False before torch 2.7."""
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if not hasattr(frames, "set_code_exec_strategy"):
        return False
    compiler: Any = frames
    compiler.set_code_exec_strategy(
        function.__code__, compiler._FrameExecStrategy(*[compiler._FrameAction.SKIP] * 2)
    )
    return True


def is_supported() -> bool:
    """Whether this torch can compile under the tracer."""
    return bool(torch.__version__ >= (2, 4))


def needs_adapting() -> bool:
    """Return whether this is torch 2.4 to 2.8. A later one can be told that a dispatch mode only observes."""
    is_told = hasattr(_python_dispatch.TorchDispatchMode, "ignore_compile_internals")
    return is_supported() and not is_told


def adapt_older_compiler(mode_class: Any, dynamo: Any) -> None:
    """Do for an older torch what `ignore_compile_internals` and `supports_higher_order_operators` do in a newer."""
    if not hide_from_compiler(mode_class.__torch_dispatch__):
        mode_class.__torch_dispatch__ = dynamo.disable(mode_class.__torch_dispatch__)
    _build_guards_under_the_mode(mode_class, dynamo)
    _pass_on_higher_order_ops(mode_class, dynamo)


def _build_guards_under_the_mode(mode_class: Any, dynamo: Any) -> None:
    """Make the compiler build its guards with our dispatch mode on.

    It turns modes off while it works, and its guards record the dispatch keys that were on at the time. They would
    then fail on every later call, and after a few compilations the function would run eagerly.
    """
    put_modes_aside = dynamo.convert_frame._disable_current_modes
    guards_class = dynamo.guards.CheckFunctionManager
    build_guards = guards_class.__init__

    @contextlib.contextmanager
    def note_and_put_aside() -> Iterator[Any]:
        outer = getattr(_compiling, "modes", [])
        stack = _python_dispatch._get_current_dispatch_mode_stack()
        _compiling.modes = [mode for mode in stack if isinstance(mode, mode_class)]
        try:
            with put_modes_aside() as modes:
                yield modes
        finally:
            _compiling.modes = outer

    @functools.wraps(build_guards)
    def build_under_the_mode(*args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as entered:
            for mode in getattr(_compiling, "modes", []):
                _python_dispatch._push_mode(mode)
                entered.callback(_python_dispatch._pop_mode)
            build_guards(*args, **kwargs)

    dynamo.convert_frame._disable_current_modes = note_and_put_aside
    guards_class.__init__ = build_under_the_mode


def _pass_on_higher_order_ops(mode_class: Any, dynamo: Any) -> None:
    """Give each higher-order op, such as flex_attention or cond, the rule that it needs to run in our mode."""
    op_class = torch._ops.HigherOrderOperator
    make_op = op_class.__init__

    def add_rule(op: Any) -> None:
        rule: Callable[..., Any] = dynamo.disable(lambda mode, /, *args, **kwargs: op(*args, **kwargs))
        op.py_impl(mode_class)(rule)

    @functools.wraps(make_op)
    def make_with_a_rule(op: Any, *args: Any, **kwargs: Any) -> None:
        make_op(op, *args, **kwargs)
        add_rule(op)

    for op in list(torch._ops._higher_order_ops.values()):
        add_rule(op)
    op_class.__init__ = make_with_a_rule
