"""Reads tensor shapes from the header of a .gguf file, version 2 or 3. The weights are never read."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from hangbisect.model.errors import UsageError
from hangbisect.readers.reader_types import OTHER_DTYPE, Reading
from hangbisect.readers.weights import read_narrow_weight, read_weight

_STRING, _ARRAY = 8, 9
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_WHOLE_NUMBERS = (4, 5, 10, 11)
_DTYPES = {0: "fp32", 1: "fp16", 30: "bf16"}
_INTEGERS_AND_FP64 = range(24, 29)  # every other type is quantised
# A file for ComfyUI stores some weights in rows of 256. Each real shape is under this prefix plus the tensor's
# name.
_TRUE_SHAPE = "comfy.gguf.orig_shape."
_MOST_ITEMS = 5_000_000
_MOST_DIMS = 8
_LONGEST_NAME = 2**12


class _HeaderReader:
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

    def name(self) -> str:
        if (length := self.number(8)) > _LONGEST_NAME:
            raise self.broken(f"a name of {length} bytes")
        return self.take(length).decode(errors="replace")

    def sizes(self, rank: int, width: int) -> list[int]:
        if rank > _MOST_DIMS:
            raise self.broken(f"a tensor of {rank} dims")
        return [self.number(width) for _ in range(rank)]

    def true_shapes(self, count: int) -> dict[str, list[int]]:
        """Read the metadata, and return the original shapes that it gives, by tensor name."""
        shapes = {}
        for _ in self.items(count):
            key, kind = self.name(), self.number(4)
            if not key.startswith(_TRUE_SHAPE):
                self.skip_values(kind, 1)
            elif kind == _ARRAY and (item := self.number(4)) in _WHOLE_NUMBERS:
                shapes[key.removeprefix(_TRUE_SHAPE)] = self.sizes(self.number(8), _VALUE_BYTES[item])
            else:
                raise self.broken(f"{key!a:.80} is not a list of sizes")
        return shapes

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


def tensors(path: Path) -> Iterator[tuple[str, Reading]]:
    with path.open("rb") as file:
        header = _HeaderReader(file, path.stat().st_size)
        if file.read(4) != b"GGUF":
            raise UsageError("bytes 0 to 4 are not `GGUF`: it is not a GGUF file")
        if (version := header.number(4)) not in (2, 3):
            raise header.broken(f"GGUF version {version}, and only little-endian versions 2 and 3 are read")
        count, metadata = header.number(8), header.number(8)
        true_shapes = header.true_shapes(metadata)
        for _ in header.items(count):
            name = header.name()
            stored = header.sizes(header.number(4), 8)[::-1]  # GGUF lists the innermost dim first
            kind, _offset = header.number(4), header.number(8)
            shape = true_shapes.get(name, stored)
            if math.prod(shape) != math.prod(stored):
                raise header.broken(f"tensor {name!a:.80} is stored as {stored}, which cannot hold {shape}")
            yield name, _read(name, shape, kind)


def _read(name: str, shape: list[int], kind: int) -> Reading:
    if kind in _DTYPES:
        return read_weight(name, shape, _DTYPES[kind])
    return OTHER_DTYPE if kind in _INTEGERS_AND_FP64 else read_narrow_weight(name, shape)
