"""Recording each op, and waiting for the device after it, so that the op in flight is the one that hangs."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from threading import get_ident
from typing import Any, Callable

import torch

from . import arguments, layout
from .collectives import Collectives
from .descriptions import Description, Descriptions, OpFacts, fitted, opening
from .places import Places
from .ring import Ring

_MOST_CASES = 20_000
_LARGEST_CASES_FILE = 16 * 2**20
_MOST_ERRORS = 200
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
    lambda n: torch.cuda.current_stream(n).cuda_stream
)

Call = Callable[[Any, Any, Any, bool, bytes], Any]  # func, args, kwargs, whether its case is new, and its record


def plain_call(func: Any, args: Any, kwargs: Any, is_new: bool, record: bytes) -> Any:
    return func(*args, **kwargs)


class Recorder:
    def __init__(self, config: layout.Config, ring: Ring, on_first_op: Callable[[], None], call: Call) -> None:
        """`call` runs an op that launches work, and may check it or save its inputs."""
        self.descriptions, self.places = Descriptions(config), Places()
        self.collectives = Collectives(config.folder, self.places)
        self.last_error = ""
        self._folder, self._call = config.folder, call
        self._ring: Ring | None = ring
        self._on_first_op = on_first_op
        self._known: set[int] = set()
        self._errors: set[tuple[bytes, str]] = set()
        self._streams: dict[tuple[int, int], Any] = {}
        self._last_gpu_place = b"}"
        os.register_at_fork(after_in_child=lambda: setattr(self, "_ring", None))

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        op = self.descriptions.ops.get(id(func)) or self.descriptions.add_op(func)
        if op.collective:
            return self.collectives.run(func, args, kwargs)
        if op.recorded:
            return self.run(
                self.describe(op, args, kwargs), self._call if op.launches else plain_call, func, args, kwargs
            )
        try:
            return func(*args, **kwargs)
        except Exception as error:
            self.log_failed_call(func, args, kwargs, self.place_of(sys._getframe(1)), error)
            raise

    def describe(self, op: OpFacts, args: Any, kwargs: Any) -> Description:
        key: Any = id(op.func), arguments.key(args)
        if kwargs:
            key += tuple(kwargs), arguments.key(kwargs.values())
        if op.switches:
            key += tuple([read() for read in op.switches])
        try:
            described = self.descriptions.calls.get(key)
        except TypeError:  # its sizes are symbols
            return Description(opening({"op": str(op.func)}), None, None)
        return described or self.descriptions.add_call(key, op, args, kwargs)

    def place_of(self, frame: Any) -> bytes:
        key = self.places.here(frame), get_ident()
        return self.descriptions.places.get(key) or self.descriptions.add_place(key)

    def run(self, described: Description, call: Call, func: Any, args: Any, kwargs: Any) -> Any:
        text, gpu, identity = described
        place = self.place_of(sys._getframe(1))
        ring = self._ring = self._ring or Ring(self._folder, layout.OPS)
        stream = None if gpu is None else self._stream_to_wait_for(gpu)
        if stream is not None:
            self._await_unseen_work(ring, stream, place)
            self._last_gpu_place = place
        elif gpu is not None:
            # It may wait for what lies ahead of it on the stream, through no fault of its own. So would a check.
            text, call = text + b',"behind":true', plain_call
        record = fitted(text + place)
        is_new = identity is not None and identity not in self._known
        is_listed = not is_new or self._list(identity or 0, record)
        slot = ring.begin(record)
        if not is_listed:
            ring.memory.flush()
        try:
            result = call(func, args, kwargs, is_new, record)
            if stream is not None:
                stream.synchronize()
        except BaseException as error:
            self._failed(ring, slot, record, error)
            raise
        ring.end(slot)
        return result

    def _stream_to_wait_for(self, gpu: Any) -> Any:
        """None where a wait would break a graph's capture, or could keep another rank from its collective."""
        if self.collectives.any_pending_on_gpu():
            return None
        index = torch.cuda.current_device() if gpu.index is None else gpu.index
        key = index, _raw_stream(index)
        if key[1] and torch.cuda.is_current_stream_capturing():
            return None
        if key not in self._streams:
            self._streams[key] = torch.cuda.current_stream(index)
        return self._streams[key]

    def _await_unseen_work(self, ring: Ring, stream: Any, place: bytes) -> None:
        """Work that is on the stream already was not launched by the op that is about to run."""
        slot = None
        try:
            if not stream.query():
                slot = ring.begin(self._unseen_record(place))
                stream.synchronize()
                ring.end(slot)
        except BaseException as error:
            record = self._unseen_record(place)
            self._failed(ring, ring.begin(record) if slot is None else slot, record, error)
            raise

    def _unseen_record(self, place: bytes) -> bytes:
        before = json.loads(opening({"op": ""}) + self._last_gpu_place)
        return fitted(opening({"op": layout.UNSEEN, "after": before.get("lines", [])[-1:]}) + place)

    def _list(self, identity: int, record: bytes) -> bool:
        """Put a new case on the disk before it runs: it may take the machine down. False if the list is full."""
        if not self._known:
            self._on_first_op()
        if len(self._known) >= 2 * _MOST_CASES:
            self._known = set(list(self._known)[:_MOST_CASES])
        self._known.add(identity)
        with contextlib.suppress(OSError), open(
            os.path.join(self._folder, layout.CASES), "ab", buffering=0
        ) as cases:
            if len(self._known) <= _MOST_CASES and cases.tell() < _LARGEST_CASES_FILE:
                cases.write(b"%f %s\n" % (time.monotonic(), record))
                os.fdatasync(cases.fileno())
                return True
        return False

    def _failed(self, ring: Ring, slot: int, record: bytes, error: BaseException) -> None:
        if isinstance(error, Exception):
            ring.raised(slot, self._log_error(record, error))
        else:
            ring.end(slot)  # Ctrl-C is not the op's error

    def log_failed_call(self, func: Any, args: Any, kwargs: Any, place: bytes, error: BaseException) -> None:
        """For an op that was not in the ring when it raised."""
        if hasattr(func, "_schema"):
            record = fitted(self.describe(self.descriptions.add_op(func), args, kwargs).text + place)
            ring = self._ring = self._ring or Ring(self._folder, layout.OPS)
            self._failed(ring, ring.begin(record), record, error)

    def _log_error(self, record: bytes, error: Exception) -> str:
        self.last_error = str(error)
        message = f"{type(error).__name__}: {error}".strip().partition("\n")[0][:500]
        if (record, message) not in self._errors and len(self._errors) < _MOST_ERRORS:
            self._errors.add((record, message))
            layout.log_event(self._folder, "raised", call=json.loads(record), error=message)
        return message
