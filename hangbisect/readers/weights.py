"""Turns a weight's name and shape into the linear or convolution case that would use it."""

import re
from collections.abc import Sequence
from dataclasses import replace

from hangbisect.readers.reader_types import Reading, Skipped, Wanted

# Input sizes by the number of spatial dims, since neither a weight nor a printed layer gives its input's size.
_INPUT_SIDES = {1: (1024,), 2: (64, 64), 3: (8, 32, 32)}
_LARGEST_KERNEL = 32
# The name endings of a model's tensors that have two dims or more, but are not weights.
_NO_WEIGHT = re.compile(
    r"(?:^|[._/])(?:bias|bias_table|gamma|beta|alpha|scales|scale_inv|(?:weight|input)_scale|qzeros|mask|ids|index"
    r"|shift_table|modulation|tokens?|pos_embed|position(?:al)?_embeddings?|rel_pos_[hw]|A_log|weight_g|original0)$"
)
_EMBEDDING = re.compile(r"(?:embed(?:dings?|_tokens|_positions)?|embd|wte|wpe|shared|attention_bias)\.weight$")
_UNSAID = "is a weight, which gives no stride, groups or transposition, so it runs with none"


def conv_input(channels: int, reaches: Sequence[int]) -> tuple[int, ...]:
    """Return an input shape for a convolution whose kernel spans `reaches` along its sides."""
    return (1, channels, *map(max, _INPUT_SIDES[len(reaches)], reaches))


def read_weight(name: str, shape: Sequence[int], dtype: str | None) -> Reading:
    if len(shape) < 2:
        return Skipped("has fewer than two dims")
    out, width, *kernel = shape
    fits_a_kernel = max(kernel, default=1) <= _LARGEST_KERNEL or "conv" in name.lower()
    if _NO_WEIGHT.search(name) or len(kernel) not in (0, *_INPUT_SIDES) or not fits_a_kernel:
        return Skipped("is not the weight of a linear or a convolution")
    if not kernel:
        remarks = {"embedding": "is an embedding, which runs as a linear"} if _EMBEDDING.search(name) else {}
        return Wanted("linear", (out, width), {"dtype": dtype, "bias": True, "layout": "contiguous"}, name, remarks)
    options = {
        "dtype": dtype,
        "out_channels": out,
        "kernel": tuple(kernel),
        "padding": tuple(k // 2 for k in kernel),
    }
    return Wanted("conv", conv_input(width, kernel), options, name, {"weight": _UNSAID})


def read_narrow_weight(name: str, shape: Sequence[int]) -> Reading:
    """Read a quantised or 8-bit weight as fp16, to which most cards widen it before they multiply."""
    reading = read_weight(name, shape, "fp16")
    if isinstance(reading, Skipped):
        return reading
    return replace(reading, remarks={**reading.remarks, "narrow": "is quantised or 8-bit, and is widened"})
