"""The last ops of one process, in a file of fixed size that is mapped into it.

The kernel holds the pages, so neither a kill nor a crash loses them.
"""

from __future__ import annotations

import itertools
import mmap
import os
import struct
import time

SLOTS = 1024
SLOT_BYTES = 2048
HEADER = struct.Struct("<BHQd")  # state, length of the record, sequence number, monotonic start
ROOM = SLOT_BYTES - HEADER.size
DONE, IN_FLIGHT, RAISED = 1, 2, 3

# The other files in a trace's folder.
CONFIG = "config.json"
CASES = "cases.jsonl"
PROCESS = "process.json"
STACK = "stack.txt"
IMPORT = "import torch"


class Ring:
    def __init__(self, folder: str) -> None:
        fd = os.open(os.path.join(folder, f"ring-{os.getpid()}"), os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            # Real blocks, or a full disk would be a SIGBUS in the program.
            os.posix_fallocate(fd, 0, SLOTS * SLOT_BYTES)
            self.memory = mmap.mmap(fd, SLOTS * SLOT_BYTES)
        finally:
            os.close(fd)
        self._numbers = itertools.count(1)

    def begin(self, record: bytes) -> int:
        """Returns the slot. One that another thread's op still holds is passed over."""
        for number in itertools.islice(self._numbers, SLOTS):
            slot = number % SLOTS * SLOT_BYTES
            if self.memory[slot] != IN_FLIGHT:
                break
        self.memory[slot + HEADER.size : slot + HEADER.size + len(record)] = record
        HEADER.pack_into(self.memory, slot, IN_FLIGHT, len(record), number, time.monotonic())
        return slot

    def end(self, slot: int) -> None:
        self.memory[slot] = DONE

    def raised(self, slot: int, message: str) -> None:
        _, length, number, began = HEADER.unpack_from(self.memory, slot)
        tail = f"\n{message}".encode(errors="replace")[: ROOM - length]
        end = slot + HEADER.size + length
        self.memory[end : end + len(tail)] = tail
        HEADER.pack_into(self.memory, slot, RAISED, length + len(tail), number, began)
