"""The `conv` op: a convolution of any rank, plain or transposed."""

import functools
import math
from collections.abc import Callable, Mapping

from hangbisect.model.call import Call
from hangbisect.model.case import Case
from hangbisect.model.errors import UsageError
from hangbisect.ops import spec
from hangbisect.ops.building import build_case
from hangbisect.ops.definitions.conv.conv_reference import Shape, reference
from hangbisect.ops.definitions.conv.recorded_convolutions import READERS, ShapeAndOptions
from hangbisect.ops.definitions.conv.window import Window
from hangbisect.ops.families import Family, convolutions
from hangbisect.ops.recorded_tensors import (
    from_arguments,
)
from hangbisect.ops.shapes import parse_shape, parse_size, parse_switch
from hangbisect.ops.source import random
from hangbisect.ops.spec import Body, Dim, Op, Param, ScriptContext

_SIDES = (("length",), ("height", "width"), ("depth", "height", "width"))
# torch's own defaults, which a script leaves out.
_UNSAID = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1}


class PerSide(Param):
    """An option with a size for each spatial dim of the input. A single size applies to all of them."""

    def stored(self, text: str | None, dims: Mapping[str, int]) -> str:
        sizes = [self.default] if text is None else self.parse(text)
        count = len(_sides(dims))
        if len(sizes) not in (1, count):
            raise UsageError(f"it has {len(sizes)} sizes, but the shape is that of a {count}D convolution")
        return "x".join(map(str, sizes if len(sizes) == count else [*sizes] * count))


_from_zero = functools.partial(parse_shape, least=0)
_PER_SIDE = (
    PerSide("kernel", 3, "Kernel size: one, or one for each side, as 1x3x3", parse_shape),
    PerSide("stride", 1, "Stride, likewise", parse_shape),
    PerSide("padding", 1, "Padding, likewise", _from_zero),
    PerSide("dilation", 1, "Dilation, likewise", parse_shape),
    PerSide("output_padding", 0, "Added to one end of a transposed result, likewise", _from_zero),
)


def _sides(dims: Mapping[str, int]) -> tuple[str, ...]:
    return next(sides for sides in reversed(_SIDES) if sides[0] in dims)


def _is_transposed(case: Case) -> bool:
    return bool(OP.param(case, "transposed") == "on")


def _windows(case: Case) -> list[Window]:
    spelled = (case.params.get(p.name) or p.stored(None, case.dims) for p in _PER_SIDE)
    return [
        Window(kernel, stride, padding, dilation, output_padding, _is_transposed(case))
        for kernel, stride, padding, dilation, output_padding in zip(*map(_from_zero, spelled), strict=True)
    ]


def _shapes(case: Case) -> list[Shape]:
    """Return the shapes of the input, the weight and the result."""
    batch, channels, out, *image = (case.dims[d] for d in ("batch", "channels", "out_channels", *_sides(case.dims)))
    windows, groups = _windows(case), OP.param(case, "groups")
    filters = (channels, out // groups) if _is_transposed(case) else (out, channels // groups)
    result = (window.result(size) for window, size in zip(windows, image, strict=True))
    return [(batch, channels, *image), (*filters, *(window.kernel for window in windows)), (batch, out, *result)]


def _body(case: Case, context: ScriptContext) -> Body:
    image, weight, result = shapes = _shapes(case)
    windows, groups = _windows(case), OP.param(case, "groups")
    taps = (math.ceil(w.kernel / w.stride) if w.transposed else w.kernel for w in windows)
    fan_in = image[1] // groups * math.prod(taps)
    order = (0, *range(2, len(image)), 1) if case.choices["layout"] == "channels-last" else ()
    bias = case.choices["bias"] == "on"
    alloc = [
        f"x = {random(case, context, image, order=order)}",
        f"w = {random(case, context, weight, order=order, fan_in=fan_in if context.check else 1)}",
        *([f"b = {random(case, context, (result[1],))}"] if bias else []),
    ]
    inputs = ["x", "w", "b"] if bias else ["x", "w"]
    settings = {name: tuple(getattr(window, name) for window in windows) for name in _UNSAID}
    arguments = [
        *inputs,
        *(f"{name}={sizes}" for name, sizes in settings.items() if set(sizes) != {_UNSAID[name]}),
        *([f"groups={groups}"] if groups > 1 else []),
    ]
    function = f"{'conv_transpose' if _is_transposed(case) else 'conv'}{len(windows)}d"
    call = f"y = torch.nn.functional.{function}({', '.join(arguments)})"
    return Body(alloc, {"op": [call]}, reference(inputs, shapes, windows, groups))


def _flops(case: Case) -> int:
    image, weight, result = _shapes(case)
    return 2 * math.prod(image if _is_transposed(case) else result) * math.prod(weight[1:])


def _floors(case: Case) -> dict[str, int]:
    """Return the least sizes that the groups and the kernel allow."""
    sides = {side: window.least_size for side, window in zip(_sides(case.dims), _windows(case), strict=True)}
    return dict.fromkeys(("channels", "out_channels"), OP.param(case, "groups")) | sides


def _objection(case: Case) -> str | None:
    groups, windows = OP.param(case, "groups"), _windows(case)
    if case.dims["channels"] % groups or case.dims["out_channels"] % groups:
        return f"the channels are not a multiple of the {groups} groups"
    if any(w.output_padding and not w.transposed for w in windows):
        return "only a transposed convolution has output_padding"
    if any(w.output_padding >= max(w.stride, w.dilation) for w in windows):
        return "output_padding must be less than the stride or the dilation"
    if any(w.result(case.dims[side]) < 1 for side, w in zip(_sides(case.dims), windows, strict=True)):
        return (
            "the padding leaves no result" if _is_transposed(case) else "the kernel is larger than the padded image"
        )
    return None


def _recogniser(read: Callable[..., ShapeAndOptions]) -> Callable[[Call], Case]:
    return from_arguments(lambda *args, **kwargs: build_case(OP, *read(*args, **kwargs)))


def _family(case: Case) -> Family:
    return convolutions(["batch", "channels", *_sides(case.dims)], "out_channels", OP.param(case, "groups"))


OP = Op(
    "conv",
    summary="A convolution in 1D, 2D or 3D, plain or transposed. The shape is the input's.",
    example="8x64x56x56 --backward",
    usage="NxCxL|NxCxHxW|NxCxDxHxW",
    shapes=tuple(("batch", "channels", *sides) for sides in _SIDES),
    dims=(Dim("out_channels", "channels", "Channels of the result"),),
    choices=(
        spec.BIAS,
        spec.layout("channels-last", help="How the input and the weight lie in memory"),
        spec.BACKWARD,
    ),
    params=(
        *_PER_SIDE,
        Param("groups", 1, "Groups of channels", parse_size),
        Param("transposed", "off", "A transposed convolution", parse_switch),
    ),
    body=_body,
    memory=lambda case: sum(map(math.prod, _shapes(case))) * spec.item_size(case),
    flops=_flops,
    objection=_objection,
    floors=_floors,
    rocm_library="MIOpen",
    recognisers={name: _recogniser(read) for name, read in READERS.items()},
    family=_family,
)
