"""Reads the queues of the DMA engines, which do most copies. The runtime's sdma_registers.h defines their commands.

A program that waits for a copy itself has nothing in its compute queues, so the copy shows only here. The runtime
publishes no layout for these queues. So a page counts as a queue only if the runtime's heap points to both its
indices, and a ring counts as that queue's only if it holds whole commands from one index to the other.
"""

from __future__ import annotations

import contextlib
import struct
from typing import Iterator, NamedTuple

from ..common.gpu_state import GpuQueue, Packet
from .binary import PAGE, AddressSpace, Unreadable
from .compute_queues import NEIGHBOURS

_WORD = 4
_RING_BYTES = 2**23
_MOST_QUEUES = 1024
_MOST_BUSY_QUEUES = 16
_HEADER = struct.Struct("<QQQ16s")  # the queue's number, `write`, `read`, and what only compute queues have
_WRITE_AT, _READ_AT = 8, 16
_OWNER_BYTES = 256  # how far before its pointers to the indices the runtime keeps the ring's address
_HEAP_PIECE = 2**20
_MOST_HEAP = 2**31
_MOST_COMMANDS = 2**12
_NOP, _COPY, _FENCE, _TRAP, _POLL, _ATOMIC, _FILL, _TIMESTAMP, _FLUSH = 0, 1, 5, 6, 8, 10, 11, 13, 17
_LINEAR, _RECTANGLE = 0, 4
_WORDS = {_FENCE: 4, _TRAP: 2, _POLL: 6, _ATOMIC: 8, _FILL: 5, _TIMESTAMP: 3, _FLUSH: 5}
_COPY_WORDS = {_LINEAR: 7, _RECTANGLE: 13}


class Indices(NamedTuple):
    read: int
    write: int


class DmaQueue(NamedTuple):
    queue: GpuQueue
    copies: dict[int, Packet]  # the unfinished copies, by the address that each writes to when it ends


def indices_in(data: bytes) -> Indices | None:
    """Return the read and write indices if the page looks like the header of a DMA queue with work, or None."""
    number, write, read, unused = _HEADER.unpack_from(data)
    fits = number < _MOST_QUEUES and not any(unused) and read % _WORD == write % _WORD == 0
    return Indices(read, write) if fits and 0 < write - read <= _RING_BYTES else None


def owners(space: AddressSpace, pages: list[int]) -> Iterator[tuple[int, int]]:
    """Yield each of these pages that really is a queue, with the heap address of the pointers to its indices."""
    wanted = {struct.pack("<2Q", page + _WRITE_AT, page + _READ_AT): page for page in pages[:_MOST_BUSY_QUEUES]}
    pieces = (
        (start, min(_HEAP_PIECE + PAGE, region.end - start))
        for region in space.regions
        if region.kind == "heap"
        for start in range(region.start, min(region.end, region.start + _MOST_HEAP), _HEAP_PIECE)
    )
    for start, size in pieces:
        if not wanted:
            return
        with contextlib.suppress(Unreadable):
            data = space.read(start, size)
            for pointers in [pointers for pointers in wanted if pointers in data]:
                yield wanted.pop(pointers), start + data.index(pointers)


def read(pid: int, space: AddressSpace, page: int, owner: int) -> DmaQueue:
    """Return the queue with the work that it has now, or raise Unreadable."""
    write, position = space.unpack("<8xQQ", page)
    if position == write:
        return DmaQueue(GpuQueue(pid, position, write, address=page, engine="dma"), {})
    aligned = owner - owner % 8  # those pointers are in a packed structure
    for ring in reversed(space.unpack(f"<{_OWNER_BYTES // 8}Q", aligned - _OWNER_BYTES)):
        region = space.region_at(ring)
        if region and ring % PAGE == 0 and region.end - ring >= _RING_BYTES:
            with contextlib.suppress(Unreadable):
                (oldest, *behind), copies = _packets(list(_commands(space, ring, Indices(position, write))))
                queue = GpuQueue(pid, position, write, None, oldest, (), tuple(behind[:NEIGHBOURS]), page, "dma")
                return DmaQueue(queue, copies)
    raise Unreadable("its commands were not found")


def _commands(space: AddressSpace, ring: int, indices: Indices) -> Iterator[tuple[int, ...]]:
    """Yield the words of each unfinished command. None wraps around: the runtime fills the ring's end with NOPs."""
    position = indices.read
    for _ in range(_MOST_COMMANDS):
        if position == indices.write:
            return
        address = ring + position % _RING_BYTES
        (first,) = space.unpack("<I", address)
        operation, variant = first & 0xFF, first >> 8 & 0xFF
        if operation == _NOP:
            length: int | None = 1 + (first >> 16 & 0x3FFF)
        else:
            length = _COPY_WORDS.get(variant) if operation == _COPY else _WORDS.get(operation)
        if length is None or position + length * _WORD > indices.write:
            raise Unreadable("it has an unknown command")
        if operation != _NOP:
            yield space.unpack(f"<{length}I", address)
        position += length * _WORD


def _packets(commands: list[tuple[int, ...]]) -> tuple[list[Packet], dict[int, Packet]]:
    """Return the waits and copies in order, and the copies keyed by the address that their fence or atomic writes.

    One copy may span several commands.
    """
    if not commands:
        raise Unreadable("it has no commands")
    packets: list[Packet] = []
    copies: dict[int, Packet] = {}
    pieces: list[dict[str, int]] = []
    for words in commands:
        operation, polls_memory = words[0] & 0xFF, words[0] >> 31
        if operation == _COPY:
            pieces.append(_piece(words))
        elif operation == _POLL and polls_memory and packets[-1:] != [Packet("barrier")]:
            packets.append(Packet("barrier"))
        elif operation in (_FENCE, _ATOMIC) and pieces:
            whole = pieces[0] if len(pieces) == 1 else {"bytes": sum(piece["bytes"] for piece in pieces)}
            packets.append(Packet("copy", arguments=whole))
            copies.setdefault(words[1] | words[2] << 32, packets[-1])
            pieces = []
    return packets or [Packet("other")], copies


def _piece(words: tuple[int, ...]) -> dict[str, int]:
    if words[0] >> 8 & 0xFF == _LINEAR:
        return {"bytes": (words[1] & 0x3FFFFFFF) + 1}
    element = 1 << (words[0] >> 29)
    row_bytes = ((words[11] & 0xFFFF) + 1) * element
    rows = ((words[11] >> 16) + 1) * ((words[12] & 0x3FFF) + 1)
    return {"bytes": rows * row_bytes, "rows": rows, "row_bytes": row_bytes}
