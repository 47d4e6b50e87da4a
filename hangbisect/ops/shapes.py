"""Reads shapes, sizes and dtypes as people type them."""

import math
import re
from decimal import Decimal

from hangbisect.model.errors import UsageError

LARGEST_SIZE = 2**62
SWITCHES = {"on": "on", "true": "on", "yes": "on", "off": "off", "false": "off", "no": "off"}
_UNITS = {"": 1, "b": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_SIZE = re.compile(r"([0-9]{1,30}(?:_[0-9]{3})*(?:\.[0-9]{1,9})?)\s*([a-z]*)")
_EXPRESSION = re.compile(r"(\w+(?:\*\w+){0,7})([-+][0-9]{1,18})?")
_WRAPPED = re.compile(r"(?:torch\.size)?\s*(?:\(\s*\[(.*)\]\s*\)|\((.*)\)|\[(.*)\])")
_DTYPES = {
    "fp32": ("fp32", "float32", "float", "f32"),
    "fp16": ("fp16", "float16", "half", "f16"),
    "bf16": ("bf16", "bfloat16"),
}


def parse_size(text: str, *, in_bytes: bool = False, least: int = 1) -> int:
    """Read a whole number or, with `in_bytes`, a size such as `64MiB`."""
    match = _SIZE.fullmatch(text.strip().lower())
    unit = _UNITS.get(match[2]) if match and (in_bytes or not match[2]) else None
    if not match or unit is None or ("." in match[1] and unit == 1):
        kind = "a size in bytes, KiB, MiB or GiB" if in_bytes else "a whole number"
        raise UsageError(f"{text.strip()!r} is not {kind}{' above 0' if least else ''}")
    size = int(Decimal(match[1]) * unit)
    if not least <= size <= LARGEST_SIZE:
        raise UsageError(f"{text.strip()!r} is out of range: sizes go from {least} to 2^62")
    return size


def parse_shape(text: str, *, in_bytes: bool = False, least: int = 1) -> tuple[int, ...]:
    """Read `3840x2560`, `3840×2560`, `3840,2560`, `(3840, 2560)` or `torch.Size([3840, 2560])`."""
    bare = text.strip().lower()
    if wrapped := _WRAPPED.fullmatch(bare):
        bare = (wrapped[1] or wrapped[2] or wrapped[3] or "").strip().removesuffix(",")
    if "," in bare and re.search("[x×*]", bare):
        raise UsageError(f"shape {text!r} mixes commas with x: write its numbers without separators")
    try:
        return tuple(parse_size(size, in_bytes=in_bytes, least=least) for size in re.split("[x×*,]", bare))
    except UsageError as error:
        raise UsageError(f"shape {text!r}: {error}") from None


def parse_switch(text: str) -> str:
    if (value := SWITCHES.get(text.strip().lower())) is None:
        raise UsageError(f"{text.strip()!r} is neither on nor off")
    return value


def find_dtype(text: str) -> str | None:
    """Return our name for a dtype in any usual spelling, such as `fp16` for `torch.half`, or None."""
    spelling = text.strip().lower().removeprefix("torch.")
    return next((dtype for dtype, spellings in _DTYPES.items() if spelling in spellings), None)


def size_of(size: int | str, dims: dict[str, int]) -> int:
    """Evaluate a number, a dim's name, or an expression such as "d1+64" or "d2*d3". Return -1 if it is invalid."""
    if isinstance(size, int):
        return size
    named = _EXPRESSION.fullmatch(size)
    if not named or not set(named[1].split("*")) <= dims.keys():
        return -1
    return math.prod(dims[dim] for dim in named[1].split("*")) + int(named[2] or 0)


def dim_in(size: int | str) -> str | None:
    """Return the dim in a size expression, such as `d1` for "d1+64", or None for a number."""
    named = _EXPRESSION.fullmatch(size) if isinstance(size, str) else None
    return named[1] if named else None
