"""Whether an op's result is right: the same inputs again, in float64 on the CPU, in pieces where they are large.

Call `expect` before the op and `judge` after it. Scripts embed this text, so it imports nothing of hangbisect's.
"""

import contextlib
import functools
import math
import re
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple

import torch as torch

# A value may be off by this share of itself plus a typical value. That is 16 roundings in half precision.
# In fp32 it is the order of summation that matters.
TOLERANCE = {"fp32": 5e-4, "fp16": 0.015625, "bf16": 0.125}
MOST_COPIED = 2**26  # values that an op is about to overwrite. Of more, only pieces are kept
# Work is counted in values, and 32 multiplications count as one. Past _WHOLE, pieces stand for the rest.
_PIECE, _WHOLE, _MOST_IN_A_PIECE, _MOST_RESULTS = 2**19, 2**22, 2**24, 4
_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
FLOATS = {*_NAMES, torch.complex64, torch.complex128}
_DTYPES = {*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_DTYPES.add(getattr(torch, "uint64", torch.int64))  # attention's seed

Named = Dict[str, Any]  # an op's arguments, by their names in its schema
Windows = Dict[str, slice]  # by the label of an axis


def _ops(names: str) -> Callable[[str], Any]:
    return re.compile("|".join(names.split())).fullmatch


_NO_REFERENCE = _ops(r""".*empty.* .*resize.* set as_strided.* view_copy _amp_.* .*flatten_weight nextafter
    nan_to_num .*pin_memory from_file _?print.* _assert.* _cufft.* .*fractional.* _nested.* .*quantize.*
    .*(bag|ctc_loss|rnn).*_backward""")
_IGNORES_SELF = _ops("copy fill zero .*_like new_.* _foreach_(copy|zero) normal uniform random exponential")
# Two right kernels may disagree on these: in a sign, an order, a pivot, a cut-off or an invalid input.
_AMBIGUOUS = _ops(r""".*(eig|eigvals|qr|geqrf|lstsq|pinv|pinverse|matrix_rank|cond) _?cdist.* _euclidean_dist
    (linalg_|_)?(lu|ldl)(_factor.*|_with.*)? .*unique.* mode _?hist.* _fft_c2r fft_(ir|i?h)fft.* istft .*unpool.*
    logspace .*_window soft_margin_loss.* (adaptive_max|multilabel|.*grid_sampler).*backward""")
_WRITES_BY_INDEX = _ops("_?(unsafe_)?index_put(_impl)? index_copy scatter put")
_ORDERS = _ops("arg(max|min|sort) sort topk max min (nan)?median kthvalue cum(max|min)")
# These may add up in the result's own dtype, as atomics do. So do a GPU's scans, and a CPU's norm gradients.
_ADDS_IN_ITS_DTYPE = _ops(r""".*index_(add|reduce|put).* scatter.* put prod col2im .*embedding_(bag|.*backward).*
    .*(pad.d|pool|upsample|unfold).*_backward .*segment_reduce.* bincount trace addbmm""")
_HAS_STAGES = _ops(".*(loss|dist|entropy|transformer|multi_head|linear|rnn|lstm|gru|addbmm|addr|matrix_exp).*")
_SUPERLINEAR = _ops(r""".*(linalg|conv|dist|einsum|tensordot|mm|matmul|rnn|lstm|gru|attention|linear|transformer).*
    .*(solve|cholesky|inverse|svd|det|qr|ctc|inner|matrix|isin).*""")
_POINTWISE = _ops(r"""_to_copy to type_as copy clone contiguous fill zero masked_fill .*_like floor_divide
    _(foreach_(?!norm|max$|powsum|mm)|fused_(adam|sgd|adagrad)).* complex polar
    (gelu|silu|mish|elu|leaky_relu|hard[a-z]+|softplus|threshold|log_sigmoid|native_dropout)(_backward)?""")
_ALONG_DIM = _ops(r"""_?(safe_|log_)?softmax(_backward_data)? (nan)?(sum|mean|median) prod a?(max|min) aminmax any
    all (var|std)(_mean)? (linalg_vector_)?norm logsumexp (log)?cum[a-z]+ arg(max|min|sort) sort topk kthvalue cat
    flip roll gather index_select glu _fft_(r2c|c2c)""")
_ATTENTION = _ops("_?scaled_dot_product_((flash|efficient|cudnn)_)?attention(_for_cpu)?(_backward)?")
_NORM = _ops("(native_|_fused_)?(layer|rms|group)_norm _?(native_|cudnn_|miopen_)?batch_norm(_legit.*|_.*update)?")
# The axes of each tensor argument, and then of the result. `*` is any leading axes. A capital is never cut,
# nor is `-`, which is all the other axes. K is summed over.
_PATTERNS = (
    (_ops("b?mm matmul"), "*mK *Kn *mn"),
    (_ops("addmm baddbmm _addmm_activation"), "*mn *mK *Kn *mn"),
    (_ops("linear"), "*K nK n *n"),
    (_ops("mv"), "mK K m"),
    (_ops("embedding"), "Vd * *d"),
    (_ops("grid_sampler(_.d)?"), "bc- b- bc-"),
)


class Judgement(NamedTuple):
    kind: str  # one of _KINDS. "undefined" is a NaN or an infinity that the reference makes too
    words: str = ""
    fits: Tuple[str, ...] = ()  # the dtypes that would hold an overflow


_KINDS = ("wrong", "overflow", "undefined", "right", "unchecked")


def leaves(value: Any) -> List[Any]:
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, (list, tuple)) else [value]


