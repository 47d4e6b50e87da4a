"""The dispatch mode through which torch shows its ops. It belongs to one thread, so each thread enters its own."""

from __future__ import annotations

import contextlib
import re
import sys
import threading
from typing import Any, Callable

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode,
    _pop_mode_temporarily,
)

from .recorder import Recorder

# These tensors communicate inside their ops, so they are let to take an op apart while the mode looks on.
_DISTRIBUTED = ("DTensor", "AsyncCollectiveTensor")
_JIT_TRACER = re.compile(r"_create_(function|method|graph)_(from_trace|by_tracing)(_with_dict)?")
_threads = threading.local()


def hide_from_compiler(function: Any) -> bool:
    """Keep torch.compile out of a function and all that it calls, without importing the compiler."""
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if not hasattr(frames, "set_code_exec_strategy"):
        return False
    compiler: Any = frames
    compiler.set_code_exec_strategy(
        function.__code__, compiler._FrameExecStrategy(*[compiler._FrameAction.SKIP] * 2)
    )
    return True


def enter(recorder: Recorder) -> None:
    """The thread holds on to its mode: torch 2.4 frees one that it pops, if nothing else does, and then uses it."""
    mode = _Mode(recorder).__enter__()
    _threads.held = mode if threading.current_thread() is threading.main_thread() else _ThreadExit(mode)


def stay_out_of_jit_traces() -> None:
    """Under any dispatch mode, torch.jit.trace takes some results for constants."""
    for owner in (torch._C, torch._C.ScriptModule):
        for name in filter(_JIT_TRACER.fullmatch, dir(owner)):
            setattr(owner, name, _without_the_mode(getattr(owner, name)))


def _without_the_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with (
            _pop_mode_temporarily() if isinstance(_get_current_dispatch_mode(), _Mode) else contextlib.nullcontext()
        ):
            return function(*args, **kwargs)

    return call


class _ThreadExit:
    """Leaves the mode as its thread ends. torch would free it later, and abort if Python had begun to exit."""

    def __init__(self, mode: _Mode) -> None:
        self.mode, self.thread = mode, threading.get_ident()

    def __del__(self, current: Callable[[], int] = threading.get_ident) -> None:
        if current() == self.thread:  # a daemon thread's, or after a fork any, is freed by another thread
            _pop_mode()


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._ops = recorder, recorder.descriptions.ops

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch's own way imports the compiler at the first op, which crashes if two threads get there at once.
        return not hide_from_compiler(cls.__torch_dispatch__)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would fall back to eager, and the program would not be the same

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind.__name__ in _DISTRIBUTED for kind in types):
            return NotImplemented
        recorder, kwargs = self._recorder, kwargs or {}
        op = self._ops.get(id(func)) or recorder.descriptions.add_op(func)
        if op.recorded and (not op.only_on_a_gpu or args[0].is_cuda):
            described, caller = recorder.describe(op, args, kwargs), sys._getframe().f_back
            return recorder.run(described, func, op.call, args, kwargs, caller, recorder.inspect)
        if op.collective:
            return recorder.collectives.run(func, args, kwargs)
        try:
            result = op.call(*args, **kwargs)
        except Exception as error:
            recorder.log_failed_call(func, args, kwargs, sys._getframe().f_back, error)
            raise
        if recorder.watched and op.is_view:
            recorder.note_view(op, args, kwargs, sys._getframe().f_back)
        return result


hide_from_compiler(_Mode.__torch_dispatch__)
