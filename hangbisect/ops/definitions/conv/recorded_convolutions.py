"""Recognises recorded calls as convolutions, and gives the shape and options of each as a `conv` case."""

from collections.abc import Callable
from typing import Any

from hangbisect.ops.recorded_tensors import RecordedTensor, has_bias, layout_of, require, shared_dtype

ShapeAndOptions = tuple[list[int], dict[str, Any]]

_GENERAL = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_PLAIN = ("stride", "padding", "dilation", "groups")
_TRANSPOSED = ("stride", "padding", "output_padding", "groups", "dilation")


def _conv(
    x: RecordedTensor, w: RecordedTensor, bias: RecordedTensor | None, /, groups: int, **options: Any
) -> ShapeAndOptions:
    first, second, *kernel = w["shape"]
    channels, out = (first, second * groups) if options.get("transposed") else (second * groups, first)
    require(len(x["shape"]) == len(w["shape"]) and x["shape"][1] == channels)
    # If either tensor is channels-last, torch converts the other too before it convolves.
    layouts = {layout_of("channels-last", (0, *range(2, len(x["shape"])), 1), tensor) for tensor in (x, w)}
    own = {
        "kernel": kernel,
        "out_channels": out,
        "groups": groups,
        "dtype": shared_dtype(x, w, bias),
        "bias": has_bias(bias, out),
        "layout": "channels-last" if "channels-last" in layouts else "contiguous",
    }
    return x["shape"], own | options


def _in_order(*names: str, sides: int | None = None, **fixed: Any) -> Callable[..., ShapeAndOptions]:
    """Return the reader of a convolution that has these arguments after its input, weight and bias."""

    def read(
        x: RecordedTensor, w: RecordedTensor, bias: RecordedTensor | None = None, *rest: Any
    ) -> ShapeAndOptions:
        require(sides in (None, len(w["shape"]) - 2))
        return _conv(x, w, bias, **({"padding": 0, "groups": 1} | fixed | dict(zip(names, rest, strict=False))))

    return read


def _convolution_backward(
    _gradient: RecordedTensor, x: RecordedTensor, w: RecordedTensor, _bias_sizes: Any, *rest: Any
) -> ShapeAndOptions:
    """Read a backward call as a case with `backward` on, which runs both passes and takes every gradient."""
    *settings, (_, _, of_bias) = rest
    options = dict(zip(_GENERAL, settings, strict=True))
    return _conv(x, w, None, **options, backward=True, bias=of_bias)


# Under inference_mode the dispatcher shows an op before it is decomposed, so both forms are here.
READERS: dict[str, Callable[..., ShapeAndOptions]] = {
    **{f"aten.conv{n}d": _in_order(*_PLAIN, sides=n) for n in (1, 2, 3)},
    **{f"aten.conv_transpose{n}d": _in_order(*_TRANSPOSED, sides=n, transposed=True) for n in (1, 2, 3)},
    "aten.convolution": _in_order(*_GENERAL),
    "aten._convolution": _in_order(*_GENERAL),
    "aten.convolution_backward": _convolution_backward,
}