def tensors_in(value: Any) -> List[Any]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def is_plain(tensor: Any) -> bool:
    dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return dense and tensor.dtype in _DTYPES and not (tensor.is_nested or tensor.is_meta or tensor._is_zerotensor())


def storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage().untyped()


def extremes(value: Any) -> Tuple[float, float]:
    """The least and the greatest of a number or a tensor, which is not copied. NaN if it holds one."""
    if not isinstance(value, torch.Tensor):
        return (value, value) if isinstance(value, float) else (0, 0)
    if value.dtype not in FLOATS or not value.numel():
        return 0, 0
    real = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    return real.amin().item(), real.amax().item()


def is_finite(value: Any) -> bool:
    if isinstance(value, torch.Tensor) and value.dtype in _NAMES:  # a sum is quicker, but it may overflow
        total = value.sum(dtype=torch.float32) if value.is_cuda and value.dtype is torch.float16 else value.sum()
        if math.isfinite(total.item()):
            return True
    return all(map(math.isfinite, extremes(value)))


def passes_on(inputs: List[Any], result: Any) -> bool:
    """Whether a result that is not finite owes that to its inputs: to a NaN, an infinity, or a mask."""
    masked = False
    for value in inputs:
        low, high = extremes(value)
        if not high < math.inf:
            return True
        dtype = value.dtype if isinstance(value, torch.Tensor) else result.dtype
        masked |= low < 0 and low <= 0.99 * torch.finfo(dtype).min
    return masked and extremes(result)[1] < math.inf


class Op(NamedTuple):
    func: Any
    name: str  # the same for its in-place form
    defaults: Named  # every argument, in order
    types: Dict[str, str]  # of those that are not `out=`
    written: List[str]
    outs: List[str]

    def named(self, args: Any, kwargs: Named) -> Named:
        return {**self.defaults, **dict(zip(self.defaults, args)), **kwargs}

    def unread(self, a: Named) -> List[str]:
        """The arguments whose values it ignores, and which may be memory that was never written."""
        no_share = isinstance(a.get("beta"), (int, float)) and a["beta"] == 0 and "add" in self.name
        unread = [*self.outs, "logsumexp"]  # which is padded
        if no_share or _IGNORES_SELF(self.name):
            return [*unread, "self"]
        return [*unread, "running_mean", "running_var"] if a.get("training") else unread

    def inputs(self, a: Named) -> List[Any]:
        unread = self.unread(a)
        return leaves([value for name, value in a.items() if name not in unread])

    def results(self, a: Named, result: Any) -> List[Any]:
        """In their places, with None for by-products, whose contents differ from one kernel to the next."""
        if result is None:
            return tensors_in([a[name] for name in self.written])
        found = leaves(result)
        wanted = a.get("output_mask") or a.get("grad_input_mask") or [True] * len(found)
        if isinstance(result, tuple) and "backward" not in self.name and not _ORDERS(self.name):
            gave_up = self.name.startswith(("linalg", "_linalg")) and self.name.endswith("_ex") and found[-1].any()
            wanted = [False, True] if self.name.endswith("svd") else [not gave_up]
        return [t if keep and is_plain(t) else None for t, keep in zip(found, wanted)]

    def call(self, a: Named, func: Any = None, **outs: Any) -> Any:
        formals = self.func._schema.arguments
        args = [a[formal.name] for formal in formals if not formal.kwarg_only]
        return (func or self.func)(*args, **{f.name: a[f.name] for f in formals if f.kwarg_only}, **outs)


@functools.lru_cache(maxsize=None)
def op_of(func: Any) -> Op:
    formals = func._schema.arguments
    written = [formal for formal in formals if formal.alias_info is not None and formal.alias_info.is_write]
    name = re.sub(r"^aten::|(?<!_)_$", "", func._schema.name)
    defaults = {formal.name: formal.default_value for formal in formals}
    outs = [formal.name for formal in written if formal.kwarg_only]
    types = {formal.name: str(formal.type) for formal in formals if formal.name not in outs}
    return Op(func, name, defaults, types, [formal.name for formal in written], outs)


