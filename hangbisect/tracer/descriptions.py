"""A call as the record that goes into the ring. Its op and its place are each described once, and then joined."""

from __future__ import annotations

import json
import re
import threading
from typing import Any, NamedTuple, TypeVar

import torch

from . import arguments, places, ring
from .layout import Config

_Value = TypeVar("_Value")
_MOST_CACHED = 8192
_ROOM_FOR_AN_ERROR = 200
# These may return a view, says their schema, but they can also copy.
_MAY_COPY = {"to", "reshape", "contiguous", "flatten", "pin_memory", "reshape_as"}
_ALLOCATES = ("empty", "new_empty", "resize_")
_DOES_NO_WORK = ("_unsafe_view", "set_", "lift", "is_", "sym_", "detach", "record_")
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional")


class OpFacts(NamedTuple):
    func: Any  # held, so that its id stays its own
    recorded: bool
    launches: bool
    collective: bool
    switches: list[Any]  # the readers of those that can change from call to call


class Description(NamedTuple):
    text: bytes  # the start of a JSON object
    gpu: Any
    identity: int | None  # None unless it launches work


class Descriptions:
    def __init__(self, config: Config) -> None:
        self.ops: dict[int, OpFacts] = {}
        self.calls: dict[Any, Description] = {}
        self.places: dict[Any, bytes] = {}
        self._switches = _Switches(config)

    def add_op(self, func: Any) -> OpFacts:
        facts = OpFacts(func, False, False, False, [])
        if hasattr(func, "_schema"):  # a higher-order op, such as cond, has none
            namespace, _, name = func._schema.name.partition("::")
            views = any(r.alias_info is not None and not r.alias_info.is_write for r in func._schema.returns)
            idle = (
                namespace in ("prim", "profiler")
                or name.startswith(_DOES_NO_WORK)
                or (views and name not in _MAY_COPY)
            )
            launches = not idle and not name.startswith(_ALLOCATES)
            facts = OpFacts(
                func, not idle, launches, namespace in _COLLECTIVE_NAMESPACES, self._switches.readers(name)
            )
        self.ops[id(func)] = facts
        return facts

    def add_call(self, key: Any, op: OpFacts, args: Any, kwargs: Any) -> Description:
        devices: list[Any] = []
        name = str(op.func)
        call = {
            "args": [arguments.encoded(value, devices) for value in args],
            "kwargs": {word: arguments.encoded(value, devices) for word, value in kwargs.items()},
            "switches": self._switches.changed(name),
        }
        if "scaled_dot_product" in name:
            call["backends"] = _attention_backends()
        gpu = next((device for device in devices if device.type == "cuda"), None)
        identity = arguments.identity(op.func, args, kwargs) if op.launches else None
        return _cached(
            self.calls, key, Description(opening({"op": name, "launches": op.launches, **call}), gpu, identity)
        )

    def add_place(self, key: tuple[places.Place, int]) -> bytes:
        """The end of a JSON object."""
        place, thread = key
        return _cached(
            self.places,
            key,
            b"," + _compact({**places.fields(place), "thread": thread, "tid": threading.get_native_id()})[1:],
        )


def opening(fields: dict[str, Any]) -> bytes:
    return _compact(fields)[:-1]


def fitted(record: bytes) -> bytes:
    """As much of it as a slot holds."""
    if len(record) <= ring.ROOM - _ROOM_FOR_AN_ERROR:
        return record
    fields = json.loads(record)
    expendable = next(
        name for name in ("args", "kwargs", "forward_lines", "lines", "module", "switches") if name in fields
    )
    return fitted(_compact({name: value for name, value in fields.items() if name != expendable}))


def _compact(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def _cached(cache: dict[Any, _Value], key: Any, value: _Value) -> _Value:
    if len(cache) >= _MOST_CACHED:
        cache.clear()
    cache[key] = value
    return value


def _attention_backends() -> list[str]:
    switches = {"math": "math", "flash": "flash", "efficient": "mem_efficient", "cudnn": "cudnn"}
    return [
        name for name, theirs in switches.items() if getattr(torch.backends.cuda, f"{theirs}_sdp_enabled", bool)()
    ]


class _Switches:
    """torch's global settings. Only those that the program has changed are recorded."""

    def __init__(self, config: Config) -> None:
        self._known = []
        scope = {"torch": torch, "chosen": _note_choices()}
        for name, expression, default, bears_on in config.switches:
            read = _reader(expression, scope)
            self._known.append((name, read, read() if default is None else default, re.compile(bears_on)))

    def readers(self, op: str) -> list[Any]:
        return [read for _, read, _, bears_on in self._known if bears_on.pattern and bears_on.search(op)]

    def changed(self, op: str) -> dict[str, Any]:
        values = ((name, read(), default) for name, read, default, bears_on in self._known if bears_on.search(op))
        return {name: value for name, value, default in values if value not in (None, default)}


def _note_choices() -> dict[str, str]:
    """Asking torch for its BLAS library would start an AMD GPU, and would not tell a choice from a default."""
    chosen: dict[str, str] = {}
    real = getattr(torch._C, "_set_blas_preferred_backend", None)

    def choose(backend: Any) -> None:
        if real:
            real(backend)
        chosen["blas"] = backend.name.lower()

    if real:
        torch._C._set_blas_preferred_backend = choose
    return chosen


def _reader(expression: str, scope: dict[str, Any]) -> Any:
    function = eval(f"lambda: {expression}", scope)

    def read() -> Any:
        try:
            return function()
        except (AttributeError, RuntimeError):  # this torch lacks it, or the program set it in another way
            return None

    return read
