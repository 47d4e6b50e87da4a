"""Recording each op, and waiting for the device after it, so that the op in flight is the one that hangs.

`describe` and `run` are called for every op, so they are written for speed.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import time
from threading import get_ident
from typing import Any, Callable

from ..common import secrets, trace_files
from ..common.ring import DONE, Ring
from ..os import disk, this_process
from . import arguments
from .collectives import Collectives
from .descriptions import LONGEST_RECORD, Description, Descriptions, OpFacts, fitted, opening
from .places import Places
from .signal_handlers import interruptible, is_from_a_handler
from .streams import Stream, Streams
from .watched_calls import WatchedCalls

__tracebackhide__ = True  # so that pytest places an op's error in the program
_MOST_CASES = 20_000
_LARGEST_CASES_FILE = 16 * 2**20
_MOST_ERRORS = 200

# Runs an op under inspection. It gets the op, its args and kwargs, whether the case is new, its record, and the
# function that runs it.
Inspect = Callable[[Any, Any, Any, bool, bytes, Callable[[], Any]], Any]


class Recorder:
    def __init__(
        self, config: trace_files.Config, ring: Ring, on_first_op: Callable[[], None], inspect: Inspect | None
    ) -> None:
        self.descriptions, self.places, self.streams = Descriptions(config), Places(), Streams()
        self.collectives = Collectives(config.folder, self.places, self.streams)
        self.watched = WatchedCalls(config) if config.watched else None
        self.last_error = ""
        self.inspect = inspect
        self._folder = config.folder
        self._ring: Ring | None = ring
        self._on_first_op = on_first_op
        self._passes: dict[int, int] = {}  # how often each known case has succeeded in this process
        self._errors: set[tuple[bytes, str]] = set()
        self._last_gpu_place = b"}"
        self._unchecked: set[str] | None = set() if config.check else None
        this_process.after_fork_in_child(self._start_afresh)

    def _start_afresh(self) -> None:
        """Give a forked child its own ring and its own counts. Its parent's cases are already listed."""
        self._ring = None
        self._passes = dict.fromkeys(self._passes, 0)

    def describe(self, op: OpFacts, args: Any, kwargs: Any) -> Description:
        key = arguments.key(args, id(op.func), op.toggles and op.toggles())
        if kwargs:
            key += arguments.key(kwargs.values(), *kwargs)
        try:
            described = self.descriptions.calls.get(key)
        except TypeError:  # its sizes are symbolic
            return Description(str(op.func), opening({"op": str(op.func)}), None, None)
        return described or self.descriptions.add_call(key, op, args, kwargs)

    def place_of(self, caller: Any) -> bytes:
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
        """Record the op, run it through `op_call`, wait for it, and return its result.

        `func` is passed to `inspect`.
        """
        name, text, gpu, case = described
        place, stream = self.place_of(caller), None
        ring = self._ring or self._new_ring()
        if gpu is not None:
            stream = self.streams.current(gpu.index)
            # A wait could keep another rank from the collective that this one's stream is waiting for.
            if stream is None or self._is_behind_a_collective():
                # The op may be held up by the work ahead of it, through no fault of its own. So would an inspection
                # be.
                text, stream, inspect = text + b',"behind":true', None, None
                self.note_unchecked("ops that ran during a collective or the capture of a CUDA graph")
            else:
                self._await_unseen_work(ring, stream, place)
        record = text + place
        if len(record) > LONGEST_RECORD:
            record = fitted(record)
        is_new = case is not None and case not in self._passes
        must_flush = is_new and not self._list(case, record)
        if inspect:  # the time that an inspection takes is not the op's
            launch = functools.partial(self._launch, ring, record, case, must_flush, stream, op_call, args, kwargs)
            result = inspect(func, args, kwargs, is_new, record, launch)
        else:
            result = self._launch(ring, record, case, must_flush, stream, op_call, args, kwargs)
        if self.watched:
            self.watched.note(name, place, case or text, record)
        return result

    def _launch(
        self,
        ring: Ring,
        record: bytes,
        case: Any,
        must_flush: bool,
        stream: Stream | None,
        op_call: Any,
        args: Any,
        kwargs: Any,
    ) -> Any:
        passes = self._passes.get(case)
        slot = ring.begin(record if passes is None else b'{"passed_before":%d,%b' % (passes, record[1:]))
        if must_flush:
            ring.memory.flush()
        try:
            result = interruptible(op_call, args, kwargs)
            if stream:
                stream.wait()
        except BaseException as error:
            self._failed(ring, slot, record, error, passes)
            raise
        ring.memory[slot] = DONE
        if passes is not None:
            self._passes[case] = self._passes.get(case, passes) + 1  # another thread may have counted meanwhile
        return result

    def may_wait_for(self, gpu: Any) -> bool:
        """Whether this thread may wait for that GPU: no graph is being captured, and no collective is under way."""
        return self.streams.current(gpu.index) is not None and not self._is_behind_a_collective()

    def _is_behind_a_collective(self) -> bool:
        return bool(self.collectives.pending and self.collectives.any_pending_on_gpu())

    def note_unchecked(self, what: str) -> None:
        """Under `--check`, log this kind of work as not checked, once."""
        if self._unchecked is not None and what not in self._unchecked:
            self._unchecked.add(what)
            trace_files.log_event(self._folder, "unchecked", what=what)

    def list_once(self, case: int, record: bytes) -> None:
        """Add to the list of cases something that is not run as an op."""
        if case not in self._passes:
            self._list(case, record)

    def note_view(self, op: OpFacts, args: Any, kwargs: Any, caller: Any) -> None:
        """Log a view op, if it was called at a watched line.

        If a workaround splits a call into pieces above the dispatch mode, only its slicing shows the whole size.
        """
        if self.watched:
            described, place = self.describe(op, args, kwargs), self.place_of(caller)
            # Views of one tensor are one case, whichever part of it they take.
            case = described.name, str(arguments.key(args[:1]))
            self.watched.note(described.name, place, case, described.text + place)

    def _new_ring(self) -> Ring:
        self._ring = Ring(self._folder, trace_files.OPS)
        return self._ring

    def _await_unseen_work(self, ring: Ring, stream: Stream, place: bytes) -> None:
        """Wait for work that is on the stream already, so that the op about to run is not blamed for it."""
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

    def _list(self, case: Any, record: bytes) -> bool:
        """Write a new case to disk before it runs, since it may take the machine down.

        Return False if the list is full.
        """
        if not self._passes:
            self._on_first_op()
        if len(self._passes) >= 2 * _MOST_CASES:
            self._passes = dict(list(self._passes.items())[:_MOST_CASES])
        self._passes[case] = 0
        path = os.path.join(self._folder, trace_files.CASES)
        with contextlib.suppress(OSError), open(path, "ab", buffering=0, opener=disk.open_to_append) as cases:
            if len(self._passes) <= _MOST_CASES and cases.tell() < _LARGEST_CASES_FILE:
                cases.write(b"%f %s\n" % (time.monotonic(), record))
                disk.sync_data(cases.fileno())
                return True
        return False

    def _failed(
        self, ring: Ring, slot: int, record: bytes, error: BaseException, passes: int | None = None
    ) -> None:
        """Mark the op as ended in the ring, and log its error.

        Ctrl-C and the program's own alarms are not its errors.
        """
        if isinstance(error, Exception) and not is_from_a_handler(error):
            ring.raised(slot, self._log_error(record, error, passes))
        else:
            ring.end(slot)

    def log_failed_call(self, func: Any, args: Any, kwargs: Any, caller: Any, error: BaseException) -> None:
        """Record an op that raised without being in the ring, such as a view or a composite op."""
        if hasattr(func, "_schema") and not is_from_a_handler(error):
            described = self.describe(self.descriptions.add_op(func), args, kwargs)
            record = fitted(described.text + self.place_of(caller))
            ring = self._ring or self._new_ring()
            self._failed(ring, ring.begin(record), record, error)

    def _log_error(self, record: bytes, error: Exception, passes: int | None) -> str:
        """Log an op's error, once for each distinct call and message, and return its first line."""
        self.last_error = str(error)
        message = secrets.of_this_process().hide(f"{type(error).__name__}: {self.last_error}")
        message = message.strip().partition("\n")[0][:500]
        if (record, message) not in self._errors and len(self._errors) < _MOST_ERRORS:
            self._errors.add((record, message))
            call = json.loads(record)
            if passes is not None:
                call["passed_before"] = passes
            trace_files.log_event(self._folder, "raised", call=call, error=message)
        return message
