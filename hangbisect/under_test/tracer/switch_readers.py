"""Reads those of torch's global settings that the program has changed."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable, NamedTuple

import torch

from ..common.trace_files import Config


class _Switch(NamedTuple):
    name: str
    read: Callable[[], Any]
    default: Any
    bears_on: str
    is_toggled: bool


class Switches:
    def __init__(self, config: Config) -> None:
        scope = {"torch": torch, "chosen": _note_choices()}
        self._known = []
        for name, expression, default, bears_on, is_toggled in config.switches:
            read = _reader(expression, scope)
            self._known.append(_Switch(name, read, read() if default is None else default, bears_on, is_toggled))

    def changed(self, op: str) -> dict[str, Any]:
        values = ((switch, switch.read()) for switch in self._known if re.search(switch.bears_on, op))
        return {switch.name: value for switch, value in values if value not in (None, switch.default)}

    def toggles_of(self, op: str) -> Callable[[], tuple[Any, ...]] | None:
        readers = [switch.read for switch in self._known if switch.is_toggled and re.search(switch.bears_on, op)]
        return (lambda: tuple([read() for read in readers])) if readers else None


def _note_choices() -> dict[str, str]:
    """Return a dict that will hold each library that the program chooses, such as the one for BLAS.

    Asking torch would start an AMD GPU, and would not tell a choice from a default.
    """
    chosen: dict[str, str] = {}

    def choose(name: str, real: Any, backend: Any) -> None:
        real(backend)
        chosen[name] = backend.name.lower()

    for name in ("blas", "linalg", "rocm_fa"):
        if real := getattr(torch._C, f"_set_{name}_preferred_backend", None):
            setattr(torch._C, f"_set_{name}_preferred_backend", functools.partial(choose, name, real))
    return chosen


def _reader(expression: str, scope: dict[str, Any]) -> Callable[[], Any]:
    function = eval(f"lambda: {expression}", scope)

    def read() -> Any:
        try:
            return function()
        except (AssertionError, AttributeError, RuntimeError):  # this torch lacks it, or it was set another way
            return None

    return read
