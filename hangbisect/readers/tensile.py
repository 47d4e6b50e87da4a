"""Works out the matrix product that a rocBLAS or hipBLASLt kernel computes, from its name and its arguments."""

import math
import re
import struct
from collections.abc import Mapping

from hangbisect.readers import blas
from hangbisect.readers.reader_types import OTHER_DTYPE, Reading, Skipped

# C[i, j, k] sums A and B over l, and k is the batch. A matrix whose indices are swapped is transposed.
_NAME = re.compile(r"(?:Custom_)?Cijk_A(?P<a>ilk|lik)C?_B(?P<b>ljk|jlk)C?_(?P<rest>.*)")
# The dtypes of the operands, the result and the sum; or one dtype for all, with H after the B if the sum is in
# fp32.
_TYPES = re.compile(r"(?P<operands>[HBS])(?:(?P<result>[HBS])S_B|(?:_MX)?_?B(?P<wide_sum>H)?_)")
_TYPE_NAMES = {"H": "f16_r", "B": "bf16_r", "S": "f32_r"}
_TILE = re.compile(r"_MT([1-9]\d{0,3})x([1-9]\d{0,3})x")
_SIZES = {"m": "sizefree0", "n": "sizefree1", "batch_count": "sizefree2", "k": "sizesum0"}
_STRIDES = {f"ld{x}": f"stride{x}0" for x in "dcab"} | {f"stride_{x}": f"stride{x}1" for x in "dcab"}
# The last arguments of a kernel compiled from C++, whose code object does not name its arguments.
_UNNAMED = (
    *("alpha", "beta", "strided0", "strided1", "stridec0", "stridec1", "stridea0", "stridea1", "strideb0"),
    *("strideb1", "sizefree0", "sizefree1", "sizefree2", "sizesum0", "stagger", "tiles0", "tiles1"),
)
_NO_SIZES = Skipped("has no sizes that could be read")


def read_kernel(name: str, arguments: Mapping[str, int]) -> Reading | None:
    """Return the matrix product that the kernel computes, or None if it is not a GEMM kernel."""
    kernel = _NAME.fullmatch(name)
    if not kernel:
        return None
    types = _TYPES.match(kernel["rest"])
    if not types:
        return OTHER_DTYPE
    values = _by_position(name, arguments) if "#0" in arguments else _by_name(arguments)
    # Anything but 1 is a group of products, or says that the arguments are elsewhere.
    if values.get("gemm info", 1) != 1 or not all(values.get(size) for size in _SIZES.values()):
        return _NO_SIZES
    fields = {field: str(values[key]) for field, key in (_SIZES | _STRIDES).items() if key in values}
    fields |= {
        "function": "gemm_batched" if "_GB_" in name else "gemm_strided_batched",
        "transA": "T" if kernel["a"] == "lik" else "N",
        "transB": "T" if kernel["b"] == "jlk" else "N",
        "a_type": _TYPE_NAMES[types["operands"]],
        "d_type": _TYPE_NAMES[types["result"] or types["operands"]],
        "bias_vector": "true" if values.get("bias") else "false",
    }
    if types["result"] or types["wide_sum"] or types["operands"] == "S":
        fields |= {scale: _as_float(values[scale]) for scale in ("alpha", "beta") if scale in values}
    else:
        fields["compute_type"] = fields["a_type"]
    return blas.read_product(fields)


def _by_name(arguments: Mapping[str, int]) -> dict[str, int]:
    """Return the arguments under one spelling: rocBLAS packs `strideA0` and `strideA1` into `StridesA`."""
    values = {re.sub("^(size|stride)s", r"\1", name.lower()): value for name, value in arguments.items()}
    for matrix in "abcd":
        if (both := values.get(f"stride{matrix}")) is not None:
            values[f"stride{matrix}1"], values[f"stride{matrix}0"] = divmod(both, 2**32)
    return {"sizesum0": values.get("sizesum", 0), **values}


def _by_position(name: str, arguments: Mapping[str, int]) -> dict[str, int]:
    """Name unnamed arguments by their position.

    Return {} unless the tile counts confirm that the names are right.
    """
    values = dict(zip(reversed(_UNNAMED), reversed(list(arguments.values())), strict=False))
    tile = _TILE.search(name)
    if not tile or len(values) < len(_UNNAMED):
        return {}
    fits = all(math.ceil(values[f"sizefree{n}"] / int(tile[n + 1])) == values[f"tiles{n}"] for n in (0, 1))
    return values if fits else {}


def _as_float(bits: int) -> str:
    (number,) = struct.unpack("<f", struct.pack("<I", bits % 2**32))
    return f"{number:g}"
