"""The last records of one process, in a file of fixed size that is mapped into it.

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

SLOTS = 1024
SLOT_BYTES = 2048
HEADER = struct.Struct("<BHQd")  # state, length of the record, sequence number, monotonic start
ROOM = SLOT_BYTES - HEADER.size
DONE, IN_FLIGHT, RAISED = 1, 2, 3
_HEADER_BYTES, _pack_header = HEADER.size, HEADER.pack_into


class Ring:
    def __init__(self, folder: str, prefix: str) -> None:
        try:
            self.memory = _mapped(os.path.join(folder, f"{prefix}{os.getpid()}"))
        except OSError:  # the program goes on, unrecorded
            self.memory = mmap.mmap(-1, SLOTS * SLOT_BYTES)
        self._numbers = itertools.count(1)

    def begin(self, record: bytes) -> int:
        """Returns the slot. One that is still in flight is passed over."""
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


def _mapped(path: str) -> mmap.mmap:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)  # and not truncated, since the supervisor may have it mapped
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        # Real blocks, or a full disk would be a SIGBUS in the program.
        os.posix_fallocate(fd, 0, SLOTS * SLOT_BYTES)
        return mmap.mmap(fd, SLOTS * SLOT_BYTES)
    finally:
        os.close(fd)


class Slot(NamedTuple):
    state: int
    number: int
    began: float
    record: dict[str, Any]
    error: str | None


def slots(memory: bytes | mmap.mmap, only: int | None = None) -> Iterator[Slot]:
    """A slot that is being written is passed over."""
    for index, state in enumerate(memory[0 : len(memory) - SLOT_BYTES + 1 : SLOT_BYTES]):
        if state and only in (None, state):
            _, length, number, began = HEADER.unpack_from(memory, index * SLOT_BYTES)
            start = index * SLOT_BYTES + HEADER.size
            record, _, error = memory[start : start + length].decode(errors="replace").partition("\n")
            with contextlib.suppress(ValueError):
                yield Slot(state, number, began, json.loads(record), error.partition("\n")[0] or None)


def fingerprint(memory: mmap.mmap) -> bytes:
    """It changes whenever a record begins or ends: the states, and the low bytes of the numbers."""
    return b"".join(memory[offset::SLOT_BYTES] for offset in (0, 4, 5))
