"""A recorded op as one of our own, where it is one, so that it has that op's axes."""

import math
from collections.abc import Callable
from typing import Any

from hangbisect.case import Case
from hangbisect.errors import UsageError
from hangbisect.ops.catalogue import build
from hangbisect.ops.matmul import LAYOUTS
from hangbisect.ops.shapes import find_dtype
from hangbisect.trace.record import Call

Tensor = dict[str, Any]

_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_ATTENTION = {
    "_scaled_dot_product_flash_attention": ("flash", "dropout_p is_causal"),
    "_scaled_dot_product_flash_attention_for_cpu": ("flash", "dropout_p is_causal"),
    "_scaled_dot_product_efficient_attention": ("efficient", "attn_mask logsumexp dropout_p is_causal"),
    "_scaled_dot_product_cudnn_attention": ("cudnn", "attn_mask logsumexp dropout_p is_causal"),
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
        return None  # other arguments than our op has, such as a 3D convolution's


def _dtype(*tensors: Tensor) -> str:
    (dtype,) = {tensor["dtype"] for tensor in tensors}
    return find_dtype(dtype) or dtype


def _flipped(matrix: Tensor) -> bool:
    return bool(matrix["stride"][-2] < matrix["stride"][-1])


def _linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Case:
    shape: list[int] = [1, 1, *x["shape"]]
    *batch, tokens, width = shape
    if width != w["shape"][1]:
        raise ValueError
    options = {"batch": math.prod(batch), "tokens": tokens, "dtype": _dtype(x, w), "bias": bias is not None}
    return build("linear", w["shape"], options | {"layout": "transposed" if _flipped(w) else "contiguous"})


def _transposed(matrix: Tensor) -> Tensor:
    return matrix | {"shape": matrix["shape"][::-1], "stride": matrix["stride"][::-1]}


def _addmm(bias: Tensor, x: Tensor, second: Tensor) -> Case | None:
    return _linear(x, _transposed(second), bias) if bias["shape"] == second["shape"][1:] else None


def _matmul(a: Tensor, b: Tensor) -> Case | None:
    *batch, m, k = a["shape"]
    if len(b["shape"]) == 2 and not _flipped(a) and (batch or _flipped(b)):
        return _linear(a, _transposed(b))
    if b["shape"][:-1] != [*batch, k]:
        return None
    options = {"dtype": _dtype(a, b), "layout": LAYOUTS[_flipped(a), _flipped(b)]}
    return build("matmul", (math.prod(batch), m, b["shape"][-1], k), options)


def _conv2d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: Any = (1,),
    padding: Any = (0,),
    dilation: Any = (1,),
    groups: int = 1,
    backward: bool = False,
) -> Case:
    window = {"kernel": w["shape"][2:], "stride": stride, "padding": padding, "dilation": dilation}
    options = {
        **{name: "x".join(map(str, sizes)) for name, sizes in window.items()},
        "out_channels": w["shape"][0],
        "groups": groups,
        "dtype": _dtype(x, w),
        "bias": bias is not None,
        "backward": backward,
        "layout": "channels-last" if x["stride"][1] < x["stride"][3] else "contiguous",
    }
    return build("conv", x["shape"], options)


def _convolution(*args: Any, backward: bool = False) -> Case | None:
    x, w, bias, stride, padding, dilation, transposed, _, groups = args[:9]
    return None if transposed else _conv2d(x, w, bias, stride, padding, dilation, groups, backward)


def _softmax(x: Tensor, axis: int, widen: Any = None) -> Case | None:
    last = axis % len(x["shape"]) == len(x["shape"]) - 1
    return build("softmax", x["shape"], {"dtype": _dtype(x)}) if last and not widen else None


def _attention(call: Call, backend: str | None, further: str) -> Case | None:
    q, k, v, *rest = call.args or []
    given = dict(zip(further.split(), rest, strict=False)) | call.kwargs
    alike = k["shape"] == v["shape"] and all(q["shape"][n] == k["shape"][n] for n in (0, 1, 3))
    if given.get("attn_mask") or given.get("dropout_p") or not alike:
        return None
    options = {
        "kv": k["shape"][2],
        "dtype": _dtype(q, k, v),
        "backend": backend or (call.backends[0] if len(call.backends) == 1 else "auto"),
        "causal": bool(given.get("is_causal")),
        "layout": "transposed" if q["stride"][1] < q["stride"][2] and q["shape"][1] > 1 else "contiguous",
    }
    return build("attention", q["shape"], options)


def _copy(target: Tensor, source: Tensor, *_: Any) -> Case | None:
    sides = ["h" if tensor["device"] == "cpu" else "d" for tensor in (source, target)]
    if sides[0] == sides[1]:
        return None
    size = math.prod(source["shape"]) * _BYTES[source["dtype"]]
    return build("memcpy", size, {"dtype": _dtype(source, target), "direction": "2".join(sides)})


def _to_copy(source: Tensor, device: Tensor, dtype: Tensor | None = None, **_: Any) -> Case | None:
    return _copy({"dtype": dtype["torch"] if dtype else source["dtype"], **device}, source)


# Under inference_mode the dispatcher shows an op before it is decomposed, so both forms are here.
_READERS: dict[str, Callable[..., Case | None]] = {
    "linear": _linear,
    "addmm": _addmm,
    "mm": _matmul,
    "bmm": _matmul,
    "matmul": _matmul,
    "conv2d": _conv2d,
    "convolution": _convolution,
    "_convolution": _convolution,
    "convolution_backward": lambda _, *args: _convolution(*args, backward=True),
    "softmax": _softmax,
    "_softmax": _softmax,
    "copy_": _copy,
    "_to_copy": _to_copy,
}
