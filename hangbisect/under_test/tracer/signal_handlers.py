"""Keeping the program's signal handlers out of the tracer's own code.

Python runs a handler between any two instructions, and what it raises comes out there. In our code that exception
could be caught, or leave an op in flight for ever. So a handler that interrupts us is run when we have finished,
just as it would have run after the op if the program were not traced.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import sys
import threading
from types import CodeType, FrameType
from typing import Any, Callable, TypeVar

from ..os import this_process

__tracebackhide__ = True  # so that pytest places an op's error in the program
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Handler = Callable[[int, Any], Any]

postponed: dict[int, _Handler] = {}  # by signal
_ways_in: set[CodeType] = set()
_ways_out: set[CodeType] = set()
_MARK = "_hangbisect_from_handler"


def postpones(function: _Function) -> _Function:
    """Mark a function as an entry into the tracer: handlers wait while its callees run.

    It must call `run_postponed`.
    """
    _ways_in.add(function.__code__)
    return function


def _allows(function: _Function) -> _Function:
    """Mark a function as an exit back into the program's code, where signal handlers run at once."""
    _ways_out.add(function.__code__)
    return function


@postpones
def uninterrupted(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function of the tracer, and then run the handlers of any signals that arrived meanwhile."""
    try:
        return function(*args)
    finally:
        if postponed:
            run_postponed()


@_allows
def interruptible(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call an op without postponing the program's signal handlers, which may be its only way out of a hang."""
    if postponed:
        run_postponed()
    return function(*args, **kwargs)


@_allows
def run_postponed() -> None:
    """Run the postponed signal handlers, but only in the main thread, and only once it is out of the tracer."""
    if threading.current_thread() is not threading.main_thread() or _is_in_the_tracer(sys._getframe(1)):
        return
    while postponed:
        number = min(postponed)
        _run(postponed.pop(number), number, sys._getframe(1))


def is_from_a_handler(error: BaseException) -> bool:
    """Return whether a signal handler raised this error, and not the op that it came out of."""
    return _MARK in vars(error)


def _run(handler: _Handler, number: int, frame: FrameType | None) -> None:
    try:
        handler(number, frame)
    except BaseException as error:
        vars(error)[_MARK] = True
        raise


def _is_in_the_tracer(innermost: FrameType | None) -> bool:
    """Return whether this stack is in a callee of a `postpones` function.

    That function's own frame does not count: it is safe, and may be about to return.
    """
    frame = innermost
    while frame and frame.f_code not in _ways_out:
        if frame.f_code in _ways_in and frame is not innermost:
            return True
        frame = frame.f_back
    return False


class _Postponing:
    def __init__(self, handler: _Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _is_in_the_tracer(frame):
            postponed[number] = self.handler
        else:
            _run(self.handler, number, frame)


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Postponing) else handler


def wrap_handlers(on_set: Callable[[int], None]) -> None:
    """Wrap every signal handler, now or later, so that it can be postponed. The program still sees only its own.

    `on_set` is called with each signal for which a handler is set.
    """
    real_set, real_get = _signal.signal, _signal.getsignal

    def set_handler(number: int, handler: Any, /) -> Any:
        before = real_set(number, _Postponing(handler) if callable(handler) else handler)
        on_set(number)
        return _unwrapped(before)

    _signal.signal = set_handler
    _signal.getsignal = lambda number: _unwrapped(real_get(number))
    this_process.after_fork_in_child(postponed.clear)
    for number in _signal.valid_signals():
        if callable(real_get(number)):
            with contextlib.suppress(ValueError):  # Python was started in another thread than the main one
                set_handler(number, real_get(number))
