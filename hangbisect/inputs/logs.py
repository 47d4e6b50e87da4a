"""The command lines that rocBLAS, hipBLASLt and MIOpen log."""

import functools
import re
from typing import Any

from hangbisect.errors import UsageError
from hangbisect.inputs.shape_list import MOST_CASES, OTHER_DTYPE, ShapeList
from hangbisect.ops.matmul import LAYOUTS

_COMMAND = re.compile(r"(?:rocblas-bench|hipblaslt-bench|MIOpenDriver) ")
_BLAS_TYPES = {"f16_r": "fp16", "h": "fp16", "bf16_r": "bf16", "f32_r": "fp32", "s": "fp32"}
_CONV_TYPES = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16"}
_LONGEST_COMMAND = 2000

_Call = tuple[str, tuple[int, ...], dict[str, Any]]


def add_line(shapes: ShapeList, place: str, line: str) -> bool:
    """False for a line that none of these libraries wrote."""
    command = _COMMAND.search(line)
    if not command:
        shapes.skip(place, "is not a logged call")
        return False
    call = _parse(line[command.start() : command.start() + _LONGEST_COMMAND])
    if isinstance(call, str):
        shapes.skip(place, call)
        return True
    try:
        shapes.add(place, "", *call)
    except UsageError:
        if len(shapes.entries) == MOST_CASES:
            raise
        shapes.skip(place, "has sizes that make no case")
    return True


@functools.lru_cache(maxsize=MOST_CASES)
def _parse(command: str) -> _Call | str:
    """The call, or why it is left out."""
    words = command.partition("#")[0].split()
    # Each word's successor. Some options take no value and some values are negative, and neither matters so.
    after = dict(zip(words, [*words[1:], ""], strict=True))
    try:
        return _convolution(after) if words[0] == "MIOpenDriver" else _product(after)
    except (KeyError, ValueError):
        return "is a logged call that is cut short or garbled"


def _product(after: dict[str, str]) -> _Call | str:
    if not after.get("-f", "gemm").startswith(("gemm", "matmul")):
        return "is not a matrix product"
    m, n, k, batch = int(after["-m"]), int(after["-n"]), int(after["-k"]), int(after.get("--batch_count", 1))
    a, b = ((after.get(f"--transpose{side}") or after[f"--trans{side}"]) != "N" for side in "AB")
    dtype = _BLAS_TYPES.get(after.get("--a_type") or after["-r"])
    if dtype is None:
        return OTHER_DTYPE
    # BLAS is column-major, so its A is torch's second matrix, its m torch's columns and its n torch's rows.
    if a and not b and batch == 1:
        return "linear", (m, k), {"tokens": n, "dtype": dtype, "bias": "--bias_vector" in after}
    return "matmul", (batch, n, m, k), {"dtype": dtype, "layout": LAYOUTS[b, a]}


def _convolution(after: dict[str, str]) -> _Call | str:
    kind = after["MIOpenDriver"]
    if not kind.startswith("conv") or after.get("-m") == "trans" or after.get("--spatial_dim", "2") != "2":
        return "is not a plain 2D convolution"
    if kind not in _CONV_TYPES:
        return OTHER_DTYPE
    pairs = {"kernel": ("-y", "-x"), "padding": ("-p", "-q"), "stride": ("-u", "-v"), "dilation": ("-l", "-j")}
    options = {
        "dtype": _CONV_TYPES[kind],
        "out_channels": int(after["-k"]),
        **{name: f"{int(after[h])}x{int(after[w])}" for name, (h, w) in pairs.items()},
        "groups": int(after.get("-g", 1)),
        "bias": False,  # MIOpen's convolution has none: torch adds it afterwards
        "backward": after.get("-F", "1") != "1",
        "layout": "channels-last" if after.get("--in_layout") == "NHWC" else "contiguous",
    }
    return "conv", tuple(int(after[option]) for option in ("-n", "-c", "-H", "-W")), options
