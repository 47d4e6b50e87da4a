"""Finds an op's call site (`Place`): its source lines and module, and for a backward op its forward call's.

This runs for every op, so it is written for speed.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Tuple

import torch

from ..common import trace_files
from ..common.frame_paths import frame_path, is_zipped_stdlib

_HIDDEN, _MODULE_CALL, _REGION, _LIBRARY, _PROGRAM = range(5)
_LIBRARY_LINES = 2
_REMEMBERED_NODES = 2**16
_MOST_LINES = 2**16
_MEMO = "hangbisect_place"
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = os.path.dirname(os.__file__) + os.sep
_CODE_OF_A_CALL = getattr(torch.nn.Module.__call__, "__code__", None)  # before torch.fx or a library replaces it
_next_node_number = getattr(torch._C._autograd, "_get_sequence_nr", None)
_running_node = getattr(torch._C, "_current_autograd_node", lambda: None)

# A call site: up to two library lines, innermost first; the user's own line; the module's path; the compiled
# region.
Place = Tuple[Tuple[str, ...], Any, Any, Any]
_NOWHERE: Place = ((), None, None, None)
REGION_CODES: set[Any] = set()  # the code of functions that run a compiled graph, and have a variable `region`


def _kind(code: Any) -> int:
    path = code.co_filename
    installed = "site-packages" in path or "dist-packages" in path
    if code is _CODE_OF_A_CALL:
        return _MODULE_CALL
    if code in REGION_CODES:
        return _REGION
    if path.startswith((_TORCH, _OURS, "<frozen")) or (path.startswith(_STDLIB) and not installed):
        return _HIDDEN
    starts_a_worker = path == "<string>" and "spawn_main" in code.co_names
    if starts_a_worker or is_zipped_stdlib(path) or trace_files.is_a_workaround(path):
        return _HIDDEN
    generated = "torchinductor_" in path or path.startswith("<eval_with_key>")
    return _LIBRARY if installed or generated else _PROGRAM


class Places:
    def __init__(self) -> None:
        self._codes: dict[int, tuple[int, dict[int, str], Any]] = {}  # kind, lines by instruction, and the code
        self._module_paths: dict[int, tuple[Any, str]] = {}
        self._forward: list[tuple[int, int, Place | None] | None] = [None] * _REMEMBERED_NODES

    def of_frame(self, frame: FrameType | None) -> Place:
        """Return the call site of this frame and its callers.

        Two library lines are kept: the innermost is often in a generic layer, and the next tells which layer it is.
        """
        codes, own, region = self._codes, None, None
        library: tuple[str, ...] = ()
        while frame:
            code = frame.f_code
            kind, lines, _ = codes.get(id(code)) or self._add_code(code)
            if kind == _MODULE_CALL:
                outer = frame.f_locals.get(_MEMO) or self._of_module_call(frame)
                if own:
                    return library, own, outer[2], region or outer[3]
                return (library + outer[0])[:_LIBRARY_LINES], outer[1], outer[2], region or outer[3]
            if kind == _REGION:
                region = region or frame.f_locals.get("region")
            elif kind and not own and (kind == _PROGRAM or len(library) < _LIBRARY_LINES):
                line = lines.get(frame.f_lasti)
                if line is None:
                    line = lines[frame.f_lasti] = f"{frame_path(code.co_filename)}:{frame.f_lineno}"
                if kind == _PROGRAM:
                    own = line
                else:
                    library += (line,)
            frame = frame.f_back
        return library, own, None, region

    def _add_code(self, code: Any) -> tuple[int, dict[int, str], Any]:
        if len(self._codes) >= _MOST_LINES:
            self._codes.clear()
        known = self._codes[id(code)] = _kind(code), {}, code
        return known

    def _of_module_call(self, call: FrameType) -> Place:
        """Return the call site of a module's call.

        It is cached in the frame's locals, since its callers cannot move.
        """
        library, own, _, region = self.of_frame(call.f_back)
        variables = call.f_locals
        module = variables["self"]
        known = self._module_paths.get(id(module))
        if known is None or known[0]() is not module:
            known = self._learn_paths(module)
        place = variables[_MEMO] = library, own, known[1], region
        return place

    def _learn_paths(self, root: Any) -> tuple[Any, str]:
        """Record the path of this module and of each one inside it.

        The outermost is called first, so paths begin there.
        """
        seen, waiting = set(), [("", root)]
        while waiting:  # as `named_modules` does, which the program may have overridden
            path, module = waiting.pop()
            if module is not None and id(module) not in seen:
                seen.add(id(module))
                inside = dict(vars(module).get("_modules", {}).items())  # a scripted module's is no dict
                self._name(module, path or type(inside.get("_orig_mod", module)).__name__)
                waiting += reversed([(_joined(path, name), child) for name, child in inside.items()])
        return self._module_paths[id(root)]

    def _name(self, module: Any, path: str) -> None:
        paths, key = self._module_paths, id(module)
        # The callback is a native function: Python would drop what a signal handler raises inside a Python one.
        paths[key] = weakref.ref(module, functools.partial(paths.pop, key)), path

    def with_forward(self, frame: FrameType | None) -> tuple[Place, Place | None]:
        """Return this frame's call site and, for a backward op, that of its forward call.

        Autograd numbers a node just before its op runs. Each thread counts for itself, so numbers can clash.
        """
        place, node = self.of_frame(frame), _running_node()
        if _next_node_number is None:
            return place, None
        number = _next_node_number() - 1 if node is None else node._sequence_nr()
        known = self._forward[number % _REMEMBERED_NODES]
        if node is not None:
            return place, known[2] if known and known[0] == number else None
        if known is None or known[0] != number:
            self._forward[number % _REMEMBERED_NODES] = number, threading.get_ident(), place
        elif known[1] != threading.get_ident():
            self._forward[number % _REMEMBERED_NODES] = number, known[1], None
        return place, None

    def of_any_caller(self, frame: FrameType | None) -> Place:
        """Return this frame's call site, or the main thread's if it has none, as in a GPU's backward pass."""
        place = self.of_frame(frame)
        main = threading.main_thread().ident or 0
        return self.of_frame(sys._current_frames().get(main)) if place == _NOWHERE else place


def _joined(path: str, name: str) -> str:
    """Return a child module's path. torch.compile's wrapper, which the program never named, adds nothing to it."""
    return path if name == "_orig_mod" else f"{path}.{name}" if path else name


def lines_of(place: Place) -> list[str]:
    library, own, _, _ = place
    return [*library, own] if own else list(library)


def fields(place: Place, forward: Place | None) -> dict[str, Any]:
    found = {"lines": lines_of(place), "module": place[2]}
    if forward is not None:
        found.update(module=forward[2] or place[2], forward_lines=lines_of(forward))
    if region := place[3] or (forward and forward[3]):
        found["region"] = {"function": region[0], "size": region[1], "backward": not place[3]}
    return found
