"""The reference formula for each kind of op, and how one is chosen for a call."""

import contextlib
import functools
import re
from typing import Any, Callable

import torch

from .attention_formulas import attention_formula
from .factory_formulas import factory_formula
from .formula import Formula, Windows, labels_of
from .optimizer_formulas import FUSED_STEP, fused_step_formula
from .schema import Named, OpSchema, any_of, has_tag, schema_of
from .tensors import leaves, tensors_in

_SUPERLINEAR = any_of(r""".*(linalg|conv|dist|einsum|tensordot|mm|matmul|rnn|lstm|gru|attention|linear).*
    .*(transformer|solve|cholesky|inverse|svd|det|qr|ctc|inner|matrix|isin).*""")
_POINTWISE = any_of(r"""_to_copy to type_as copy clone contiguous fill zero masked_fill .*_like floor_divide
    _foreach_(?!norm|max$|powsum|mm).* complex polar
    (gelu|silu|mish|elu|leaky_relu|hard[a-z]+|softplus|threshold|log_sigmoid|native_dropout)(_backward)?""")
_ALONG_DIM = any_of(r"""_?(safe_|log_)?softmax(_backward_data)? (nan)?(sum|mean|median) prod a?(max|min) aminmax any
    all (var|std)(_mean)? (linalg_vector_)?norm logsumexp (log)?cum[a-z]+ arg(max|min|sort) sort topk kthvalue cat
    flip roll gather index_select glu _fft_(r2c|c2c)""")
_ATTENTION = any_of("_?scaled_dot_product_((flash|efficient|cudnn)_)?attention(_for_cpu)?(_backward)?")
_NORM = any_of(
    "(native_|_fused_)?(layer|rms|group)_norm _?(native_|cudnn_|miopen_)?batch_norm(_legit.*|_.*update)?"
)
# The axes of each tensor argument, and then of the result. `*` is any leading axes. A capital is never cut,
# nor is `-`, which is all the other axes. K is summed over.
_PATTERNS = (
    (any_of("b?mm matmul"), "*mK *Kn *mn"),
    (any_of("addmm baddbmm _addmm_activation"), "*mn *mK *Kn *mn"),
    (any_of("linear"), "*K nK n *n"),
    (any_of("mv"), "mK K m"),
    (any_of("embedding"), "Vd * *d"),
    (any_of("grid_sampler(_.d)?"), "bc- b- bc-"),
)


def _by_torch(op: OpSchema, index: int, by_twin: bool, a: Named) -> Any:
    """Compute a result by calling the op itself.

    If the CPU is under test (`by_twin`), use the op's `out=` overload where it has one, as a different code path.
    """
    if "output_mask" in a:
        a["output_mask"] = [place == index for place in range(len(a["output_mask"]))]
    if "input_size" in a and "upsample" in op.name:
        a["input_size"] = [*a["grad_output"].shape[:2], *a["input_size"][2:]]
    result = op.call(a)
    found = tensors_in([a[name] for name in op.written]) if result is None else leaves(result)
    packet = op.func.overloadpacket
    for twin in (schema_of(getattr(packet, name)) for name in packet.overloads() if by_twin and not op.written):
        if len(twin.outs) == len(found) and twin.types == op.types:
            with contextlib.suppress(RuntimeError, TypeError, AttributeError):
                outs = {name: torch.zeros_like(t) for name, t in zip(twin.outs, found)}
                return leaves(op.call(a, twin.func, **outs))[index]
    return found[index]


def _norm(op: OpSchema, a: Named) -> Formula:
    rank, centred = a["input"].dim(), "rms" not in op.name
    eps = next((a[name] for name in ("eps", "epsilon") if a.get(name) is not None), 2**-23)
    running = "batch" in op.name and not a.get("training", "with_update" in op.name)
    if "normalized_shape" in a:
        pattern, factors = "*" + "X" * len(a["normalized_shape"]), "-"
    elif "batch" in op.name:
        pattern, factors = "bc*" if running else "Bc-", "c-"
    else:
        groups = a.get("group") or a["num_groups"]
        pattern, factors, a["input"] = "bg-", "g-", a["input"].unflatten(1, (groups, -1))
    vectors = [name for name in ("weight", "bias", "running_mean", "running_var") if a.get(name) is not None]
    for name in vectors if factors != "-" else ():
        a[name] = a[name].reshape(*a["input"].shape[1 : a["input"].dim() - rank + 2], *[1] * (rank - 2))
    axes = [axis for axis, label in enumerate(labels_of(pattern, a["input"].dim())) if label.isupper()]

    def compute(a: Named) -> Any:
        if centred and not running and all(a["input"].size(axis) == 1 for axis in axes):
            raise ValueError("the result for a single value is all rounding")
        x = a["input"] - (a["running_mean"] if running else a["input"].mean(axes, True) if centred else 0)
        x = x * ((a["running_var"] if running else (x * x).mean(axes, True)) + eps).rsqrt()
        return x * (a["weight"] if "weight" in vectors else 1) + (a["bias"] if "bias" in vectors else 0)

    return Formula(compute, {"input": pattern, **dict.fromkeys(vectors, factors)}, pattern)


def _batch_norm_backward(a: Named, index: int) -> Formula:
    def compute(a: Named) -> Any:
        grad, invstd = a.get("grad_out", a.get("grad_output")), a.get("save_invstd", a.get("save_var"))
        stats = a["running_mean"], a["running_var"], a["save_mean"], invstd
        mode = a.get("train", a.get("update", True)), a.get("eps", a.get("epsilon"))
        return torch.ops.aten.native_batch_norm_backward(grad, a["input"], a["weight"], *stats, *mode, [True] * 3)

    axes = {name: "Bc-" if name.startswith(("grad", "input")) else "c" for name in a if "eserve" not in name}
    return Formula(lambda a: compute(a)[index], axes, "c" if index else "Bc-")


