"""Reads compute queues, which hold kernels and barriers.

The runtime's amd_hsa_queue.h and hsa.h give their layout.
"""

from __future__ import annotations

import contextlib
import struct
from dataclasses import replace
from typing import Mapping, NamedTuple

from ..common.gpu_state import GpuQueue, Packet
from .binary import AddressSpace, Unreadable
from .code_objects import LoadedKernels

NEIGHBOURS = 3
_PACKET_BYTES = 64
_VENDOR, _INVALID, _DISPATCH, _BARRIER_AND, _BARRIER_OR = 0, 1, 2, 3, 5
_VENDOR_BARRIER, _VENDOR_DISPATCH = 2, 3
_READ_INDEX_AT = 128
_HEADER = struct.Struct("<8xQQI28xQ64xQI")
_SIGNAL_VALUE_AT = 8
# The GPU marks a packet as done before it publishes the read index. HIP's own analysis looks this far ahead too.
_MOST_DONE_AHEAD = 32


class QueueHeader(NamedTuple):
    ring: int
    doorbell: int
    size: int  # in packets
    write: int
    read: int
    read_index_at: int


def header_in(space: AddressSpace, page: int, data: bytes) -> QueueHeader | None:
    """Return the queue header at this page, or None. A real header's doorbell points back to the page."""
    header = QueueHeader._make(_HEADER.unpack_from(data))
    if header.read_index_at == _READ_INDEX_AT:
        with contextlib.suppress(Unreadable):
            if space.unpack("<48xQ", header.doorbell) == (page,):
                return header
    return None


class ComputeQueues:
    """Reads one process's compute queues. `problems` collects what could not be read in their packets."""

    def __init__(self, pid: int, space: AddressSpace, copies: Mapping[int, Packet]) -> None:
        """`copies` are the process's unfinished DMA copies, by the address that each writes to when it ends."""
        self.problems: list[str] = []
        self._pid, self._space, self._copies = pid, space, copies
        self._kernels = LoadedKernels(space)

    def read(self, page: int, header: QueueHeader) -> GpuQueue:
        """Return the queue, or raise Unreadable."""
        # A writer reserves its index and then waits for room, so `write` can be a little more than a ring ahead.
        if bin(header.size).count("1") != 1 or not 0 <= header.write - header.read <= 2 * header.size:
            raise Unreadable("its size and its indices do not agree")

        def slot(index: int) -> bytes:
            return self._space.read(header.ring + index % header.size * _PACKET_BYTES, _PACKET_BYTES)

        end = min(header.write, header.read + header.size)
        ahead = range(header.read, min(end, header.read + _MOST_DONE_AHEAD))
        first = next((index for index in ahead if slot(index)[0] != _INVALID), None)
        read = header.read if first is None else first
        not_overwritten = max(0, end - header.size)
        before = [self._finished(slot(index)) for index in range(max(not_overwritten, read - NEIGHBOURS), read)]
        queue = GpuQueue(self._pid, read, header.write, before=tuple(before), address=page)
        if first is None:
            return queue
        oldest, *behind = [self._unfinished(slot(index)) for index in range(read, min(end, read + 1 + NEIGHBOURS))]
        return replace(queue, oldest=oldest, behind=tuple(behind))

    def _finished(self, data: bytes) -> Packet:
        """Decode a finished packet, whose type the GPU has erased.

        Its arguments are left out, since they may be reused.
        """
        (kernel,) = struct.unpack_from("<32xQ", data)
        try:
            return Packet("kernel", self._kernels.name(kernel))
        except Unreadable:
            return Packet("other")

    def _unfinished(self, data: bytes) -> Packet:
        kind, vendor_kind = data[0], data[2] if data[0] == _VENDOR else None
        workgroup = struct.unpack_from("<4x3H", data)
        if kind == _DISPATCH:
            return self._dispatch(data, struct.unpack_from("<12x3I", data), workgroup)
        if vendor_kind == _VENDOR_DISPATCH:
            clusters, cluster = struct.unpack_from("<12xI2H", data), struct.unpack_from("<20x3B", data)
            grid = tuple(count * groups * items for count, groups, items in zip(clusters, cluster, workgroup))
            return self._dispatch(data, grid, workgroup)
        if kind in (_BARRIER_AND, _BARRIER_OR):
            return self._barrier(struct.unpack_from("<8x5Q", data))
        if vendor_kind == _VENDOR_BARRIER:
            return self._barrier(struct.unpack_from("<8xQ", data))
        return Packet("other")

    def _dispatch(self, data: bytes, grid: tuple[int, ...], workgroup: tuple[int, ...]) -> Packet:
        kernel, address = struct.unpack_from("<32xQQ", data)
        name, arguments = None, {}
        try:
            name = self._kernels.name(kernel)
            arguments = self._kernels.arguments(kernel, address)
        except Unreadable as error:
            self.problems.append(f"a kernel's {'arguments' if name else 'name'} could not be read: {error}")
        return Packet("kernel", name, grid, workgroup, arguments)

    def _barrier(self, signals: tuple[int, ...]) -> Packet:
        awaited = (self._copies.get(signal + _SIGNAL_VALUE_AT) for signal in signals)
        return next(filter(None, awaited), Packet("barrier"))
