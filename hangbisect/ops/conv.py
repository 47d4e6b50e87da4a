import functools
import math

from hangbisect.case import Case
from hangbisect.errors import UsageError
from hangbisect.ops import spec
from hangbisect.ops.shapes import parse_shape, parse_size
from hangbisect.ops.source import random
from hangbisect.ops.spec import Body, Dim, Op, Param, Reference, Scene

_WINDOW = ("kernel", "stride", "padding", "dilation")


def _pair(text: str, least: int = 1) -> str:
    sizes = parse_shape(text, least=least)
    if len(sizes) > 2:
        raise UsageError(f"{text!r} is neither one size nor HxW")
    return f"{sizes[0]}x{sizes[-1]}"


def _window(case: Case) -> list[tuple[int, ...]]:
    return [parse_shape(CONV.param(case, name), least=0) for name in _WINDOW]


def _shapes(case: Case) -> list[tuple[int, ...]]:
    """The input's, the weight's and the result's."""
    batch, channels, out, *image = (case.dims[d] for d in ("batch", "channels", "out_channels", "height", "width"))
    window = _window(case)
    sides = [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in zip(image, *window, strict=True)]
    weight = (out, channels // CONV.param(case, "groups"), *window[0])
    return [(batch, channels, *image), weight, (batch, out, *sides)]


def _body(case: Case, scene: Scene) -> Body:
    image, weight, (batch, out, height, width) = _shapes(case)
    kernel, stride, padding, dilation = _window(case)
    groups, fan_in = CONV.param(case, "groups"), math.prod(weight[1:])
    order = (0, 2, 3, 1) if case.choices["layout"] == "channels-last" else ()
    bias = case.choices["bias"] == "on"
    alloc = [
        f"x = {random(case, scene, image, order=order)}",
        f"w = {random(case, scene, weight, order=order, fan_in=fan_in if scene.check else 1)}",
        *([f"b = {random(case, scene, (out,))}"] if bias else []),
    ]
    inputs = ["x", "w", "b"] if bias else ["x", "w"]
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    plain = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1}
    arguments = inputs + [f"{name}={value}" for name, value in settings.items() if value != plain[name]]
    reach = dilation[0] * (kernel[0] - 1) + 1
    want = [
        f"band = torch.nn.functional.pad(x[some], {(padding[1], padding[1], padding[0], padding[0])})",
        f"band = band[:, :, rows.start * {stride[0]} : (rows.stop - 1) * {stride[0]} + {reach}].double()",
        f"patches = torch.nn.functional.unfold(band, {kernel}, {dilation}, 0, {stride})",
        f"patches, filters = patches.unflatten(1, ({groups}, -1)), w.double().reshape({groups}, -1, {fan_in})",
        f'want = torch.einsum("ngkl,gok->ngol", patches, filters).reshape(len(band), {out}, -1, {width})',
        f"want = want.transpose(1, 2){' + b[:, None]' if bias else ''}",
    ]
    row_values = width * max(out, fan_in * groups)
    tf32 = "torch.backends.cudnn.allow_tf32"
    reference = Reference(inputs, "y.transpose(1, 2)", batch, height, row_values, want, tf32=tf32)
    return Body(alloc, {"op": [f"y = torch.nn.functional.conv2d({', '.join(arguments)})"]}, reference)


def _objection(case: Case) -> str | None:
    groups = CONV.param(case, "groups")
    if case.dims["channels"] % groups or case.dims["out_channels"] % groups:
        return f"the channels are not a multiple of the {groups} groups"
    return "the kernel is larger than the padded image" if min(_shapes(case)[2]) < 1 else None


CONV = Op(
    "conv",
    summary="A 2D convolution, F.conv2d. The shape is the input's.",
    example="8x64x56x56 --backward",
    usage="NxCxHxW",
    shapes=(("batch", "channels", "height", "width"),),
    dims=(Dim("out_channels", "channels", "Channels of the result"),),
    choices=(
        spec.BIAS,
        spec.layout("channels-last", help="How the input and the weight lie in memory"),
        spec.BACKWARD,
    ),
    params=(
        Param("kernel", "3x3", "Kernel size, N or HxW", _pair),
        Param("stride", "1x1", "Stride, N or HxW", _pair),
        Param("padding", "1x1", "Padding, N or HxW", functools.partial(_pair, least=0)),
        Param("dilation", "1x1", "Dilation, N or HxW", _pair),
        Param("groups", 1, "Groups of channels", parse_size),
    ),
    body=_body,
    memory=lambda case: sum(map(math.prod, _shapes(case))) * spec.item_size(case),
    flops=lambda case: 2 * math.prod(_shapes(case)[2]) * math.prod(_shapes(case)[1][1:]),
    objection=_objection,
)
