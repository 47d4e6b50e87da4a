"""The header of a .safetensors file. The weights are never read."""

from pathlib import Path
from typing import Annotated

import msgspec

from hangbisect.errors import UsageError
from hangbisect.inputs.shape_list import OTHER_DTYPE, ShapeList

_LARGEST_HEADER = 100 * 10**6  # the format's own limit
_DTYPES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}


class _Tensor(msgspec.Struct):
    dtype: str
    shape: list[Annotated[int, msgspec.Meta(ge=0)]]


def read(path: Path) -> ShapeList:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= min(_LARGEST_HEADER, path.stat().st_size - 8):
            raise UsageError(
                f"bytes 0 to 8 give a header of {length} bytes, which cannot be: "
                "it is not a safetensors file (a Git LFS pointer?), or it is cut short"
            )
        header = file.read(length)
    shapes = ShapeList(unit="tensor")
    place = "the header"
    try:
        for name, raw in msgspec.json.decode(header, type=dict[str, msgspec.Raw]).items():
            if name != "__metadata__":
                place = f"tensor {name!a:.80}"
                _add(shapes, name, msgspec.json.decode(raw, type=_Tensor))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, UsageError) as error:
        raise UsageError(f"{place}: {error}") from None
    return shapes


def _add(shapes: ShapeList, name: str, tensor: _Tensor) -> None:
    # An 8-bit float is widened before it is multiplied, on the cards that this tool is for.
    dtype = "fp16" if tensor.dtype.startswith("F8") else _DTYPES.get(tensor.dtype)
    if dtype is None:
        shapes.skip(name[:80], OTHER_DTYPE)
    elif 0 in tensor.shape:
        shapes.skip(name[:80], "is empty")
    else:
        shapes.add_weight(name[:80], name, tensor.shape, dtype)
