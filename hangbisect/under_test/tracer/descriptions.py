"""Builds a call's record for the ring. The op and the call site are each encoded once, cached, and then joined."""

from __future__ import annotations

import functools
import json
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from ..common import ring
from ..common.trace_files import Config, encoded
from . import arguments, places
from .streams import gpu_among
from .switch_readers import Switches

_Value = TypeVar("_Value")
_MOST_CACHED = 8192
LONGEST_RECORD = ring.ROOM - 200  # which leaves room for an error
# By their schema these may return a view, but they can also copy.
_MAY_COPY = {"to", "reshape", "contiguous", "flatten", "pin_memory", "reshape_as"}
_ALLOCATES = ("empty", "new_empty", "resize_")
_DOES_NO_WORK = ("_unsafe_view", "set_", "lift", "is_", "sym_", "detach", "record_")
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional")


@dataclass(frozen=True)
class OpFacts:
    func: Any  # kept alive, so that its id is not reused
    call: Any  # the op without its wrapper in Python
    recorded: bool = False
    launches: bool = False
    collective: bool = False
    only_on_a_gpu: bool = False  # on the CPU it merely reads a number, which an optimiser does for every weight
    toggles: Any = None  # reads the switches that a program may change from one call of it to the next
    is_view: bool = False
    is_native: bool = False  # torch's own, and not one that the program or a library defines


class Description(NamedTuple):
    name: str
    text: bytes  # the start of a JSON object
    gpu: Any
    identity: int | None  # None unless it launches work


class Descriptions:
    def __init__(self, config: Config) -> None:
        self.ops: dict[int, OpFacts] = {}
        self.calls: dict[Any, Description] = {}
        self.places: dict[Any, bytes] = {}
        self._switches = Switches(config)

    def add_op(self, func: Any) -> OpFacts:
        # A higher-order op, such as cond, has no schema.
        facts = self.ops[id(func)] = self._facts_of(func) if hasattr(func, "_schema") else OpFacts(func, func)
        return facts

    def _facts_of(self, func: Any) -> OpFacts:
        namespace, _, name = func._schema.name.partition("::")
        if namespace in _COLLECTIVE_NAMESPACES:
            return OpFacts(func, func, collective=True, is_native=True)
        call = func._op if type(func) is torch._ops.OpOverload else func
        if _writes_without_counting(func):
            call = functools.partial(_with_version_counting, call)
        is_native = namespace == "aten"
        views = any(r.alias_info is not None and not r.alias_info.is_write for r in func._schema.returns)
        if namespace in ("prim", "profiler") or name.startswith(_DOES_NO_WORK) or (views and name not in _MAY_COPY):
            return OpFacts(func, call, is_view=views, is_native=is_native)
        launches, reads_a_number = not name.startswith(_ALLOCATES), name == "_local_scalar_dense"
        toggles = self._switches.toggles_of(name)
        return OpFacts(
            func,
            call,
            recorded=True,
            launches=launches,
            only_on_a_gpu=reads_a_number,
            toggles=toggles,
            is_native=is_native,
        )

    def add_call(self, key: Any, op: OpFacts, args: Any, kwargs: Any) -> Description:
        devices: list[Any] = []
        name = str(op.func)
        call = {
            "args": [arguments.encoded(value, devices) for value in args],
            "kwargs": {word: arguments.encoded(value, devices) for word, value in kwargs.items()},
            "switches": self._switches.changed(name),
        }
        if op.is_native:
            call["names"] = [formal.name for formal in op.func._schema.arguments[: len(args)]]
        if "scaled_dot_product" in name:
            call["backends"] = _attention_backends()
        identity = arguments.identity(op.func, args, kwargs) if op.launches else None
        text = opening({"op": name, "launches": op.launches, **call})
        return _cached(self.calls, key, Description(name, text, gpu_among(devices), identity))

    def add_place(self, key: tuple[tuple[places.Place, places.Place | None], int]) -> bytes:
        """Encode a call site and its thread as the closing fields of a JSON object, and cache the bytes."""
        (place, forward), thread = key
        fields = {**places.fields(place, forward), "thread": thread, "tid": threading.get_native_id()}
        return _cached(self.places, key, b"," + encoded(fields)[1:])


def _writes_without_counting(func: Any) -> bool:
    """Whether the op writes to its arguments, and leaves their version counters to the ops that it calls."""
    writes = any(formal.alias_info is not None and formal.alias_info.is_write for formal in func._schema.arguments)
    name = ".".join(filter(None, (func._schema.name, func._schema.overload_name)))
    is_registered = writes and torch._C._dispatch_has_kernel(name)
    return is_registered and not torch._C._dispatch_has_kernel_for_dispatch_key(name, "ADInplaceOrView")


def _with_version_counting(call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call an op, such as `_foreach_add_`, with version counting on. torch turns it off below a dispatch mode."""
    key = torch._C.DispatchKey.ADInplaceOrView
    was_off = torch._C._dispatch_tls_is_dispatch_key_excluded(key)
    torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
    try:
        return call(*args, **kwargs)
    finally:
        torch._C._dispatch_tls_set_dispatch_key_excluded(key, was_off)


def opening(fields: dict[str, Any]) -> bytes:
    """Return the fields as the start of a JSON object, without its closing brace."""
    return encoded(fields)[:-1]


def fitted(record: bytes) -> bytes:
    """Return the record, with its longer fields dropped as needed to fit a slot of the ring."""
    if len(record) <= LONGEST_RECORD:
        return record
    fields = json.loads(record)
    expendable = next(
        name
        for name in ("names", "args", "kwargs", "forward_lines", "lines", "module", "switches")
        if name in fields
    )
    return fitted(encoded({name: value for name, value in fields.items() if name != expendable}))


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
