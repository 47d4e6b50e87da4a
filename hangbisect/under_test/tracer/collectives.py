"""Recording each collective that a rank begins, and noticing when it has ended. None is ever waited for."""

from __future__ import annotations

import atexit
import collections
import contextlib
import json
import os
import sys
import threading
from typing import Any, Callable, Iterator, NamedTuple

import torch

from ..common import trace_files
from ..common.ring import Ring
from . import places
from .descriptions import fitted

WATCHER = "hangbisect collectives"
_POLL_SECONDS = 0.05
_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "all_gather": "all_gather",
    "alltoall": "all_to_all",
    **{
        kind: kind
        for kind in ("all_reduce", "all_to_all", "reduce_scatter", "reduce", "broadcast", "gather", "scatter")
    },
    **{kind: kind for kind in ("barrier", "send", "recv")},
}


class _Pending(NamedTuple):
    slot: int
    has_ended: Callable[[], bool]
    on_gpu: bool


class Collectives:
    def __init__(self, folder: str, locator: places.Places) -> None:
        self._folder, self._places = folder, locator
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._ring: Ring | None = None
        self.pending: list[_Pending] = []
        self._lock = threading.RLock()
        self._counts: collections.Counter[str] = collections.Counter()
        self._begun = self._joins = 0
        self._last = b""

    def notice_joins(self, c10d: Any) -> None:
        """A rank that never begins a collective has to be known too."""
        real = c10d._update_default_pg

        def update_default_group(group: Any) -> None:
            real(group)
            if group is not None:
                self._joins += 1  # groups are named anew each time
                self._finish(self._begin(json.dumps({"op": trace_files.JOIN, "rank": group.rank()}).encode()))

        c10d._update_default_pg = update_default_group

    def any_pending_on_gpu(self) -> bool:
        self._poll()
        return any(pending.on_gpu for pending in self.pending)

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func._schema.name.partition("::")[2]
        given = {**dict(zip((formal.name for formal in func._schema.arguments), args)), **kwargs}
        # A functional collective returns at once, and is waited for by an op of its own.
        record = self._last if name == "wait_tensor" else self._describe(name, given)
        if not record:
            return func(*args, **kwargs)
        slot = self._begin(record)
        try:
            result = func(*args, **kwargs)
        except BaseException:
            self._finish(slot)
            raise
        gpu = next((tensor.device for tensor in _tensors(args) if tensor.is_cuda), None)
        with self._lock:
            self.pending.append(_Pending(slot, _completion(result, gpu), gpu is not None))
        self._poll()
        return result

    def _describe(self, name: str, given: dict[str, Any]) -> bytes:
        kind = next((kind for word, kind in _KINDS.items() if word in name), None)
        try:
            group = _group(given)
            members, rank = torch.distributed.get_process_group_ranks(group), torch.distributed.get_rank()
            key = f"{self._joins}/{getattr(group, 'group_name', members)}"
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):  # a group that was made by hand
            return b""
        if kind is None or name == "recv_any_source_":
            return b""
        if kind in ("send", "recv"):
            members = [rank, members[given["dst"]]] if kind == "send" else [members[given["src"]], rank]
            key += f"/{members}/{given.get('tag')}"
        self._counts[key] += 1
        self._begun += 1
        inputs = [value for word, value in given.items() if "input" in word] or list(given.values())
        first = None if kind == "barrier" else next(_tensors(inputs), None)
        fields = {"op": kind, "rank": rank, "number": self._begun, "group": key, "place": self._counts[key]}
        fields["members"] = members[:128]
        if first is not None:
            fields.update(dtype=str(first.dtype)[6:], sizes=list(first.shape))
        lines = places.lines_of(self._places.of_any_caller(sys._getframe()))
        self._last = fitted(json.dumps({**fields, "lines": lines}).encode())
        return self._last

    def _begin(self, record: bytes) -> int:
        if self._ring is None:
            self._ring = Ring(self._folder, trace_files.COLLECTIVES)
            self._start_watcher()
        return self._ring.begin(record)

    def _finish(self, slot: int) -> None:
        if self._ring:
            self._ring.end(slot)

    def _poll(self) -> None:
        with self._lock:
            still_pending = []
            for pending in self.pending:
                with contextlib.suppress(RuntimeError):  # it has failed, which the program will hear of by itself
                    if not pending.has_ended():
                        still_pending.append(pending)
                        continue
                self._finish(pending.slot)
            self.pending = still_pending

    def _start_watcher(self) -> None:
        """The program may run no further op, and its last collective must not seem to be in flight for ever."""
        leaving = threading.Event()

        def watch() -> None:
            while not leaving.wait(_POLL_SECONDS):
                self._poll()

        def stop() -> None:
            leaving.set()
            watcher.join(1)
            self._poll()
            self.pending = []

        watcher = threading.Thread(target=watch, name=WATCHER, daemon=True)
        watcher.start()
        atexit.register(stop)


def _group(given: dict[str, Any]) -> Any:
    if "process_group" in given:
        return torch.distributed.ProcessGroup.unbox(given["process_group"])
    named = given["group_name"]
    return torch.distributed.distributed_c10d._resolve_process_group(named) if isinstance(named, str) else named


def _tensors(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)


def _completion(result: Any, gpu: Any) -> Callable[[], bool]:
    """How to tell that it has ended."""
    if gpu is not None and torch.cuda.is_current_stream_capturing():
        return lambda: True
    work = result[-1] if isinstance(result, tuple) else result
    if isinstance(work, torch.ScriptObject):
        unboxed = torch.distributed.Work.unbox(work)
        if unboxed is not None:
            return unboxed.is_completed  # type: ignore[no-any-return]
    if gpu is None:
        return lambda: True
    # NCCL puts a collective that is not asynchronous on the current stream, and gives no handle for it.
    return torch.cuda.current_stream(gpu).record_event().query  # type: ignore[no-any-return]
