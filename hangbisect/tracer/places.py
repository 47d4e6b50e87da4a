"""Where an op is called: its lines, its path in the model and, for a backward op, the place of its forward call."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Tuple

import torch

_HIDDEN, _MODULE_CALL, _LIBRARY, _PROGRAM = range(4)
_LIBRARY_LINES = 2
_REMEMBERED_NODES = 2**16
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = os.path.dirname(os.__file__) + os.sep
_CALL = getattr(torch.nn.Module.__call__, "__code__", None)
_next_node_number = getattr(torch._C._autograd, "_get_sequence_nr", None)
_running_node = getattr(torch._C, "_current_autograd_node", lambda: None)

# Paths and line numbers in turn, innermost first; the module's path; and the same two of the forward call.
Place = Tuple[Tuple[Any, ...], Any, Any]


def _kind(path: str) -> int:
    installed = "site-packages" in path or "dist-packages" in path
    if _CALL and path == _CALL.co_filename:
        return _MODULE_CALL
    if path.startswith((_TORCH, _OURS, "<frozen")) or (path.startswith(_STDLIB) and not installed):
        return _HIDDEN
    generated = "torchinductor_" in path or path.startswith("<eval_with_key>")
    return _LIBRARY if installed or generated else _PROGRAM


class Places:
    def __init__(self) -> None:
        self._kinds: dict[str, int] = {}
        self._module_paths: dict[int, tuple[Any, str]] = {}
        self._forward: list[tuple[int, int, Any] | None] = [None] * _REMEMBERED_NODES

    def here(self, frame: FrameType | None) -> Place:
        """The innermost lines outside torch, out to the first that is outside all installed packages.

        A library's innermost line is often that of a general layer, and the next tells which layer it is.
        This runs for every op, so it is written for speed.
        """
        kinds, module = self._kinds, None
        lines: tuple[Any, ...] = ()
        while frame:
            code = frame.f_code
            kind = kinds.get(code.co_filename)
            if kind is None:
                kind = kinds[code.co_filename] = _kind(code.co_filename)
            if kind == _LIBRARY:
                if len(lines) < 2 * _LIBRARY_LINES:
                    lines += code.co_filename, frame.f_lineno
            elif kind == _MODULE_CALL:
                if module is None and code is _CALL:
                    module = self._path_of(frame)
            elif kind == _PROGRAM:
                lines += code.co_filename, frame.f_lineno
                break
            frame = frame.f_back
        if module is None and frame:
            module = self._enclosing_module(frame)
        node = _running_node()
        if node is not None:
            return lines, module, self._forward_of(node)
        if _next_node_number:
            self._remember(_next_node_number() - 1, (lines, module))
        return lines, module, None

    def _enclosing_module(self, frame: FrameType | None) -> str | None:
        while frame and frame.f_code is not _CALL:
            frame = frame.f_back
        return self._path_of(frame) if frame else None

    def _path_of(self, call: FrameType) -> str:
        """`call` is a frame of Module.__call__."""
        module = call.f_locals["self"]
        known = self._module_paths.get(id(module))
        if known is None or known[0]() is not module:
            self._learn_paths(call)
            known = self._module_paths[id(module)]
        return known[1]

    def _learn_paths(self, call: FrameType) -> None:
        """Name the modules that are being called, from the innermost out, so that the outermost has the last word."""
        frame: FrameType | None = call
        while frame:
            if frame.f_code is _CALL:
                for path, module in frame.f_locals["self"].named_modules():
                    self._name(module, path or type(module).__name__)
            frame = frame.f_back

    def _name(self, module: Any, path: str) -> None:
        paths, key = self._module_paths, id(module)
        paths[key] = weakref.ref(module, lambda _: paths.pop(key, None)), path

    def _remember(self, number: int, place: Any) -> None:
        """Autograd numbers a node just before its op runs. Each thread counts for itself, so numbers can clash."""
        known = self._forward[number % _REMEMBERED_NODES]
        if known is None or known[0] != number:
            self._forward[number % _REMEMBERED_NODES] = number, threading.get_ident(), place
        elif known[1] != threading.get_ident():
            self._forward[number % _REMEMBERED_NODES] = number, known[1], None

    def _forward_of(self, node: Any) -> Any:
        number = node._sequence_nr() if _next_node_number else 0
        known = self._forward[number % _REMEMBERED_NODES]
        return known[2] if known and known[0] == number else None

    def of_any_caller(self, frame: FrameType | None) -> Place:
        """A GPU's backward pass runs in a thread of torch's, so there the caller is taken to be the main thread."""
        place = self.here(frame)
        return place if place[0] else self.here(sys._current_frames().get(threading.main_thread().ident or 0))


def fields(place: Place) -> dict[str, Any]:
    lines, module, forward = place
    found = {"lines": _spelled(lines), "module": module}
    if forward:
        found.update(forward_lines=_spelled(forward[0]), module=module or forward[1])
    return found


def _spelled(lines: tuple[Any, ...]) -> list[str]:
    return [f"{path}:{number}" for path, number in zip(lines[::2], lines[1::2])]
