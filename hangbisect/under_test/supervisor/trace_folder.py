"""Reads a trace's folder while the program runs: which processes finish ops, and which ops are in flight."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import shutil
import tempfile
from typing import Any, Iterator, NamedTuple

from ..common import ranks, ring, trace_files
from ..common.reading import listdir, read
from ..common.secrets import Secrets
from ..os import disk, processes

RING_BYTES = ring.SLOTS * ring.SLOT_BYTES
_MOST_ENDED_RINGS = 8


class OpInFlight(NamedTuple):
    pid: int
    number: int
    op: str
    thread: int | None  # the thread's id in the OS
    began: float  # by time.monotonic


class TraceFolder:
    def __init__(self, path: str) -> None:
        """Make the folder, empty."""
        self.path = path
        self.has_had_an_op = False
        self._fingerprints: dict[str, bytes] = {}
        self._ended: set[str] = set()
        self._removable: list[str] = []  # the rings of processes that ended without a failure, oldest first
        self._events_read = 0
        shutil.rmtree(path, ignore_errors=True)
        os.makedirs(path, 0o700)
        for name in (trace_files.CASES, trace_files.EVENTS):
            open(os.path.join(path, name), "w").close()
        for folder in (path, os.path.dirname(path)):
            disk.sync_folder(folder)

    def _names(self, *prefixes: str) -> Iterator[tuple[str, int]]:
        for name in listdir(self.path):
            pid = name.rpartition("-")[2]
            if name.startswith(prefixes) and pid.isdigit():
                yield name, int(pid)

    def _map(self, name: str) -> mmap.mmap | None:
        """Map a ring for reading. Return None if it has not reached its size."""
        with contextlib.suppress(OSError, ValueError), open(os.path.join(self.path, name), "rb") as file:
            return mmap.mmap(file.fileno(), RING_BYTES, access=mmap.ACCESS_READ)
        return None

    def look(self) -> tuple[set[int], list[OpInFlight]]:
        """Return the pids that have begun or ended an op since the last call, and the ops in flight."""
        active, ops = set(), []
        for name, pid in self._names(trace_files.OPS, trace_files.COLLECTIVES):
            memory = None if name in self._ended else self._map(name)
            if memory is None:
                continue
            fingerprint = ring.fingerprint(memory)
            if self._fingerprints.get(name) != fingerprint:
                active.add(pid)
                self.has_had_an_op = self.has_had_an_op or any(map(_is_op, ring.slots(memory)))
            self._fingerprints[name] = fingerprint
            running = self.in_flight(pid) if name.startswith(trace_files.OPS) else []
            if not processes.state_of(pid):
                self._retire(name, pid)
            elif running and pid not in active and processes.has_unmapped(pid, name):
                self._remove(name)  # the process has called exec, so its ops are gone
            else:
                ops += running
        return active, ops

    def lack_of_room(self, size: int) -> str | None:
        """Try to write that many bytes into the folder, and return the error if that fails."""
        try:
            with tempfile.TemporaryFile(dir=self.path) as file:
                disk.reserve(file.fileno(), size)
        except OSError as error:
            return error.strerror
        return None

    def has_an_unrecorded_process(self) -> bool:
        """Return whether a process could not make its ring."""
        return any(self._names(trace_files.UNRECORDED))

    def in_flight(self, pid: int) -> list[OpInFlight]:
        slots = ring.slots(self._map(f"{trace_files.OPS}{pid}") or b"", only=ring.IN_FLIGHT)
        return [
            OpInFlight(pid, slot.number, slot.record["op"], slot.record.get("tid"), slot.began)
            for slot in slots
            if "behind" not in slot.record
        ]

    def _retire(self, name: str, pid: int) -> None:
        """Log a process's end, and remove old rings that show no failure, so that the folder does not grow."""
        trace_files.log_event(self.path, "ended", pid=pid, needed=self._shows_a_failure(pid))
        self._ended.add(name)
        del self._fingerprints[name]
        if name.startswith(trace_files.OPS) and not self._shows_a_failure(pid):
            self._removable.append(name)
        if len(self._removable) > _MOST_ENDED_RINGS:
            oldest = self._removable.pop(0)
            self._ended.remove(oldest)
            self._remove(oldest)

    def _shows_a_failure(self, pid: int) -> bool:
        """Return whether an ended process left a dump, or an op in flight."""
        slots = ring.slots(self._map(f"{trace_files.OPS}{pid}") or b"", only=ring.IN_FLIGHT)
        return bool(self.dump_of(pid) or next(slots, None))

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.path, name))

    def remove_empty_dumps(self) -> None:
        for name, pid in self._names(trace_files.DUMP):
            if not processes.state_of(pid) and not read(os.path.join(self.path, name)):
                self._remove(name)

    def hide_in_dumps(self, secrets: Secrets) -> None:
        """Hide secrets in faulthandler's dumps, which are plain text that it writes by itself."""
        for name, pid in self._names(trace_files.DUMP):
            dump = self.dump_of(pid) or ""
            if secrets.hide(dump) != dump:
                with contextlib.suppress(OSError), open(os.path.join(self.path, name), "wb") as file:
                    file.write(secrets.hide(dump).encode())

    def dump_of(self, pid: int) -> str | None:
        """Return what faulthandler has written for the process, or None if it has no tracer."""
        return read(os.path.join(self.path, f"{trace_files.DUMP}{pid}"))

    def ranks(self) -> dict[int, ranks.Rank]:
        rings = {pid: self._map(name) for name, pid in self._names(trace_files.COLLECTIVES)}
        return ranks.read_ranks({pid: memory for pid, memory in rings.items() if memory})

    def new_events(self) -> list[dict[str, Any]]:
        events = []
        with contextlib.suppress(OSError, ValueError), open(
            os.path.join(self.path, trace_files.EVENTS), "rb"
        ) as file:
            file.seek(self._events_read)
            for line in file.read().split(b"\n")[:-1]:
                self._events_read += len(line) + 1
                events.append(json.loads(line))
        return events

    def contents(self) -> dict[str, bytes]:
        """Return the files that tell what the program is doing now."""
        found = {}
        for name in (
            trace_files.EVENTS,
            trace_files.PROGRAM,
            *(name for name, _ in self._names(trace_files.OPS, trace_files.COLLECTIVES)),
        ):
            with contextlib.suppress(OSError), open(os.path.join(self.path, name), "rb") as file:
                found[name] = file.read()
        return found


def _is_op(slot: ring.Slot) -> bool:
    return slot.record["op"] not in (trace_files.IMPORT, trace_files.JOIN)
