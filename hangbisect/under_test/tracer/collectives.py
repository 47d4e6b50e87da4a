"""Recording each collective that a rank begins, and noticing when it has ended. None is ever waited for."""

from __future__ import annotations

import atexit
import collections
import sys
import threading
from typing import Any, Callable, NamedTuple

import torch

from ..common import trace_files
from ..common.ring import Ring
from ..os import this_process
from . import places
from .arguments import tensors_among
from .descriptions import fitted
from .signal_handlers import interruptible
from .streams import Streams, gpu_among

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
    query: Callable[[], bool]  # says whether the collective has ended
    on_gpu: bool


class Collectives:
    def __init__(self, folder: str, locator: places.Places, streams: Streams) -> None:
        self._folder, self._places, self._streams = folder, locator, streams
        self._forget()
        this_process.after_fork_in_child(self._forget)

    def _forget(self) -> None:
        self._ring: Ring | None = None
        self.pending: list[_Pending] = []
        self._lock = threading.RLock()
        self._counts: collections.Counter[str] = collections.Counter()
        self._begun = self._joins = 0
        self._last = b""

    def notice_joins(self, c10d: Any) -> None:
        """Hook torch to record the rank when the default process group is set, before any collective."""
        real = c10d._update_default_pg

        def update_default_group(group: Any) -> None:
            real(group)
            if group is not None:
                self._joins += 1  # groups are named anew each time
                self._finish(self._begin(trace_files.encoded({"op": trace_files.JOIN, "rank": group.rank()})))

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
            return interruptible(func, args, kwargs)
        slot = self._begin(record)
        try:
            result = interruptible(func, args, kwargs)
        except BaseException:
            self._finish(slot)
            raise
        gpu = gpu_among(tensor.device for tensor in tensors_among(args))
        query = self._query_for(result, gpu)
        if query is None:
            self._finish(slot)
            return result
        with self._lock:
            self.pending.append(_Pending(slot, query, gpu is not None))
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
        first = None if kind == "barrier" else next(tensors_among(inputs), None)
        fields = {"op": kind, "rank": rank, "number": self._begun, "group": key, "place": self._counts[key]}
        fields["members"] = members[:128]
        if first is not None:
            fields.update(dtype=str(first.dtype)[6:], sizes=list(first.shape))
        lines = places.lines_of(self._places.of_any_caller(sys._getframe()))
        self._last = fitted(trace_files.encoded({**fields, "lines": lines}))
        return self._last

    def _begin(self, record: bytes) -> int:
        if self._ring is None:
            self._ring = Ring(self._folder, trace_files.COLLECTIVES)
            self._start_watcher()
        return self._ring.begin(record)

    def _finish(self, slot: int) -> None:
        if self._ring:
            self._ring.end(slot)

    def _query_for(self, result: Any, gpu: Any) -> Callable[[], bool] | None:
        """Return a function that says whether the collective has ended, or None if there is nothing to wait for."""
        if gpu is not None and self._streams.is_this_stream_captured():
            return None
        work = _handle_of(result)
        if work is not None:
            return work.is_completed  # type: ignore[no-any-return]
        # NCCL puts a collective that is not asynchronous on the current stream, and gives no handle for it.
        return None if gpu is None else self._streams.mark(gpu)

    def _has_ended(self, pending: _Pending) -> bool:
        try:
            return bool(self._streams.ask(pending.query)) if pending.on_gpu else pending.query()
        except RuntimeError:  # the collective has failed, which the program will find out for itself
            return True

    def _poll(self) -> None:
        with self._lock:
            still_pending = []
            for pending in self.pending:
                if self._has_ended(pending):
                    self._finish(pending.slot)
                else:
                    still_pending.append(pending)
            self.pending = still_pending

    def _start_watcher(self) -> None:
        """Start a thread that notices when collectives end, since the program may run no further op."""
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


def _handle_of(result: Any) -> Any:
    """Return the `Work` handle in a collective's result, or None."""
    work = result[-1] if isinstance(result, tuple) else result
    return torch.distributed.Work.unbox(work) if isinstance(work, torch.ScriptObject) else None
