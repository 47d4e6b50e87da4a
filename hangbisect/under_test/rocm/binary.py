"""Bounded reads of bytes that may be damaged, or laid out otherwise than we expect."""

from __future__ import annotations

import bisect
import struct
from typing import Any, Callable, Iterator

from ..os.interface import Memory, MemoryRegion

PAGE = 4096
LARGEST_READ = 2**26
# Queues and kernel arguments lie in the driver's small mappings. A larger one is video memory that holds tensors.
_LARGEST_DEVICE_REGION = 2**24
# The runtime gives each queue's header a mapping of its own, though the system may join it with its neighbours.
_LARGEST_WITH_A_HEADER = {"device": 2**16, "anonymous": 2**22, "heap": 2**22}
_HEADER_BYTES = 144


class Unreadable(Exception):
    """Raised if bytes are missing or not as expected. The message says which, worded as part of a sentence."""


class Source:
    """Bytes that are read on demand. A read returns all that was asked for, or raises Unreadable."""

    def __init__(self, read: Callable[[int, int], bytes], size: int = 2**63) -> None:
        self._read, self.size = read, size

    def read(self, offset: int, size: int) -> bytes:
        if not (0 <= offset <= self.size - size and 0 <= size <= LARGEST_READ):
            raise Unreadable("an address or a size is out of range")
        try:
            data = self._read(offset, size)
        except (OSError, OverflowError, ValueError) as error:
            raise Unreadable("memory or a file is missing") from error
        if len(data) != size:
            raise Unreadable("memory or a file ends too soon")
        return data

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))

    def text(self, offset: int) -> str:
        """Return the C string at this offset. It may be at most two pages long."""
        data = b""
        while b"\0" not in data:
            if len(data) > PAGE or offset + len(data) >= self.size:
                raise Unreadable("a name has no end")
            at = offset + len(data)
            data += self.read(at, min(PAGE - at % PAGE, self.size - at))  # the next page may be missing
        text = data.partition(b"\0")[0].decode(errors="replace")
        if not text.isprintable():
            raise Unreadable("a name is not text")
        return text

    def part(self, start: int, size: int) -> Source:
        return Source(lambda offset, count: self.read(start + offset, count), size)


class AddressSpace(Source):
    """A process's memory, without the GPU's registers and its large mappings, which are never touched."""

    def __init__(self, memory: Memory) -> None:
        super().__init__(self._read_if_allowed)
        self._memory = memory
        self.regions = [
            region
            for region in memory.regions
            if region.kind != "device" or region.end - region.start <= _LARGEST_DEVICE_REGION
        ]
        self._starts = [region.start for region in self.regions]

    def region_at(self, address: int) -> MemoryRegion | None:
        index = bisect.bisect_right(self._starts, address) - 1
        return self.regions[index] if index >= 0 and address < self.regions[index].end else None

    def _read_if_allowed(self, address: int, size: int) -> bytes:
        checked = address
        while checked < address + size:
            region = self.region_at(checked)
            if region is None:
                raise Unreadable("an address is not in the process's ordinary memory")
            checked = region.end
        return self._memory.read(address, size)

    def file(self, path: str) -> Source:
        return Source(lambda offset, size: self._memory.read_file(path, offset, size))

    def page_headers(self) -> Iterator[tuple[int, bytes]]:
        """Yield the address and the first bytes of each page at which a queue's header could lie."""
        for region in self.regions:
            if region.end - region.start > _LARGEST_WITH_A_HEADER.get(region.kind, 0):
                continue
            for page in range(region.start, region.end, PAGE):
                try:
                    yield page, self.read(page, _HEADER_BYTES)
                except Unreadable:
                    break
