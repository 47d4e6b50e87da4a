"""Reads tensor shapes from the header of a .safetensors file. The weights are never read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from hangbisect.model.errors import UsageError
from hangbisect.readers.reader_types import OTHER_DTYPE, Reading, Skipped
from hangbisect.readers.weights import read_narrow_weight, read_weight

_LARGEST_HEADER = 100 * 10**6  # the format's own limit
_DTYPES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}


class _Tensor(msgspec.Struct):
    dtype: str
    shape: list[Annotated[int, msgspec.Meta(ge=0)]]


def tensors(path: Path) -> Iterator[tuple[str, Reading]]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= min(_LARGEST_HEADER, path.stat().st_size - 8):
            raise UsageError(
                f"bytes 0 to 8 give a header of {length} bytes, which cannot be: "
                "it is not a safetensors file (a Git LFS pointer?), or it is cut short"
            )
        header = file.read(length)
    place = "the header"
    try:
        for name, raw in msgspec.json.decode(header, type=dict[str, msgspec.Raw]).items():
            if name != "__metadata__":
                place = f"tensor {name!a:.80}"
                yield name, _read(name, msgspec.json.decode(raw, type=_Tensor))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{place}: {error}") from None


def _read(name: str, tensor: _Tensor) -> Reading:
    if 0 in tensor.shape:
        return Skipped("is empty")
    if tensor.dtype.startswith("F8"):
        return read_narrow_weight(name, tensor.shape)
    return read_weight(name, tensor.shape, _DTYPES[tensor.dtype]) if tensor.dtype in _DTYPES else OTHER_DTYPE
