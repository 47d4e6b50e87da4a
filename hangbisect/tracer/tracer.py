"""Recording each op that torch dispatches, and waiting for the device after it. Never tensor data."""

from __future__ import annotations

import json
import math
import os
import sys
import threading
import time
from types import FrameType
from typing import Any, Callable

import torch as torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode

from . import ring

MOST_CASES = 20_000
_LARGEST_CASES_FILE = 16 * 2**20
_MOST_CACHED = 4096
_LIBRARY_LINES = 2
# These may return a view, says their schema, but they can also copy.
_MAY_COPY = {"to", "reshape", "contiguous", "flatten", "pin_memory", "reshape_as"}
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "set_", "resize_", "lift", "is_", "sym_", "detach", "record_")
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_OURS, _LIBRARY, _PROGRAM = range(3)
_HIDDEN = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<frozen")
_STDLIB = os.path.dirname(os.__file__) + os.sep


def _key(value: Any) -> Any:
    """Quick, hashable, and holding on to no tensor."""
    if isinstance(value, torch.Tensor):
        if value.layout is torch.strided and not value.is_nested:
            return value.shape, value.stride(), value.dtype, value.device
    elif isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    elif isinstance(value, _PLAIN):
        return type(value), value
    return type(value)


def _encoded(value: Any, devices: list[Any]) -> Any:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        devices.append(value.device)
        sizes = {"shape": list(map(int, value.shape)), "stride": list(map(int, value.stride()))}
        return {**sizes, "dtype": str(value.dtype)[6:], "device": str(value.device)}
    if isinstance(value, (list, tuple)):
        return [_encoded(item, devices) for item in value]
    if isinstance(value, torch.device):
        devices.append(value)
        return {"device": str(value)}
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return {"torch": str(value)[6:]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, torch.Generator):
        return None
    return value if isinstance(value, _PLAIN) else {"opaque": type(value).__name__}


def _launches(func: Any) -> bool:
    namespace, _, name = func._schema.name.partition("::")
    views = any(r.alias_info is not None and not r.alias_info.is_write for r in func._schema.returns)
    quiet = namespace in ("prim", "profiler") or name.startswith(_NO_KERNEL)
    return not quiet and (not views or name in _MAY_COPY)


def _identity(func: Any, args: Any, kwargs: Any) -> int:
    """What makes a case new. A scalar operand, such as a learning rate that decays, does not."""
    given = [*zip(func._schema.arguments, args), *((None, value) for value in kwargs.values())]
    return hash((func, *(None if _is_operand(formal, value) else _key(value) for formal, value in given)))


def _is_operand(formal: Any, value: Any) -> bool:
    takes_numbers = formal is None or str(formal.type) in ("number", "Tensor", "Optional[number]")
    return type(value) is float or (type(value) is int and takes_numbers)


class Recorder:
    def __init__(self, folder: str, record: ring.Ring, on_first_op: Callable[[], None]) -> None:
        self.folder = folder
        self.ring: ring.Ring | None = record
        self.on_first_op: Callable[[], None] | None = on_first_op
        self.cache: dict[Any, tuple[bytes, Any, int | None]] = {}
        self.known: set[int] = set()
        self.files: dict[str, int] = {}
        self.threads = threading.local()
        self.cases = os.open(os.path.join(folder, ring.CASES), os.O_WRONLY | os.O_APPEND)
        os.register_at_fork(after_in_child=lambda: setattr(self, "ring", None))

    def enter_mode(self) -> None:
        _Mode(self).__enter__()
        if threading.current_thread() is not threading.main_thread():
            self.threads.exit = _ThreadExit()

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not hasattr(func, "_schema"):  # a higher-order op, such as cond
            return func(*args, **kwargs)
        where = self._where()
        key = (func, where, _key(args), tuple(kwargs), _key(tuple(kwargs.values())))
        record, gpu, identity = self.cache.get(key) or self._describe(key, func, args, kwargs, where)
        last = self.ring = self.ring or ring.Ring(self.folder)
        unlisted = identity is not None and identity not in self.known and not self._list(identity, record)
        slot = last.begin(record)
        if unlisted:
            last.memory.flush()
        try:
            result = func(*args, **kwargs)
            if gpu is not None and not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize(gpu)
        except BaseException as error:
            last.raised(slot, f"{type(error).__name__}: {error}")
            raise
        last.end(slot)
        return result

    def _describe(self, key: Any, func: Any, args: Any, kwargs: Any, where: Any) -> tuple[bytes, Any, int | None]:
        if self.on_first_op:
            self.on_first_op()
            self.on_first_op = None
        devices: list[Any] = []
        launches = _launches(func)
        call = {"args": _encoded(args, devices), "kwargs": {k: _encoded(v, devices) for k, v in kwargs.items()}}
        gpu = next((device for device in devices if device.type == "cuda"), None)
        head = {"op": str(func), "launches": launches, "lines": [f"{path}:{line}" for path, line in where]}
        if "scaled_dot_product" in str(func):
            switches = {"math": "math", "flash": "flash", "efficient": "mem_efficient", "cudnn": "cudnn"}
            enabled = {k: getattr(torch.backends.cuda, f"{v}_sdp_enabled", bool)() for k, v in switches.items()}
            call["backends"] = [name for name in enabled if enabled[name]]
        # As much as fits, with room for an error.
        for attempt in ({**head, **call}, head, {"op": head["op"]}):
            record = json.dumps(attempt, separators=(",", ":")).encode()
            if len(record) <= ring.ROOM - 200:
                break
        if len(self.cache) >= _MOST_CACHED:
            self.cache.clear()
        described = self.cache[key] = record, gpu, _identity(func, args, kwargs) if launches else None
        return described

    def _list(self, identity: int, record: bytes) -> bool:
        """Put a new case on the disk before it runs: it may take the machine down. False if the list is full."""
        if len(self.known) >= MOST_CASES or os.fstat(self.cases).st_size >= _LARGEST_CASES_FILE:
            if len(self.known) >= 2 * MOST_CASES:
                self.known = set(list(self.known)[:MOST_CASES])
            self.known.add(identity)
            return False
        self.known.add(identity)
        os.write(self.cases, b"%f %s\n" % (time.monotonic(), record))
        os.fdatasync(self.cases)
        return True

    def _where(self) -> tuple[tuple[str, int], ...]:
        """The innermost lines outside torch, out to the first that is outside all installed packages.

        A library's innermost line is often that of a general layer, and the next tells which layer it is.
        """
        frame: FrameType | None = sys._getframe(3)
        places: list[tuple[str, int]] = []
        while frame:
            path = frame.f_code.co_filename
            kind = self.files.get(path)
            if kind is None:
                kind = self.files[path] = _kind(path)
            if kind == _PROGRAM:
                return (*places, (path, frame.f_lineno))
            if kind == _LIBRARY and len(places) < _LIBRARY_LINES:
                places.append((path, frame.f_lineno))
            frame = frame.f_back
        return tuple(places)


def _kind(path: str) -> int:
    installed = "site-packages" in path or "dist-packages" in path
    if path.startswith(_HIDDEN) or (path.startswith(_STDLIB) and not installed):
        return _OURS
    return _LIBRARY if installed else _PROGRAM


class _ThreadExit:
    """Leaves the mode as its thread ends. torch would free it later, and abort if Python had begun to exit."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def __del__(self, current: Callable[[], int] = threading.get_ident) -> None:
        if current() == self.thread:  # a daemon thread's, or after a fork any, is freed by another thread
            _pop_mode()


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would fall back to eager, and the program would not be the same

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.recorder.run(func, args, kwargs or {})
