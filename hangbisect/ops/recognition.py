"""A recorded op as one of our own, so that it has that op's axes.

Ours has to be the same op on tensors that lie in memory in the same way. Any other is replayed as recorded.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hangbisect.model.call import Call
from hangbisect.model.case import Case
from hangbisect.model.errors import UsageError
from hangbisect.ops.catalogue import build
from hangbisect.ops.matmul import LAYOUTS
from hangbisect.ops.shapes import find_dtype

Tensor = dict[str, Any]

_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
# Each one's backend, and its arguments after q, k and v.
_ATTENTION = {
    "_scaled_dot_product_flash_attention": ("flash", "dropout_p is_causal return_debug_mask"),
    "_scaled_dot_product_flash_attention_for_cpu": ("flash", "dropout_p is_causal"),
    "_scaled_dot_product_efficient_attention": ("efficient", "attn_bias compute_log_sumexp dropout_p is_causal"),
    "_scaled_dot_product_cudnn_attention": (
        "cudnn",
        "attn_bias compute_log_sumexp dropout_p is_causal return_debug_mask",
    ),
    "scaled_dot_product_attention": (None, "attn_mask dropout_p is_causal"),
}


def as_known(call: Call) -> Case | None:
    namespace, name, *_ = [*call.op.split("."), ""]
    if namespace != "aten" or call.args is None or call.op.endswith("out"):
        return None
    try:
        if name in _ATTENTION:
            return _attention(call, *_ATTENTION[name])
        return _READERS[name](*call.args, **call.kwargs) if name in _READERS else None
    except (UsageError, TypeError, ValueError, KeyError, IndexError):
        return None  # it has arguments that our op does not


def _require(same_as_ours: object) -> None:
    if not same_as_ours:
        raise ValueError


def _dtype(*tensors: Tensor | None) -> str:
    """Of tensors that have to share it, and their device."""
    ((dtype, _),) = {(tensor["dtype"], tensor["device"]) for tensor in tensors if tensor}
    return find_dtype(dtype) or dtype


def _is_dense(tensor: Tensor, order: Sequence[int] = ()) -> bool:
    """Whether its axes lie in memory in this order, outermost first, with no gap and no broadcast."""
    extent = 1
    for axis in reversed(order or range(len(tensor["shape"]))):
        if tensor["shape"][axis] > 1 and tensor["stride"][axis] != extent:
            return False
        extent *= tensor["shape"][axis]
    return True


def _layout(other: str, order: Sequence[int], *tensors: Tensor) -> str:
    """`contiguous`, or the `other` layout, whose axes lie in `order`."""
    if all(map(_is_dense, tensors)):
        return "contiguous"
    _require(all(_is_dense(tensor, order) for tensor in tensors))
    return other


def _last_two_swapped(tensor: Tensor) -> list[int]:
    *outer, rows, cols = range(len(tensor["shape"]))
    return [*outer, cols, rows]


def _is_flipped(matrix: Tensor) -> bool:
    _require(_is_dense(matrix) or _is_dense(matrix, _last_two_swapped(matrix)))
    return bool(matrix["stride"][-2] < matrix["stride"][-1])


def _has_bias(bias: Tensor | None, size: int) -> bool:
    _require(bias is None or (bias["shape"] == [size] and _is_dense(bias)))
    return bias is not None


def _linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Case:
    *batch, tokens, width = x["shape"]
    _require(w["shape"][1:] == [width] and _is_dense(x))
    options = {
        "batch": math.prod(batch),
        "tokens": tokens,
        "dtype": _dtype(x, w, bias),
        "bias": _has_bias(bias, w["shape"][0]),
        "layout": _layout("transposed", (1, 0), w),
    }
    return build("linear", w["shape"], options)


def _transposed(matrix: Tensor) -> Tensor:
    return matrix | {"shape": matrix["shape"][::-1], "stride": matrix["stride"][::-1]}


def _matmul(a: Tensor, b: Tensor) -> Case:
    *batch, m, k = a["shape"]
    if len(b["shape"]) == 2 and _is_dense(a) and (batch or _is_flipped(b)):
        return _linear(a, _transposed(b))
    _require(b["shape"][:-1] == [*batch, k])
    options = {"dtype": _dtype(a, b), "layout": LAYOUTS[_is_flipped(a), _is_flipped(b)]}
    return build("matmul", (math.prod(batch), m, b["shape"][-1], k), options)


def _product(rank: int, a: Tensor, b: Tensor) -> Case:
    _require(len(a["shape"]) == len(b["shape"]) == rank)
    return _matmul(a, b)


def _addmm(bias: Tensor, x: Tensor, second: Tensor) -> Case:
    _require(len(x["shape"]) == 2)
    return _linear(x, _transposed(second), bias)


def _conv(x: Tensor, w: Tensor, bias: Tensor | None, /, groups: int, **options: Any) -> Case:
    first, second, *kernel = w["shape"]
    channels, out = (first, second * groups) if options.get("transposed") else (second * groups, first)
    _require(len(x["shape"]) == len(w["shape"]) and x["shape"][1] == channels)
    # If either is channels-last, torch lays the other out so too before it convolves.
    layouts = {_layout("channels-last", (0, *range(2, len(x["shape"])), 1), tensor) for tensor in (x, w)}
    own = {
        "kernel": kernel,
        "out_channels": out,
        "groups": groups,
        "dtype": _dtype(x, w, bias),
        "bias": _has_bias(bias, out),
        "layout": "channels-last" if "channels-last" in layouts else "contiguous",
    }
    return build("conv", x["shape"], own | options)


def _in_order(*names: str, sides: int | None = None, **fixed: Any) -> Callable[..., Case]:
    """The reader of a convolution that has these arguments after its input, weight and bias."""

    def read(x: Tensor, w: Tensor, bias: Tensor | None = None, *rest: Any) -> Case:
        _require(sides in (None, len(w["shape"]) - 2))
        return _conv(x, w, bias, **({"padding": 0, "groups": 1} | fixed | dict(zip(names, rest, strict=False))))

    return read


_GENERAL = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_PLAIN = ("stride", "padding", "dilation", "groups")
_TRANSPOSED = ("stride", "padding", "output_padding", "groups", "dilation")


def _convolution_backward(_gradient: Tensor, x: Tensor, w: Tensor, _bias_sizes: Any, *rest: Any) -> Case:
    """Ours runs the forward pass first, and takes the gradients of both the input and the weight."""
    *settings, (_, _, of_bias) = rest
    options = dict(zip(_GENERAL, settings, strict=True))
    return _conv(x, w, None, **options, backward=True, bias=of_bias)


def _softmax(x: Tensor, axis: int, widen: Any = None) -> Case:
    _require(axis in (-1, len(x["shape"]) - 1) and not widen)
    layout = "contiguous" if _is_dense(x) else _layout("transposed", _last_two_swapped(x), x)
    return build("softmax", x["shape"], {"dtype": _dtype(x), "layout": layout})


def _attention(call: Call, backend: str | None, further: str) -> Case:
    q, k, v, *rest = call.args or []
    given = dict(zip(further.split(), rest, strict=False)) | call.kwargs
    batch, heads, _, width = q["shape"]
    _require(k["shape"] == v["shape"] == [batch, heads, k["shape"][2], width])
    _require(given.get("scale") is None or math.isclose(given["scale"] ** 2 * width, 1, rel_tol=1e-6))
    # With as many heads for the keys as for the queries, enable_gqa changes nothing.
    _require({name for name in given if given[name]} <= {"is_causal", "scale", "enable_gqa", "compute_log_sumexp"})
    options = {
        "kv": k["shape"][2],
        "dtype": _dtype(q, k, v),
        "backend": backend or (call.backends[0] if len(call.backends) == 1 else "auto"),
        "causal": bool(given.get("is_causal")),
        "layout": _layout("transposed", (0, 2, 1, 3), q, k, v),
    }
    return build("attention", q["shape"], options)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Case:
    _require(not non_blocking and all(target[key] == source[key] for key in ("shape", "dtype")))
    _require(_is_dense(source) and _is_dense(target))
    places = tuple(tensor["device"].partition(":")[0] for tensor in (source, target))
    direction = {("cpu", "cuda"): "h2d", ("cuda", "cpu"): "d2h"}[places]
    size = math.prod(source["shape"]) * _BYTES[source["dtype"]]
    return build("memcpy", size, {"dtype": _dtype(source), "direction": direction})


def _to_copy(source: Tensor, device: Tensor, dtype: Mapping[str, str] | None = None, **others: Any) -> Case:
    plain = (None, False, {"torch": "strided"}, {"torch": "preserve_format"}, {"torch": "contiguous_format"})
    _require(all(value in plain for value in others.values()))
    return _copy(source | device | {"dtype": dtype["torch"] if dtype else source["dtype"]}, source)


# Under inference_mode the dispatcher shows an op before it is decomposed, so both forms are here.
_READERS: dict[str, Callable[..., Case]] = {
    "linear": _linear,
    "addmm": _addmm,
    "mm": functools.partial(_product, 2),
    "bmm": functools.partial(_product, 3),
    "matmul": _matmul,
    **{f"conv{n}d": _in_order(*_PLAIN, sides=n) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": _in_order(*_TRANSPOSED, sides=n, transposed=True) for n in (1, 2, 3)},
    "convolution": _in_order(*_GENERAL),
    "_convolution": _in_order(*_GENERAL),
    "convolution_backward": _convolution_backward,
    "softmax": _softmax,
    "_softmax": _softmax,
    "copy_": _copy,
    "_to_copy": _to_copy,
}
