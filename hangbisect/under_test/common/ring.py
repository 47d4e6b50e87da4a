"""A ring buffer of one process's latest records, in a memory-mapped file of fixed size.

The kernel holds the pages, so neither a kill nor a crash loses them.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import mmap
import os
import struct
from time import monotonic
from typing import Any, Iterator, NamedTuple

from ..os import descriptors, disk
from . import trace_files

SLOTS = 1024
SLOT_BYTES = 2048
HEADER = struct.Struct("<BHQd")  # state, length of the record, sequence number, monotonic start
ROOM = SLOT_BYTES - HEADER.size
DONE, IN_FLIGHT, RAISED = 1, 2, 3
_HEADER_BYTES, _pack_header = HEADER.size, HEADER.pack_into


class Ring:
    def __init__(self, folder: str, prefix: str) -> None:
        path = os.path.join(folder, f"{prefix}{os.getpid()}")
        try:
            self.memory = _mapped_file(path)
        except OSError:  # let the program go on, and tell the supervisor by a rename, which needs no disk space
            self.memory = mmap.mmap(-1, SLOTS * SLOT_BYTES)
            with contextlib.suppress(OSError):
                os.replace(path, os.path.join(folder, f"{trace_files.UNRECORDED}{os.getpid()}"))
        self._numbers = itertools.count(1)

    def begin(self, record: bytes) -> int:
        """Write the record as in flight, and return its slot. A slot that is still in flight is not reused."""
        memory, number = self.memory, next(self._numbers)
        slot, last_try = number % SLOTS * SLOT_BYTES, number + SLOTS
        while memory[slot] == IN_FLIGHT and number < last_try:
            number = next(self._numbers)
            slot = number % SLOTS * SLOT_BYTES
        start = slot + _HEADER_BYTES
        memory[start : start + len(record)] = record
        _pack_header(memory, slot, IN_FLIGHT, len(record), number, monotonic())
        return slot

    def end(self, slot: int) -> None:
        self.memory[slot] = DONE

    def raised(self, slot: int, message: str) -> None:
        _, length, number, began = HEADER.unpack_from(self.memory, slot)
        tail = f"\n{message}".encode(errors="replace")[: ROOM - length]
        end = slot + HEADER.size + length
        self.memory[end : end + len(tail)] = tail
        HEADER.pack_into(self.memory, slot, RAISED, length + len(tail), number, began)


def _mapped_file(path: str) -> mmap.mmap:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)  # not truncated, since the supervisor may have it mapped
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        # Allocate the blocks now, or a full disk would later be a SIGBUS in the program.
        disk.reserve(fd, SLOTS * SLOT_BYTES)
        return descriptors.map_file(fd, SLOTS * SLOT_BYTES)
    finally:
        os.close(fd)


class Slot(NamedTuple):
    state: int
    number: int
    began: float
    record: dict[str, Any]
    error: str | None


def slots(memory: bytes | mmap.mmap, only: int | None = None) -> Iterator[Slot]:
    """Yield the records of a ring, or `only` those in one state. One that is half written is left out."""
    for index, state in enumerate(memory[0 : len(memory) - SLOT_BYTES + 1 : SLOT_BYTES]):
        if state and only in (None, state):
            _, length, number, began = HEADER.unpack_from(memory, index * SLOT_BYTES)
            start = index * SLOT_BYTES + HEADER.size
            record, _, error = memory[start : start + length].decode(errors="replace").partition("\n")
            with contextlib.suppress(ValueError):
                yield Slot(state, number, began, json.loads(record), error.partition("\n")[0] or None)


def fingerprint(memory: mmap.mmap) -> bytes:
    """Return bytes that change whenever a record begins or ends: each slot's state, and its number's low bytes."""
    return b"".join(memory[offset::SLOT_BYTES] for offset in (0, 4, 5))
