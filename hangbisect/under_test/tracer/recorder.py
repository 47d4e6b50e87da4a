"""Recording each op, and waiting for the device after it, so that the op in flight is the one that hangs.

`describe` and `run` are called for every op, so they are written for speed.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from threading import get_ident
from typing import Any, Callable

from ..common import secrets, trace_files
from ..common.ring import DONE, Ring
from . import arguments
from .collectives import Collectives
from .descriptions import LONGEST_RECORD, Description, Descriptions, OpFacts, fitted, opening
from .places import Places
from .streams import Stream, Streams
from .watched_calls import WatchedCalls

_MOST_CASES = 20_000
_LARGEST_CASES_FILE = 16 * 2**20
_MOST_ERRORS = 200

# It gets an op, its args and kwargs, whether the case is new, its record, and the function that runs it.
Inspect = Callable[[Any, Any, Any, bool, bytes, Callable[[], Any]], Any]


class Recorder:
    def __init__(
        self, config: trace_files.Config, ring: Ring, on_first_op: Callable[[], None], inspect: Inspect | None
    ) -> None:
        self.descriptions, self.places = Descriptions(config), Places()
        self.collectives = Collectives(config.folder, self.places)
        self.last_error = ""
        self.inspect = inspect
        self._folder = config.folder
        self._ring: Ring | None = ring
        self._on_first_op = on_first_op
        self._known: set[int | None] = {None}  # None stands for what launches nothing
        self._errors: set[tuple[bytes, str]] = set()
        self.watched = WatchedCalls(config) if config.watched else None
        self._streams = Streams()
        self._last_gpu_place = b"}"
        os.register_at_fork(after_in_child=lambda: setattr(self, "_ring", None))

    def describe(self, op: OpFacts, args: Any, kwargs: Any) -> Description:
        key = arguments.key(args, id(op.func), op.toggles and op.toggles())
        if kwargs:
            key += arguments.key(kwargs.values(), *kwargs)
        try:
            described = self.descriptions.calls.get(key)
        except TypeError:  # its sizes are symbols
            return Description(str(op.func), opening({"op": str(op.func)}), None, None)
        return described or self.descriptions.add_call(key, op, args, kwargs)

    def _place_of(self, caller: Any) -> bytes:
        key = self.places.with_forward(caller), get_ident()
        return self.descriptions.places.get(key) or self.descriptions.add_place(key)

    def run(
        self,
        described: Description,
        func: Any,
        op_call: Any,
        args: Any,
        kwargs: Any,
        caller: Any,
        inspect: Inspect | None,
    ) -> Any:
        """`op_call` does what `func` does."""
        name, text, gpu, identity = described
        place, stream = self._place_of(caller), None
        ring = self._ring or self._new_ring()
        if gpu is not None:
            # A wait could keep another rank from the collective that this one's stream is waiting for.
            if not (self.collectives.pending and self.collectives.any_pending_on_gpu()):
                stream = self._streams.current(gpu.index)
            if stream is None:
                # It may wait for what lies ahead of it, through no fault of its own. So would an inspection.
                text, inspect = text + b',"behind":true', None
            else:
                self._await_unseen_work(ring, stream, place)
        record = text + place
        if len(record) > LONGEST_RECORD:
            record = fitted(record)
        is_new = identity not in self._known
        is_listed = not is_new or self._list(identity, record)

        def launch() -> Any:
            slot = ring.begin(record)
            if not is_listed:
                ring.memory.flush()
            try:
                result = op_call(*args, **kwargs)
                if stream:
                    stream.wait()
            except BaseException as error:
                self._failed(ring, slot, record, error)
                raise
            ring.memory[slot] = DONE
            if self.watched:
                self.watched.note(name, place, identity or text, lambda: record)
            return result

        # The time that an inspection takes is not the op's.
        return inspect(func, args, kwargs, is_new, record, launch) if inspect else launch()

    def note_view(self, op: OpFacts, args: Any, kwargs: Any, caller: Any) -> None:
        """Report a view that was taken at a watched line.

        Where a workaround cuts a call into pieces above the dispatch mode, only its slices show the whole size.
        """
        if self.watched:
            described, place = self.describe(op, args, kwargs), self._place_of(caller)
            # Views of one tensor are one case, whichever part of it they take.
            case = described.name, str(arguments.key(args[:1]))
            self.watched.note(described.name, place, case, lambda: fitted(described.text + place))

    def _new_ring(self) -> Ring:
        self._ring = Ring(self._folder, trace_files.OPS)
        return self._ring

    def _await_unseen_work(self, ring: Ring, stream: Stream, place: bytes) -> None:
        """Work that is on the stream already was not launched by the op that is about to run."""
        slot = None
        try:
            if not stream.is_idle():
                slot = ring.begin(self._unseen_record(place))
                stream.wait()
                ring.end(slot)
        except BaseException as error:
            record = self._unseen_record(place)
            self._failed(ring, ring.begin(record) if slot is None else slot, record, error)
            raise
        self._last_gpu_place = place

    def _unseen_record(self, place: bytes) -> bytes:
        before = json.loads(opening({"op": ""}) + self._last_gpu_place)
        return fitted(opening({"op": trace_files.UNSEEN, "after": before.get("lines", [])[-1:]}) + place)

    def _list(self, identity: int | None, record: bytes) -> bool:
        """Put a new case on the disk before it runs: it may take the machine down. False if the list is full."""
        if len(self._known) == 1:
            self._on_first_op()
        if len(self._known) >= 2 * _MOST_CASES:
            self._known = {None, *list(self._known)[:_MOST_CASES]}
        self._known.add(identity)
        with contextlib.suppress(OSError), open(
            os.path.join(self._folder, trace_files.CASES), "ab", buffering=0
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

    def log_failed_call(self, func: Any, args: Any, kwargs: Any, caller: Any, error: BaseException) -> None:
        """For an op that was not in the ring when it raised."""
        if hasattr(func, "_schema"):
            record = fitted(
                self.describe(self.descriptions.add_op(func), args, kwargs).text + self._place_of(caller)
            )
            ring = self._ring or self._new_ring()
            self._failed(ring, ring.begin(record), record, error)

    def _log_error(self, record: bytes, error: Exception) -> str:
        self.last_error = str(error)
        message = secrets.of_this_process().hide(f"{type(error).__name__}: {error}")
        message = message.strip().partition("\n")[0][:500]
        if (record, message) not in self._errors and len(self._errors) < _MOST_ERRORS:
            self._errors.add((record, message))
            trace_files.log_event(self._folder, "raised", call=json.loads(record), error=message)
        return message
