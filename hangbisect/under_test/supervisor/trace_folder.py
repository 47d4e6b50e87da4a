"""A trace's folder while the program runs: which processes end ops, and which ops are in flight."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import shutil
from typing import Any, Iterator, NamedTuple

from ..common import ranks, ring, trace_files
from ..common.secrets import Secrets
from ..os import linux

_MOST_ENDED_RINGS = 8


class OpInFlight(NamedTuple):
    pid: int
    number: int
    op: str
    thread: int | None  # the kernel's number for it


class TraceFolder:
    def __init__(self, path: str) -> None:
        """Begins afresh."""
        self.path = path
        self.has_had_an_op = False
        self._fingerprints: dict[str, bytes] = {}
        self._ended: list[str] = []
        self._events_read = 0
        shutil.rmtree(path, ignore_errors=True)
        os.makedirs(path, 0o700)
        for name in (trace_files.CASES, trace_files.EVENTS):
            open(os.path.join(path, name), "w").close()
        for folder in (path, os.path.dirname(path)):
            linux.sync_folder(folder)

    def _names(self, *prefixes: str) -> Iterator[tuple[str, int]]:
        for name in linux.listdir(self.path):
            pid = name.rpartition("-")[2]
            if name.startswith(prefixes) and pid.isdigit():
                yield name, int(pid)

    def _map(self, name: str) -> mmap.mmap | None:
        """None for a ring that is just being made."""
        with contextlib.suppress(OSError, ValueError), open(os.path.join(self.path, name), "rb") as file:
            return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        return None

    def look(self) -> tuple[set[int], list[OpInFlight]]:
        """The processes that have begun or ended something since the last look, and the ops in flight."""
        active, flights = set(), []
        for name, pid in self._names(trace_files.OPS, trace_files.COLLECTIVES):
            memory = None if name in self._ended else self._map(name)
            if memory is None:
                continue
            fingerprint = ring.fingerprint(memory)
            if self._fingerprints.get(name) != fingerprint:
                active.add(pid)
                self.has_had_an_op = self.has_had_an_op or any(map(_is_op, ring.slots(memory)))
            self._fingerprints[name] = fingerprint
            flying = self.in_flight(pid) if name.startswith(trace_files.OPS) else []
            if not linux.describe(pid):
                self._retire(name, pid)
            elif flying and pid not in active and linux.has_unmapped(pid, name):
                self._remove(name)  # the process has called exec, and its ops are no more
            else:
                flights += flying
        return active, flights

    def in_flight(self, pid: int) -> list[OpInFlight]:
        slots = ring.slots(self._map(f"{trace_files.OPS}{pid}") or b"", only=ring.IN_FLIGHT)
        return [
            OpInFlight(pid, slot.number, slot.record["op"], slot.record.get("tid"))
            for slot in slots
            if "behind" not in slot.record
        ]

    def _retire(self, name: str, pid: int) -> None:
        """A program may start any number of processes, and the folder must not grow with them."""
        trace_files.log_event(self.path, "ended", needed=False, pid=pid)
        self._ended.append(name)
        del self._fingerprints[name]
        spare = [name for name in self._ended if name.startswith(trace_files.OPS) and not self._has_dumped(name)]
        for old in spare[:-_MOST_ENDED_RINGS]:
            self._ended.remove(old)
            self._remove(old)

    def _has_dumped(self, ring_name: str) -> bool:
        return bool(linux.read(os.path.join(self.path, ring_name.replace(trace_files.OPS, trace_files.DUMP))))

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.path, name))

    def remove_empty_dumps(self) -> None:
        for name, pid in self._names(trace_files.DUMP):
            if not linux.describe(pid) and not linux.read(os.path.join(self.path, name)):
                self._remove(name)

    def hide_in_dumps(self, secrets: Secrets) -> None:
        """faulthandler writes them by itself, so the tracer cannot."""
        for name, pid in self._names(trace_files.DUMP):
            dump = self.dump_of(pid) or ""
            if secrets.hide(dump) != dump:
                with contextlib.suppress(OSError), open(os.path.join(self.path, name), "w") as file:
                    file.write(secrets.hide(dump))

    def dump_of(self, pid: int) -> str | None:
        """None if the process has no tracer."""
        return linux.read(os.path.join(self.path, f"{trace_files.DUMP}{pid}"))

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
        """The files that tell where the program stands."""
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
