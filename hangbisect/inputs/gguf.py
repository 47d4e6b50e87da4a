"""The header of a .gguf file, versions 2 and 3. The weights are never read."""

import os
from pathlib import Path
from typing import BinaryIO

from hangbisect.errors import UsageError
from hangbisect.inputs.shape_list import ShapeList

_STRING, _ARRAY = 8, 9
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
# A quantised weight is multiplied in fp16.
_DTYPES = {0: "fp32", 30: "bf16"}
_MOST_ITEMS = 5_000_000
_MOST_DIMS = 8
_LONGEST_NAME = 2**12


class _Header:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file, self.size = file, size
        self.items_left = _MOST_ITEMS

    def broken(self, cause: str) -> UsageError:
        return UsageError(f"byte {self.file.tell()}: {cause}")

    def take(self, count: int) -> bytes:
        data = self.file.read(count)
        if len(data) < count:
            raise self.broken("the header is cut short")
        return data

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def skip(self, count: int) -> None:
        if self.file.tell() + count > self.size:
            raise self.broken("a value runs past the end of the file")
        self.file.seek(count, os.SEEK_CUR)

    def items(self, count: int) -> range:
        self.items_left -= count
        if self.items_left < 0:
            raise self.broken(f"over the limit of {_MOST_ITEMS} items in a header")
        return range(count)

    def skip_values(self, kind: int, count: int, depth: int = 0) -> None:
        if kind in _VALUE_BYTES:
            self.skip(count * _VALUE_BYTES[kind])
        elif kind == _STRING:
            for _ in self.items(count):
                self.skip(self.number(8))
        elif kind == _ARRAY and depth < _MOST_DIMS:
            for _ in self.items(count):
                self.skip_values(self.number(4), self.number(8), depth + 1)
        else:
            raise self.broken(f"a value of unknown type {kind}")


def read(path: Path) -> ShapeList:
    shapes = ShapeList(unit="tensor")
    with path.open("rb") as file:
        header = _Header(file, path.stat().st_size)
        if file.read(4) != b"GGUF":
            raise UsageError("bytes 0 to 4 are not `GGUF`: it is not a GGUF file")
        if (version := header.number(4)) not in (2, 3):
            raise header.broken(f"GGUF version {version}, and only little-endian versions 2 and 3 are read")
        tensors, metadata = header.number(8), header.number(8)
        for _ in header.items(metadata):
            header.skip_values(_STRING, 1)
            header.skip_values(header.number(4), 1)
        for _ in header.items(tensors):
            if (length := header.number(8)) > _LONGEST_NAME:
                raise header.broken(f"a tensor's name of {length} bytes")
            name = header.take(length).decode(errors="replace")
            if (rank := header.number(4)) > _MOST_DIMS:
                raise header.broken(f"a tensor of {rank} dims")
            shape = [header.number(8) for _ in range(rank)][::-1]  # GGUF has the innermost first
            kind, _offset = header.number(4), header.number(8)
            try:
                shapes.add_weight(name[:80], name, shape, _DTYPES.get(kind, "fp16"))
            except UsageError as error:
                raise UsageError(f"tensor {name!a:.80}: {error}") from None
    return shapes
