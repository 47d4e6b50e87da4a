"""The values of a saved tensor, and the file that holds them. under_test/checks/saving.py describes that file."""

import itertools
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from hangbisect.model.errors import UsageError
from hangbisect.ops.definitions.aten import ITEM_BYTES

# Each dtype's format code in `struct`. A bfloat16 is the upper half of a float32.
_CODES = {"float16": "e", "bfloat16": "f", "float32": "f", "float64": "d", "complex64": "f", "complex128": "d"}
_CODES |= {"bool": "?", "uint8": "B", "int8": "b", "int16": "h", "int32": "i", "int64": "q", "uint64": "Q"}
_BYTES_AT_ONCE = 2**20


@dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]  # 1 along an axis that is broadcast
    data: bytes  # in row-major order

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_complex(self) -> bool:
        return self.dtype.startswith("complex")

    def numbers(self) -> Iterator[float]:
        """Iterate over the values in order. A complex value gives two numbers."""
        return itertools.chain.from_iterable(self._batches())

    def _batches(self) -> Iterator[tuple[float, ...]]:
        code = _CODES[self.dtype]
        for start in range(0, len(self.data), _BYTES_AT_ONCE):
            part = bytearray(self.data[start : start + _BYTES_AT_ONCE])
            if self.dtype == "bfloat16":
                halves, part = part, bytearray(2 * len(part))
                part[2::4], part[3::4] = halves[::2], halves[1::2]
            yield struct.unpack(f"<{len(part) // struct.calcsize(code)}{code}", part)

    def holding(self, numbers: Iterable[float]) -> "Array":
        listed = list(numbers)
        data = bytearray(struct.pack(f"<{len(listed)}{_CODES[self.dtype]}", *listed))
        if self.dtype == "bfloat16":
            del data[::4], data[::3]
        return Array(self.dtype, self.shape, bytes(data))

    def alone(self, place: int, *, among: int | None) -> "Array":
        """Return an array that keeps the value at flat index `place`, and has `among` everywhere else.

        If `among` is None, that one value fills the array.
        """
        width = ITEM_BYTES[self.dtype]
        kept = self.data[place * width : (place + 1) * width]
        other = kept if among is None else self.holding([among, 0][: 1 + self.is_complex]).data
        return Array(self.dtype, self.shape, other * place + kept + other * (self.count - place - 1))

    @cached_property
    def odd_places(self) -> list[int]:
        """The flat indices of the most unusual values.

        That is the first value that is not finite or, if all are finite, the greatest, the least and the nearest to
        0.
        """
        candidates: list[tuple[float, int]] = []
        before = 0
        for batch in self._batches():
            finite = list(map(math.isfinite, batch))
            if not all(finite):
                return [(before + finite.index(False)) // (1 + self.is_complex)]
            candidates += [(n, before + batch.index(n)) for n in (max(batch), min(batch), min(batch, key=abs))]
            before += len(batch)
        if not candidates:
            return []
        odd = max(candidates), min(candidates), min(candidates, key=lambda candidate: abs(candidate[0]))
        return list(dict.fromkeys(place // (1 + self.is_complex) for _, place in odd))

    def position(self, place: int) -> list[int]:
        return [place // math.prod(self.shape[axis + 1 :]) % size for axis, size in enumerate(self.shape)]

    def narrowed(self, axis: int, kept: range) -> "Array":
        row = math.prod(self.shape[axis + 1 :]) * ITEM_BYTES[self.dtype]
        start, width, step = kept.start * row, len(kept) * row, self.shape[axis] * row
        rows = math.prod(self.shape[:axis])
        if rows <= width:
            data = b"".join(self.data[n * step + start : n * step + start + width] for n in range(rows))
        else:  # copy a column of bytes at a time, which takes fewer iterations
            columns = bytearray(rows * width)
            for n in range(width):
                columns[n::width] = self.data[start + n :: step]
            data = bytes(columns)
        return Array(self.dtype, (*self.shape[:axis], len(kept), *self.shape[axis + 1 :]), data)


class _Listed(msgspec.Struct):
    dtype: str
    shape: list[int]
    stride: list[int]
    at: int


class _Header(msgspec.Struct):
    op: str
    tensors: list[_Listed]


def read_arrays(file: bytes) -> list[Array]:
    line, _, data = file.partition(b"\n")
    arrays = []
    try:
        for listed in msgspec.json.decode(line, type=_Header).tensors:
            shape = tuple(
                size if step else min(size, 1) for size, step in zip(listed.shape, listed.stride, strict=True)
            )
            length = math.prod(shape) * ITEM_BYTES[listed.dtype]
            if listed.at + length > len(data):
                raise ValueError("it is cut short")
            arrays.append(Array(listed.dtype, shape, data[listed.at : listed.at + length]))
    except (msgspec.DecodeError, KeyError, ValueError) as error:
        raise UsageError(f"the file of saved inputs cannot be read: {error}") from None
    return arrays


def file_of(op: str, arrays: Sequence[Array]) -> tuple[bytes, list[int]]:
    """Return the bytes of a file that holds these arrays, and each array's offset after the header line."""
    starts = list(itertools.accumulate((len(array.data) for array in arrays), initial=0))[:-1]
    listed = [
        _Listed(array.dtype, [*array.shape], [math.prod(array.shape[n + 1 :]) for n in range(len(array.shape))], at)
        for array, at in zip(arrays, starts, strict=True)
    ]
    return b"".join([msgspec.json.encode(_Header(op, listed)), b"\n", *(array.data for array in arrays)]), starts