def _has_tag(op: Op, tag: str) -> bool:
    return getattr(torch.Tag, tag, None) in op.func.tags


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, (list, tuple)):
        return [_changed(item, change) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value


# How each kind of op is computed, and along which axes it can be cut.


class _Rule(NamedTuple):
    compute: Callable[[Named], Any]  # one result
    axes: Dict[str, str]  # a pattern for each argument that can be cut
    result: str = "-"
    products: float = 0  # multiplications for the whole result
    crop: Callable[[Named, Windows], Named] = lambda a, windows: a


def _by_torch(op: Op, index: int, by_twin: bool, a: Named) -> Any:
    """The op itself. If the CPU is under test, its `out=` twin is another way into the kernel."""
    if "output_mask" in a:
        a["output_mask"] = [place == index for place in range(len(a["output_mask"]))]
    if "input_size" in a and "upsample" in op.name:
        a["input_size"] = [*a["grad_output"].shape[:2], *a["input_size"][2:]]
    result = op.call(a)
    found = tensors_in([a[name] for name in op.written]) if result is None else leaves(result)
    packet = op.func.overloadpacket
    for twin in (op_of(getattr(packet, name)) for name in packet.overloads() if by_twin and not op.written):
        if len(twin.outs) == len(found) and twin.types == op.types:
            with contextlib.suppress(RuntimeError, TypeError, AttributeError):
                outs = {name: torch.zeros_like(t) for name, t in zip(twin.outs, found)}
                return leaves(op.call(a, twin.func, **outs))[index]
    return found[index]


def _attention(op: Op, a: Named, index: int) -> _Rule:
    mask = next((name for name in ("attn_mask", "attn_bias") if a.get(name) is not None), None)
    scale = a["query"].size(-1) ** -0.5 if a.get("scale") is None else a["scale"]
    oblong = a["query"].size(-2) != a["key"].size(-2)
    a["rows"] = torch.arange(a["query"].size(-2), device="cpu")[:, None]

    def compute(a: Named) -> Any:
        if a["is_causal"] and oblong and "flash" in op.name and "cpu" not in op.name:
            raise ValueError("releases differ on which corner the mask begins in")
        q, k, v = a["query"], a["key"], a["value"]
        group = q.size(-3) // k.size(-3) if q.dim() == k.dim() > 2 and 1 < k.size(-3) < q.size(-3) else 1
        k, v = (t.repeat_interleave(group, -3) if group > 1 else t for t in (k, v))
        bias = 0 if mask is None else a[mask].to(q.dtype).log() if a[mask].dtype is torch.bool else a[mask]
        scores = q @ k.mT * scale + bias
        if a["is_causal"]:
            scores = scores.masked_fill(torch.arange(k.size(-2), device="cpu") > a["rows"], -math.inf)
        total = scores.logsumexp(-1, keepdim=True)
        weights = (scores - total).exp()
        if mask:  # kernels differ on a row that is masked whole
            weights = weights.masked_fill(total < -5e3, math.nan)
        if "backward" not in op.name:
            return weights @ v
        given = a["logsumexp"].flatten(2)[..., : q.size(-2), None]
        if ((given - total).abs() > 0.05 * total.abs() + 0.05).any():
            raise ValueError("its logsumexp is not that of its inputs")
        grad = a.get("grad_out", a.get("grad_out_"))
        slopes = weights * (grad @ v.mT - (grad * a["out"]).sum(-1, keepdim=True)) * scale
        if index == 0:
            return slopes @ k
        want = (slopes.mT @ q, weights.mT @ grad)[index - 1]
        return want.unflatten(1, (a["key"].size(1), -1)).sum(2)

    products = 4 * a["query"].numel() * a["key"].size(-2)
    if "backward" in op.name:
        by_head = ("grad_out", "grad_out_", "query", "key", "value", "out", "logsumexp")
        return _Rule(compute, {**dict.fromkeys(by_head, "bh-"), mask or "": "bhQK"}, "bh-", 2 * products)
    axes = {"query": "*qD", "key": "*KD", "value": "*KD", mask or "": "*qK", "rows": "qK"}
    return _Rule(compute, axes, "*qD", products)


def _norm(op: Op, a: Named) -> _Rule:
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
    axes = [axis for axis, label in enumerate(_labels(pattern, a["input"].dim())) if label.isupper()]

    def compute(a: Named) -> Any:
        if centred and not running and all(a["input"].size(axis) == 1 for axis in axes):
            raise ValueError("the result for a single value is all rounding")
        x = a["input"] - (a["running_mean"] if running else a["input"].mean(axes, True) if centred else 0)
        x = x * ((a["running_var"] if running else (x * x).mean(axes, True)) + eps).rsqrt()
        return x * (a["weight"] if "weight" in vectors else 1) + (a["bias"] if "bias" in vectors else 0)

    return _Rule(compute, {"input": pattern, **dict.fromkeys(vectors, factors)}, pattern)


def _batch_norm_backward(a: Named, index: int) -> _Rule:
    def compute(a: Named) -> Any:
        grad, invstd = a.get("grad_out", a.get("grad_output")), a.get("save_invstd", a.get("save_var"))
        stats = a["running_mean"], a["running_var"], a["save_mean"], invstd
        mode = a.get("train", a.get("update", True)), a.get("eps", a.get("epsilon"))
        return torch.ops.aten.native_batch_norm_backward(grad, a["input"], a["weight"], *stats, *mode, [True] * 3)

    axes = {name: "Bc-" if name.startswith(("grad", "input")) else "c" for name in a if "eserve" not in name}
    return _Rule(lambda a: compute(a)[index], axes, "c" if index else "Bc-")


def _convolution(op: Op, a: Named, index: int, got: Any, by_torch: Callable[[Named], Any]) -> _Rule:
    weight, transposed = a["weight"], a.get("transposed", "transpose" in op.name)
    smaller = a["input"] if transposed else a.get("grad_output", got)
    products = smaller.numel() * weight[0].numel() * max(1, 32 * a["groups"] / weight.size(0))
    i, o = ("i", "o") if a["groups"] == 1 else ("I", "O")
    weights = i + o + "-" if transposed else o + i + "-"
    if "backward" in op.name:
        axes = {"grad_output": f"b{o}-", "input": f"b{i}-", "weight": weights}
        if index == 2:
            return _Rule(lambda a: a["grad_output"].transpose(0, 1).flatten(1).sum(1), {"grad_output": "bo-"}, "o")
        return _Rule(by_torch, axes, weights if index else f"b{i}-", products)
    axes = {"input": "b-", "weight": weights, "bias": o}
    if got.dim() != weight.dim():  # it has no batch
        return _Rule(by_torch, {}, products=products)
    if transposed or isinstance(a["padding"], str):
        return _Rule(by_torch, axes, f"b{o}-", products)
    plane = "uvw"[: weight.dim() - 2]
    stride, padding, dilation = ((list(a[name]) * 3)[: len(plane)] for name in ("stride", "padding", "dilation"))

    def crop(a: Named, windows: Windows) -> Named:
        """The part of the input that a tile of the result sees, and the zeros around it."""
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

    return _Rule(compute, axes, f"b{o}{plane}", products, crop)


def _rule(op: Op, a: Named, index: int, got: Any, on_cpu: bool) -> _Rule:
    """It may restate the arguments, in `a`."""
    name, by_torch = op.name, functools.partial(_by_torch, op, index, on_cpu)
    slots = [slot for slot, kind in op.types.items() if "Tensor" in kind]
    rank = max((t.dim() for t in tensors_in([a[slot] for slot in slots])), default=0)

    def alike(pattern: str, result: str = "") -> _Rule:
        return _Rule(by_torch, dict.fromkeys(slots, pattern), result or pattern)

    if _ATTENTION(name):
        return _attention(op, a, index)
    if _NORM(name):
        return _norm(op, a)
    if name.endswith("batch_norm_backward"):
        return _batch_norm_backward(a, index)
    if re.fullmatch(r"_?convolution(_backward)?|conv(_transpose)?.d", name):
        return _convolution(op, a, index, got, by_torch)
    if "normalized_shape" in a and index == 0:
        rows = dict.fromkeys(("grad_out", "input", "mean", "rstd"), "*" + "X" * len(a["normalized_shape"]))
        return _Rule(by_torch, rows, rows["input"])
    if _has_tag(op, "pointwise") or _POINTWISE(name) or (name == "where" and "self" in a):
        return alike("*")
    if _ALONG_DIM(name):
        dims = [d % max(rank, 1) for d in leaves(a.get("dim", a.get("dims"))) if d is not None] or range(rank)
        pattern = "".join("X" if axis in dims else chr(ord("a") + axis) for axis in range(rank))
        rule = alike(pattern, pattern if got.dim() == rank else pattern.replace("X", "") or "-")
        return rule._replace(axes={**rule.axes, "index": "-"}) if name == "index_select" else rule
    planes = re.search(r"(?:pad|pool|upsample)\D*(\d)d", name)
    if planes or "pad" in a:
        return alike("*" + "X" * (int(planes[1]) if planes else len(a["pad"]) // 2))
    for matches, patterns in _PATTERNS:
        if matches(name) and (name != "matmul" or min(a["self"].dim(), a["other"].dim()) > 1):
            *axes, result = patterns.split()
            summed = [a[slot].size(-1) for slot, pattern in zip(slots, axes) if pattern.endswith("K")]
            return _Rule(by_torch, dict(zip(slots, axes)), result, got.numel() * max(summed, default=0))
    values = sum(t.numel() for t in tensors_in(list(a.values())))
    products = values**1.5 if _SUPERLINEAR(name) else 0
    return _Rule(functools.partial(_by_torch, op, index, False), {}, products=products)


# Cutting a result, and the inputs that it comes from, into pieces.


class _Piece(NamedTuple):
    rule: _Rule
    inputs: Named
    place: int  # among the results
    shape: Tuple[int, ...]  # of the whole result, as the rule sees it
    window: Tuple[slice, ...]


def _labels(pattern: str, rank: int) -> List[str]:
    """One for each axis. A tensor with too few has the last ones, as in broadcasting."""
    head, rest, tail = re.split(r"([*-]|$)", pattern, maxsplit=1)
    spare = range(rank - len(head) - len(tail), 0, -1)
    labels = [*head, *(str(n) if rest == "*" else "X" for n in spare), *tail]
    return labels[len(labels) - rank :]


def _window(shape: Tuple[int, ...], pattern: str, windows: Windows) -> Tuple[slice, ...]:
    labelled = zip(shape, _labels(pattern, len(shape)))
    return tuple(windows[label] if label in windows and size > 1 else slice(0, size) for size, label in labelled)


def _first_not_finite(tensor: Any) -> List[int]:
    """Its position, found by halving: a mask of the whole might not fit on the device."""
    position = []
    while tensor.dim():
        low, high = 0, len(tensor)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if is_finite(tensor[low:middle]) else (low, middle)
        position.append(low)
        tensor = tensor[low]
    return position


def _pieces(rule: _Rule, a: Named, place: int, got: Any, *, finite: bool) -> Iterator[_Piece]:
    """The whole if it is small. Else the first, the last, some between, and the first that is not finite."""
    labels = _labels(rule.result, got.dim())
    sizes = {label: size for label, size in zip(labels, got.shape) if not label.isupper()}
    for name, pattern in rule.axes.items():
        for tensor in tensors_in(a.get(name)):
            for label, size in zip(_labels(pattern, tensor.dim()), tensor.shape):
                if size not in (1, sizes.get(label)):
                    sizes.pop(label, None)

    def piece(lengths: Dict[str, int], starts: Dict[str, int]) -> _Piece:
        windows = {label: slice(starts.get(label, 0), starts.get(label, 0) + n) for label, n in lengths.items()}

        def cut(name: str) -> Any:
            return _changed(a[name], lambda t: t[_window(t.shape, rule.axes.get(name, "-"), windows)])

        inputs = rule.crop({name: cut(name) for name in a}, windows)
        return _Piece(rule, inputs, place, tuple(got.shape), _window(got.shape, rule.result, windows))

    def work(lengths: Dict[str, int]) -> float:
        part = piece(lengths, {})
        values = sum(t.numel() for t in tensors_in(list(part.inputs.values())))
        return float(values + got[part.window].numel() * (1 + rule.products / 32 / got.numel()))

    lengths, cost = sizes, work(sizes)
    if cost <= _WHOLE:
        yield piece(lengths, {})
        return
    while cost > _PIECE:
        halved = min(({**lengths, label: -(-n // 2)} for label, n in lengths.items()), key=work, default=lengths)
        if work(halved) > 0.95 * cost:
            break
        lengths, cost = halved, work(halved)
    if cost > _MOST_IN_A_PIECE:
        return
    if not finite:
        at = dict(zip(labels, _first_not_finite(got)))
        yield piece(lengths, {label: min(at[label], sizes[label] - n) for label, n in lengths.items()})
    steps = 0 if lengths == sizes else max(1, min(5, int(_WHOLE / 2 / cost)))
    for step in range(steps + 1):
        yield piece(lengths, {label: (sizes[label] - n) * step // max(steps, 1) for label, n in lengths.items()})


# Comparing one piece.


def _wide(dtype: Any) -> Any:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _row_mean(values: Any) -> Any:
    return values.nan_to_num(0, 0, 0).mean(-1, keepdim=values.dim() > 0)


class _Comparison:
    def __init__(self, op: Op, piece: _Piece, got: Any, on_cpu: bool) -> None:
        self.op, self.piece, self.on_cpu = op, piece, on_cpu
        self.a = {name: _changed(value, lambda t: t.detach().cpu()) for name, value in piece.inputs.items()}
        self.inputs = op.inputs(self.a)
        self.floats = [t for t in tensors_in(self.inputs) if t.dtype in FLOATS and t.numel()]
        self.finite_inputs = all(map(is_finite, self.inputs))
        self.by_value = _ORDERS(op.name) and (op.name.startswith("arg") or piece.place == 1)
        self.got = self.chosen(got.cpu())
        floats = [t.dtype for t in (self.got, *self.floats) if t.dtype in FLOATS]
        self.narrowest = max([torch.float32, *floats], key=lambda dtype: torch.finfo(dtype).eps)
        self.tolerance = max(TOLERANCE[_NAMES[self.narrowest]], TOLERANCE[self.products_dtype()])
        implicit = torch._C._dispatch_has_kernel_for_dispatch_key(op.func.name(), "CompositeImplicitAutograd")
        staged = piece.rule.result == "-" and (implicit or _HAS_STAGES(op.name))
        self.inner = torch.finfo(self.narrowest if staged else torch.float32)  # of the values on the way

    def products_dtype(self) -> str:
        """The dtype that has as many digits as the op's products of fp32 may have. TF32 has fp16's."""
        if not self.piece.rule.products:
            return "fp32"
        matmul = getattr(torch.backends.mkldnn, "matmul", None) if self.on_cpu else torch.backends.cuda.matmul
        precision = getattr(matmul, "fp32_precision", None) or torch.get_float32_matmul_precision()
        cudnn = not self.on_cpu and re.search("conv|rnn|lstm|gru", self.op.name)
        if self.got.dtype is torch.float16 and getattr(matmul, "allow_fp16_accumulation", False):
            return "bf16"
        reduced = {"bf16": "bf16", "medium": "bf16", "tf32": "fp16", "high": "fp16"}
        return reduced.get(precision, "fp16" if cudnn else "fp32")

    def chosen(self, result: Any) -> Any:
        """Indices stand for the values that they choose, since any of several equal values will do."""
        if not self.by_value:
            return result
        x, dim = self.a["self"], self.a.get("dim")
        x, dim = (x.flatten(), 0) if dim is None or not x.dim() else (x, dim % x.dim())
        return x.gather(dim, result.reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :]).clamp(0, x.size(dim) - 1))

    def reference(self, change: Callable[[Any], Any] = lambda t: t, wide: Callable[[Any], Any] = _wide) -> Any:
        def copied(tensor: Any) -> Any:
            copy = tensor.to(wide(tensor.dtype), copy=True, memory_format=torch.contiguous_format)
            return change(copy) if copy.dtype in FLOATS else copy

        a = {}
        for name, value in self.a.items():
            a[name] = wide(value) if isinstance(value, torch.dtype) else value
            if name not in ("grad_scale", "found_inf", "state_steps"):  # fused optimizers need these in fp32
                a[name] = _changed(a[name], copied)
        on_the_cpu = {"device": torch.device("cpu"), "pin_memory": False, "half_to_float": False}
        want = self.piece.rule.compute({**a, **{name: on_the_cpu[name] for name in on_the_cpu if name in a}})
        want = self.chosen(want)
        if want.shape != self.got.shape:
            raise ValueError("the reference has another shape")
        return want.to(_wide(self.got.dtype), copy=True)  # which settles a lazy conjugate

    def judge(self) -> Judgement:
        if self.piece.rule.products and not self.piece.rule.axes and not all(map(is_finite, self.floats)):
            return Judgement("unchecked", "LAPACK can crash on inputs that are not finite")
        want, got = self.reference(), self.got.to(_wide(self.got.dtype))
        if got.dtype not in FLOATS:
            return Judgement("right") if torch.equal(got, want) else self.disagreement(want, got != want, 0)
        limits, size = torch.finfo(self.got.dtype), want.abs().nan_to_num_(0, 0, 0)
        masks = (size > 0.99 * limits.max) & (size <= limits.max)
        plain = size.masked_fill(masks | (size > limits.max), 0)
        allowed = self.tolerance * (size + plain.square().mean().sqrt()) + limits.tiny * limits.eps
        agrees = (got - want).abs() <= allowed
        if agrees.all() and is_finite(got):
            return Judgement("right")
        known, finite = want.isfinite(), got.isfinite()
        off, lost = known & finite & ~agrees & (size <= limits.max), known & ~finite
        peak = size.masked_fill(masks & finite, 0).max().item()
        overflow = self.overflow(peak) if lost.any() else None
        if not overflow and (off | lost).any():
            return self.disagreement(want, off | lost, allowed)
        if overflow and not passes_on(self.inputs, self.got):
            return overflow
        if self.finite_inputs and (~known & ~finite).any():
            what = "a NaN" if got.isnan().any() else "an infinity"
            return Judgement("undefined", f"it made {what} from finite inputs, as the reference does")
        return Judgement("right" if (known | (got == want)).any() else "unchecked")

    def largest(self) -> float:
        """Of the inputs, apart from masks."""
        sizes = [t.abs().double().masked_fill(t.real <= 0.99 * torch.finfo(t.dtype).min, 0) for t in self.floats]
        numbers = [abs(n) for n in self.inputs if isinstance(n, (int, float)) and self.piece.rule.result == "*"]
        return float(max([0, *numbers, *(size.nan_to_num(0, 0, 0).max().item() for size in sizes)]))

    def overflow(self, peak: float) -> Optional[Judgement]:
        dtypes = [self.got.dtype, *(t.dtype for t in self.floats if t.dim())]
        limits, largest = min(map(torch.finfo, dtypes), key=lambda limits: limits.max), self.largest()
        squares = largest * largest * max((t.size(-1) for t in self.floats if t.dim()), default=1)
        if peak > limits.max / 4:  # a partial sum may be larger than the whole
            what = "its result reaches"
        elif largest > limits.max:
            what, peak = "an input is", largest
        elif squares > self.inner.max:
            what, peak, limits = "products of its inputs may reach", squares, self.inner
        else:
            return None
        roomy = [name for dtype, name in _NAMES.items() if torch.finfo(dtype).max > max(peak, 2 * limits.max)]
        name = _NAMES[getattr(torch, limits.dtype)]
        return Judgement("overflow", f"{what} {peak:.3g}, and {name} ends at {limits.max:.5g}", tuple(roomy[:2]))

    def disagreement(self, want: Any, bad: Any, allowed: Any) -> Judgement:
        if self.is_ambiguous():
            return Judgement("unchecked", "right kernels may disagree on these inputs")
        bad = bad & ~self.within_rounding(want, allowed)
        if not bad.any():
            return Judgement("unchecked", "rounding alone could move the result that far")
        at, element = bad.nonzero()[0].tolist(), 0
        for size, window, n in zip(self.piece.shape, self.piece.window, at if not self.by_value else []):
            element = element * size + window.start + n
        gave, right = (f"{values[tuple(at)].item():.6g}" for values in (self.got, want))
        example = f"it chose {gave}" if self.by_value else f"element {element} is {gave}"
        return Judgement(
            "wrong", f"{example}, not {right}; {int(bad.sum())} of {bad.numel()} compared values differ"
        )

    def is_ambiguous(self) -> bool:
        name, a, largest = self.op.name, self.a, self.largest()
        takes_masks = re.search("softmax|attention|^add$", name)
        if not self.finite_inputs and not (takes_masks and all(extremes(v)[1] < math.inf for v in self.inputs)):
            return True
        if self.floats and (largest * largest > self.inner.max or 0 < largest * largest < self.inner.tiny):
            return True
        if self.inner.bits == 16 and not is_finite(self.got):  # a stage may have overflowed
            return True
        if _WRITES_BY_INDEX(name) and not (a.get("accumulate") or a.get("reduce") or "value" in a):
            indices = [t for t in tensors_in([a.get("index"), a.get("indices")]) if t.dtype is not torch.bool]
            return any(t.unique().numel() < t.numel() or t.min() < 0 for t in indices)
        if re.fullmatch("max_pool.d_with_indices_backward", name):
            window = (a[key] for key in ("self", "kernel_size", "stride", "padding", "dilation", "ceil_mode"))
            return not torch.equal(getattr(torch.ops.aten, name[:-9])(*window)[1], a["indices"])
        if "upsample" in name:  # which pixel is taken hangs on the rounding of the scale
            if not self.floats or any(isinstance(scale, float) and scale % 1 for scale in self.inputs):
                return True
            planes = zip(self.floats[0].shape[2:], self.got.shape[2:])
            return "nearest" in name and any(max(pair) % min(pair) for pair in planes)
        from_floats = self.floats or any(isinstance(value, float) for value in self.inputs)
        means = tensors_in([a.get("mean"), a.get("save_mean")])  # of one value each, the result is all rounding
        return bool(
            _AMBIGUOUS(name)
            or (from_floats and self.got.dtype not in FLOATS and self.got.dtype is not torch.bool)  # out of range
            or (name == "topk" and not a["sorted"])
            or ("rms_norm" in name and a.get("eps", 0) is None and self.narrowest is not torch.float32)
            or (name.endswith("batch_norm_backward") and not a.get("train", True))  # it is given two variances
            or ("sampler" in name and (a.get("interpolation_mode") == 1 or self.narrowest is not torch.float32))
            or any(mean.numel() == a["input"].numel() for mean in means if "_norm_backward" in name)
        )

    def within_rounding(self, want: Any, allowed: Any) -> Any:
        """Where the result is no further off than small changes to the inputs, or a long sum, could put it."""
        got, others = self.got.to(want.dtype), list(map(self.reference, self.nudges()))
        if not self.on_cpu or got.dtype not in FLOATS:  # what the CPU does too is no fault of a GPU's
            with contextlib.suppress(RuntimeError):
                others.append(self.reference(wide=lambda dtype: dtype))
        if got.dtype not in FLOATS:
            return functools.reduce(torch.logical_or, (other == got for other in others), got == want)
        moves = ((other - want).abs().nan_to_num(math.inf, math.inf) for other in others)
        spread = functools.reduce(torch.maximum, moves, torch.zeros_like(allowed))
        labelled = zip(_labels(self.piece.rule.result, got.dim()), got.shape)
        apart = math.prod(size for label, size in labelled if not label.isupper())
        terms = max((t.numel() for t in self.floats), default=1) / apart
        also = "_norm_backward" in self.op.name and self.piece.place if self.on_cpu else "cum" in self.op.name
        narrow = _ADDS_IN_ITS_DTYPE(self.op.name) or also
        drift = terms * (torch.finfo(self.narrowest).eps if narrow else 2**-26)
        floor = 4 * self.inner.eps * self.largest() + torch.finfo(self.narrowest).tiny
        room = allowed * (1 + drift / self.tolerance) + 4 * (spread + _row_mean(spread)) + floor
        return ((got - want).abs() <= room) | (4 * spread * self.tolerance > allowed)

    def nudges(self) -> Iterator[Callable[[Any], Any]]:
        """Changes of a rounding or two: to every value at random, and to each of the first inputs as a whole."""
        step, tiny = self.tolerance / 8, torch.finfo(self.narrowest).tiny

        def shaken(random: Any, step: float, t: Any) -> Any:
            noise = torch.randn(t.shape, generator=random, dtype=t.dtype, device="cpu")
            return (t * (1 + step * noise)).masked_fill(t.abs() < tiny, 0)  # some GPUs flush subnormals

        def scaled(turns: Iterator[bool], step: float, t: Any) -> Any:
            return t * (1 + step) if next(turns, False) else t

        for signed in (step, -step) if self.floats else ():
            yield from (functools.partial(shaken, torch.Generator().manual_seed(seed), signed) for seed in (0, 1))
            for turn in range(min(3, len(self.floats))):
                yield functools.partial(scaled, iter([*[False] * turn, True]), signed)


class Expectation:
    """What an op was given. It keeps a copy of whatever the op will overwrite."""

    def __init__(self, op: Op, a: Named) -> None:
        self.op, self.given, self.before = op, a, a
        self.kept: Optional[List[_Piece]] = None
        places = [t.device for t in tensors_in(list(a.values()))] + [torch.device(a.get("device") or "cpu")]
        self.gpus = {place for place in places if place.type != "cpu"}
        written = tensors_in([a[name] for name in op.written])
        storages = {storage_of(t)._cdata for t in written}
        at_risk = {id(t): t for t in tensors_in(op.inputs(a)) if storages and storage_of(t)._cdata in storages}
        if sum(t.numel() for t in at_risk.values()) <= MOST_COPIED:
            copies = {key: t.detach().clone() for key, t in at_risk.items()}
            self.before = {name: _changed(value, lambda t: copies.get(id(t), t)) for name, value in a.items()}
        else:
            self.kept = [
                piece._replace(
                    inputs={k: _changed(v, lambda t: t.to("cpu", copy=True)) for k, v in piece.inputs.items()}
                )
                for piece in self._pieces(written, None)
            ]

    def _pieces(self, results: List[Any], not_finite: Optional[int]) -> Iterator[_Piece]:
        places = [n for n, result in enumerate(results) if result is not None and result.numel()]
        sample = {places[(len(places) - 1) * n // (_MOST_RESULTS - 1)] for n in range(_MOST_RESULTS) if places}
        for place in sorted(sample if not_finite is None else {*sample, not_finite}):
            a, index, got = dict(self.before), place, results[place]
            a.update({name: _changed(a[name], lambda t: t.new_empty(0)) for name in self.op.outs})
            if self.op.name.startswith(("_foreach_", "_fused_ada", "_fused_sgd")):
                count = len(next(value for value in a.values() if isinstance(value, (list, tuple))))
                index, n = divmod(place, count)
                a = {
                    name: value[n : n + 1] if isinstance(value, (list, tuple)) else value
                    for name, value in a.items()
                }
            rule = _rule(self.op, a, index, got, not self.gpus)
            seen = got.view(a["input"].shape) if rule.result == "bg-" else got
            yield from _pieces(rule, a, place, seen, finite=place != not_finite)

    def _judgements(self, result: Any) -> Iterator[Judgement]:
        for gpu in self.gpus:  # a copy to the host may still be on its way
            if gpu.type == "cuda":
                torch.cuda.current_stream(gpu).synchronize()
        results = self.op.results(self.given, result)
        not_finite = next((n for n, t in enumerate(results) if not is_finite(t)), None)
        if any(t is not None for t in results) and not any(t.numel() for t in tensors_in(results)):
            yield Judgement("right")
        for piece in self._pieces(results, not_finite) if self.kept is None else self.kept:
            got = results[piece.place].detach().view(piece.shape)[piece.window]
            try:
                yield _Comparison(self.op, piece, got, not self.gpus).judge()
            except Exception as error:  # such as an op that the CPU lacks
                yield Judgement("unchecked", f"the reference raised {type(error).__name__}: {error}"[:200])

    def judge(self, result: Any) -> Judgement:
        found = []
        try:
            for judgement in self._judgements(result):
                found.append(judgement)
                if judgement.kind == "wrong":
                    break
        except Exception as error:
            found.append(Judgement("unchecked", f"it could not be cut: {type(error).__name__}: {error}"[:200]))
        nothing = Judgement("unchecked", "it gives no tensor, or one too large that cannot be cut")
        return min([*found, nothing], key=lambda judgement: _KINDS.index(judgement.kind))


def expect(func: Any, args: Any, kwargs: Named) -> Optional[Expectation]:
    """To be called before `func(*args, **kwargs)`, where `func` is an overload. None if it has no reference."""
    op = op_of(func)
    a = op.named(args, kwargs)
    chance = next((a[name] for name in ("dropout_p", "dropout") if name in a), 1) and a.get("train") is not False
    random = _has_tag(op, "nondeterministic_seeded") and chance and "backward" not in op.name
    if "::" in op.name or random or a.get("dropout_p") or _NO_REFERENCE(op.name) or _has_tag(op, "inplace_view"):
        return None
    if not all(is_plain(t) and not (t.is_conj() or t.is_neg()) for t in tensors_in(list(a.values()))):
        return None
    try:
        return Expectation(op, a)
    except Exception:  # such as no memory for a copy. It is the op's part to object to its arguments
        return None
