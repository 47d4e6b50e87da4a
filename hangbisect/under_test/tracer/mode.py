"""The dispatch mode through which the tracer sees torch's ops.

A mode is per thread, so each thread enters its own.
"""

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
    _push_mode,
)

from . import signal_handlers, subclasses
from .compiler import hide_from_compiler
from .recorder import Recorder
from .signal_handlers import interruptible, postponed

__tracebackhide__ = True  # so that pytest places an op's error in the program
_JIT_TRACER = re.compile(r"_create_(function|method|graph)_(from_trace|by_tracing)(_with_dict)?")
_threads = threading.local()
_has_torch_function, _without_torch_function = torch._C._has_torch_function, torch._C.DisableTorchFunction
_AS_IT_IS = contextlib.nullcontext()


def enter(recorder: Recorder) -> None:
    """Turn the mode on in this thread, once.

    It is pushed, not entered: `__enter__` also sets flags for the whole process, by which torch 2.5 to 2.8 turn
    torch.compile off. The thread keeps a reference to it, since torch 2.4 frees a mode that it pops, and then uses
    it.
    """
    if not hasattr(_threads, "held"):
        mode = TracingMode(recorder)
        _push_mode(mode)
        _threads.held = mode if threading.current_thread() is threading.main_thread() else _ThreadExit(mode)


def stay_out_of_jit_traces() -> None:
    """Turn the mode off while torch.jit.trace records. Under any mode, it mistakes some results for constants."""
    for owner in (torch._C, torch._C.ScriptModule):
        for name in filter(_JIT_TRACER.fullmatch, dir(owner)):
            setattr(owner, name, _without_the_mode(getattr(owner, name)))


def stay_out_of_constructors() -> None:
    """Turn the mode off in `Tensor.__new__`, which under any mode cannot make an instance of a subclass."""
    torch.Tensor.__new__ = staticmethod(_without_the_mode(torch.Tensor.__new__))


def _without_the_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        is_on = isinstance(_get_current_dispatch_mode(), TracingMode)
        with _pop_mode_temporarily() if is_on else contextlib.nullcontext():
            return function(*args, **kwargs)

    return call


class _ThreadExit:
    """Pops the mode when its thread ends.

    Otherwise torch would free it later, and abort if Python had begun to exit.
    """

    def __init__(self, mode: TracingMode) -> None:
        self.mode, self.thread = mode, threading.get_ident()

    def __del__(self, current: Callable[[], int] = threading.get_ident) -> None:
        if current() == self.thread:  # another thread frees this for a daemon thread, or after a fork
            _pop_mode()


class TracingMode(TorchDispatchMode):  # type: ignore[misc]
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

    @signal_handlers.postpones
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        try:
            if types and subclasses.runs_other_ops(types, args, kwargs):
                return NotImplemented  # torch then calls the subclass, with this mode still on
            op = self._ops.get(id(func)) or recorder.descriptions.add_op(func)
            # The program's `__torch_function__` must not see our calls. Python code inside an op may need its own.
            hide = op.is_native or (op.recorded and _has_torch_function(args))
            with _without_torch_function() if hide else _AS_IT_IS:
                if op.recorded and (not op.only_on_a_gpu or args[0].is_cuda):
                    described, caller = recorder.describe(op, args, kwargs), sys._getframe().f_back
                    return recorder.run(described, func, op.call, args, kwargs, caller, recorder.inspect)
                if op.collective:
                    return recorder.collectives.run(func, args, kwargs)
                try:
                    result = interruptible(op.call, args, kwargs)
                except Exception as error:
                    recorder.log_failed_call(func, args, kwargs, sys._getframe().f_back, error)
                    raise
                if recorder.watched and op.is_view:
                    recorder.note_view(op, args, kwargs, sys._getframe().f_back)
                return result
        finally:
            if postponed:
                signal_handlers.run_postponed()


hide_from_compiler(TracingMode.__torch_dispatch__)
