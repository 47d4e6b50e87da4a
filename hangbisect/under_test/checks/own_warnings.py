"""Keeping the warnings of a check's own ops from the program, which may count them or turn them into errors."""

from __future__ import annotations

import contextlib
import threading
import warnings
from types import SimpleNamespace
from typing import Any, Callable, Iterator

import torch


@contextlib.contextmanager
def no_warnings() -> Iterator[None]:
    """Ignore this thread's warnings. `catch_warnings` would hide others' too, and repeat some."""
    thread = threading.get_ident()
    in_this_thread = SimpleNamespace(match=lambda _: threading.get_ident() == thread)
    ours = ("ignore", in_this_thread, Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, ours)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # another thread has reset the filters
            filters.remove(ours)


def quietly(function: Callable[[Any], Any], argument: Any) -> Any:
    """Call the function inside one of the program's ops, and drop its warnings.

    torch holds a kernel's warnings until the innermost call of a tensor's method returns. `apply_` makes that ours.
    """
    results = []

    def call(value: float) -> float:
        results.append(function(argument))
        return value

    with no_warnings():
        torch.zeros((), device="cpu").apply_(call)
    return results[0]