def _convolution(op: OpSchema, a: Named, index: int, got: Any, by_torch: Callable[[Named], Any]) -> Formula:
    weight, transposed = a["weight"], a.get("transposed", "transpose" in op.name)
    smaller = a["input"] if transposed else a.get("grad_output", got)
    products = smaller.numel() * weight[0].numel() * max(1, 32 * a["groups"] / weight.size(0))
    i, o = ("i", "o") if a["groups"] == 1 else ("I", "O")
    weights = i + o + "-" if transposed else o + i + "-"
    if "backward" in op.name:
        axes = {"grad_output": f"b{o}-", "input": f"b{i}-", "weight": weights}
        if index == 2:
            return Formula(
                lambda a: a["grad_output"].transpose(0, 1).flatten(1).sum(1), {"grad_output": "bo-"}, "o"
            )
        return Formula(by_torch, axes, weights if index else f"b{i}-", products)
    axes = {"input": "b-", "weight": weights, "bias": o}
    if got.dim() != weight.dim():  # it has no batch
        return Formula(by_torch, {}, products=products)
    if transposed or isinstance(a["padding"], str):
        return Formula(by_torch, axes, f"b{o}-", products)
    plane = "uvw"[: weight.dim() - 2]
    stride, padding, dilation = ((list(a[name]) * 3)[: len(plane)] for name in ("stride", "padding", "dilation"))

    def crop(a: Named, windows: Windows) -> Named:
        """Keep the part of the input that a tile of the result sees, and the zeros around it."""
        x, zeros = a["input"], []
        for n, label in enumerate(plane):
            tile, size = windows.get(label, slice(0, got.size(n + 2))), x.size(n + 2)
            low = tile.start * stride[n] - padding[n]
            high = (tile.stop - 1) * stride[n] - padding[n] + dilation[n] * (weight.size(n + 2) - 1) + 1
            x = x[(slice(None),) * (n + 2) + (slice(max(low, 0), max(high, 0)),)]
            zeros += [max(0, high - max(size, low)), max(0, min(high, 0) - low)]
        return {**a, "input": x, "zeros": zeros[::-1]}

    def compute(a: Named) -> Any:
        x, none = torch.nn.functional.pad(a["input"], a["zeros"]), [0] * len(plane)
        window = stride, none, dilation, False, none, a["groups"]
        return torch._convolution(x, a["weight"], a["bias"], *window, False, False, False, False)

    return Formula(compute, axes, f"b{o}{plane}", products, crop)


def formula_of(op: OpSchema, a: Named, index: int, got: Any, on_cpu: bool) -> Formula:
    """Return the formula for result number `index` of this call. It may change the arguments in `a` to suit."""
    name, by_torch = op.name, functools.partial(_by_torch, op, index, on_cpu)
    slots = [slot for slot, kind in op.types.items() if "Tensor" in kind]
    rank = max((t.dim() for t in tensors_in([a[slot] for slot in slots])), default=0)

    def alike(pattern: str, result: str = "") -> Formula:
        return Formula(by_torch, dict.fromkeys(slots, pattern), result or pattern)

    if _ATTENTION(name):
        return attention_formula(op, a, index)
    if FUSED_STEP(name):
        return fused_step_formula(op, a, index)
    if factory := factory_formula(op, a, got, by_torch):
        return factory
    if _NORM(name):
        return _norm(op, a)
    if name.endswith("batch_norm_backward"):
        return _batch_norm_backward(a, index)
    if re.fullmatch(r"_?convolution(_backward)?|conv(_transpose)?.d", name):
        return _convolution(op, a, index, got, by_torch)
    if "normalized_shape" in a and index == 0:
        rows = dict.fromkeys(("grad_out", "input", "mean", "rstd"), "*" + "X" * len(a["normalized_shape"]))
        return Formula(by_torch, rows, rows["input"])
    if has_tag(op, "pointwise") or _POINTWISE(name) or (name == "where" and "self" in a):
        return alike("*")
    if _ALONG_DIM(name):
        dims = [d % max(rank, 1) for d in leaves(a.get("dim", a.get("dims"))) if d is not None] or range(rank)
        pattern = "".join("X" if axis in dims else chr(ord("a") + axis) for axis in range(rank))
        formula = alike(pattern, pattern if got.dim() == rank else pattern.replace("X", "") or "-")
        return formula._replace(axes={**formula.axes, "index": "-"}) if name == "index_select" else formula
    planes = re.search(r"(?:pad|pool|upsample)\D*(\d)d", name)
    if planes or "pad" in a:
        return alike("*" + "X" * (int(planes[1]) if planes else len(a["pad"]) // 2))
    for matches, patterns in _PATTERNS:
        if matches(name) and (name != "matmul" or min(a["self"].dim(), a["other"].dim()) > 1):
            *axes, result = patterns.split()
            summed = [a[slot].size(-1) for slot, pattern in zip(slots, axes) if pattern.endswith("K")]
            return Formula(by_torch, dict(zip(slots, axes)), result, got.numel() * max(summed, default=0))
    values = sum(t.numel() for t in tensors_in(list(a.values())))
    products = values**1.5 if _SUPERLINEAR(name) else 0
    return Formula(functools.partial(_by_torch, op, index, False), {}, products=products)
