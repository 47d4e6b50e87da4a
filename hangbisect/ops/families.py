"""For a case: the aten ops by which programs reach its kernel, and its sizes as runtime/ measures them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangbisect.model.case import Case
from hangbisect.ops.aten import size_of, tensor_tables

Sizes = dict[str, int]
Size = str | int  # a number, or by the case's dims
Dims = Mapping[str, tuple[Size, ...]]  # each axis is the product of these

ALIGNMENT = 64  # of the sizes at which kernels are best tried
PRODUCTS = ("addmm", "mm")
BATCHED_PRODUCTS = ("bmm", "baddbmm")
CONVOLUTIONS = ("convolution", "convolution_backward")
ATTENTION = ("scaled_dot_product_attention",)

_SIDES = ("width", "height", "depth")
# Pieces of any other op might give another result, and made-up inputs would not always show it.
_WORKS_ALONG_DIM = re.compile(
    r"(_?(log_|safe_)?softmax(_backward_data)?|_?(log)?cum(sum|prod|max|min|sumexp)|sort|topk|kthvalue|gather"
    r"|scatter(_add|_reduce)?_?|index_(select|add_?|copy_?)|cat|flip|glu|_fft_\w+|(nan)?(sum|mean|median)|prod"
    r"|a?(max|min)|arg(max|min)|aminmax|(var|std)(_mean)?|any|all|logsumexp|linalg_vector_norm)"
)
_WORKS_ON_MATRICES = re.compile(r"_?linalg_(eig\w*|svd|qr|det|(cholesky|inv|lu_factor)_ex)|tri[lu]_?")
_WORKS_ON_SIDES = re.compile(r"(?:pad|(?<!un)pool|upsample_\w+?|(grid_sampler_))([123])d")


@dataclass(frozen=True)
class Family:
    ops: tuple[str, ...]
    axes: str  # Python for the function that gives a call's axes
    dims: Dims
    cuttable: tuple[str, ...]  # the one that it hurts most to cut comes first
    nouns: Mapping[str, str] = field(default_factory=dict)  # what a size along an axis counts
    condition: str | None = None  # Python: which of the ops' calls belong to the family

    @property
    def gemm_axes(self) -> tuple[str, ...]:
        """The sizes of a matrix product, as which a convolution also runs."""
        if self.ops == CONVOLUTIONS:
            return tuple(axis for axis in ("channels", "filters") if axis in self.cuttable)
        return ("inner", "rows", "columns") if self.ops in (PRODUCTS, BATCHED_PRODUCTS) else ()

    def sizes(self, case: Case) -> Sizes:
        return {axis: math.prod(size_of(n, case.dims) for n in factors) for axis, factors in self.dims.items()}

    def resized(self, case: Case, sizes: Sizes) -> Case:
        dims: dict[str, int] = {}
        for axis, size in sizes.items() - self.sizes(case).items():
            *others, last = self.dims[axis]
            dims |= dict.fromkeys(map(str, others), 1) | {str(last): size}
        return _with_sizes_in_arguments(case, case.resized(dims))


def family_of(case: Case) -> Family | None:
    """None where the case is no single op that a program could reach through torch."""
    if case.op in ("linear", "ffn"):
        out, width = ("out", "in") if case.op == "linear" else ("hidden", "dim")
        rows = tuple(dim for dim in ("batch", "tokens") if dim in case.dims)
        sizes: Dims = {"inner": (width,), "rows": rows, "columns": (out,), "batch": (1,)}
        nouns = {"inner": "input features", "columns": "output features"}
        return Family(PRODUCTS, "matrix_axes", sizes, _plain(sizes), nouns)
    if case.op == "matmul":
        batch = "batch" if case.dims["batch"] > 1 else 1
        return _products(batch, "m", "k", "n", batched=case.dims["batch"] > 1)
    if case.op == "attention" and case.choices["backend"] != "manual":
        names = {"queries": "seq", "heads": "heads", "batch": "batch", "keys": "kv", "width": "head_dim"}
        dims = {axis: (dim,) for axis, dim in names.items()}
        return Family(ATTENTION, "attention_axes", dims, ("queries", "heads", "batch"), {"batch": "samples"})
    if case.op == "softmax" and case.choices["impl"] == "native":
        shape = [dim for dim in case.dims if dim != "repeat"]
        return _shaped(("_softmax", "_softmax_backward_data"), "dim_axes", shape, range(len(shape) - 1))
    if case.op == "conv":
        sides = [dim for dim in case.dims if dim in (*_SIDES, "length")]
        return _convolutions(["batch", "channels", *sides], "out_channels", case.params.get("groups", 1))
    if case.op == "memcpy" and case.choices["method"] == "torch":
        return _copies(case)
    return _any_op(case) if tensor_tables(case) else None


def _plain(dims: Dims) -> tuple[str, ...]:
    """The axes whose size is a dim, which a case can be given less of."""
    return tuple(axis for axis, factors in dims.items() if str(factors[-1]).isidentifier())


def _products(batch: Size, rows: Size, inner: Size, columns: Size, *, batched: bool) -> Family:
    dims = {"inner": (inner,), "rows": (rows,), "columns": (columns,), "batch": (batch,)}
    nouns = {"inner": "terms of each sum", "batch": "matrices"}
    return Family(BATCHED_PRODUCTS if batched else PRODUCTS, "matrix_axes", dims, _plain(dims), nouns)


def _convolutions(image: Sequence[Size], filters: Size, groups: int) -> Family:
    dims = {"channels": (image[1],), "filters": (filters,), "batch": (image[0],)}
    dims |= {side: (size,) for side, size in zip(_SIDES, reversed(image[2:]), strict=False)}
    if groups > 1:
        del dims["filters"]
    # With fewer channels in each group, a case is no piece of this one.
    cuttable = tuple(axis for axis in _plain(dims) if groups == 1 or axis != "channels")
    nouns = {"channels": "input channels", "filters": "output channels", "batch": "samples"}
    return Family(CONVOLUTIONS, "conv_axes", dims, cuttable, nouns | {side: f"in {side}" for side in _SIDES})


def _copies(case: Case) -> Family:
    row = "width" if "width" in case.dims else "size"
    dims: dict[str, tuple[str, ...]] = {"bytes": tuple(dim for dim in ("rows", row) if dim in case.dims)}
    if "rows" in case.dims and case.dims.get("pitch", 0) > case.dims[row]:
        dims = {"bytes": (row,), "rows": ("rows",)}
    on_device = [side == "d" for side in case.choices["direction"].split("2")]
    condition = f"copies_between({on_device[0]}, {on_device[1]}, a)"
    return Family(("copy_",), "copy_axes", dims, tuple(dims), condition=condition)


def _shaped(ops: tuple[str, ...], axes: str, shape: Sequence[Size], free: Sequence[int]) -> Family:
    names = [f"axis {n} of {len(shape)}" for n in range(len(shape))]
    dims = {name: (size,) for name, size in zip(names, shape, strict=True)}
    nouns = {name: f"along axis {n}" for n, name in enumerate(names)}
    return Family(ops, axes, dims, _plain({names[n]: dims[names[n]] for n in reversed(free)}), nouns)


def _any_op(case: Case) -> Family:
    target: str = case.params["target"]
    name = target.partition(".")[0]
    shapes = [tensor["tensor"] for tensor in tensor_tables(case)]
    if name in (*PRODUCTS, *BATCHED_PRODUCTS) and target.endswith(".default"):
        *batch, rows, inner = shapes[-2]
        return _products(batch[0] if batch else 1, rows, inner, shapes[-1][-1], batched=bool(batch))
    if name in CONVOLUTIONS:
        backward = "backward" in name
        transposed, _, groups = case.params["args"][6 + backward : 9 + backward]
        return _convolutions(shapes[backward], shapes[backward + 1][transposed], groups)
    rank = max(map(len, shapes))
    axes, free = _batch_axes(case, name, rank)
    if axes == "pointwise_axes":  # which broadcasts
        shapes = [[1] * (rank - len(shape)) + shape for shape in shapes]
    columns = zip(*(shape for shape in shapes if len(shape) == rank), strict=True)
    shape = [max(column, key=lambda size: size_of(size, case.dims)) for column in columns]
    others = [f"{name}_backward"]
    if "backward" in name or axes == "dim_axes":
        others = [f"{name}_backward_data"] if name.endswith("softmax") else []
    elif "native_batch_norm" in name:
        others = ["native_batch_norm_backward"]
    elif name in ("_to_copy", "to", "contiguous"):
        others = ["copy_"]
    return _shaped((target, *others), axes, shape, free)


def _batch_axes(case: Case, name: str, rank: int) -> tuple[str, list[int]]:
    """The function that gives the op's axes, and those of them that it will probably offer to cut."""
    lists = [value for value in case.params["args"] if isinstance(value, list)]
    if re.search("layer_norm|rms_norm", name):
        return "trailing_axes", [*range(rank - len(lists[0]))]
    if name in ("pad", "constant_pad_nd"):
        return "trailing_axes", [*range(rank - len(lists[0]) // 2)]
    if "group_norm" in name:
        return "group_norm_axes", [0, 1]
    if re.search("native_batch_norm|^batch_norm$", name):
        return "batch_norm_axes", [1]
    if (sides := _WORKS_ON_SIDES.search(name)) and "fractional" not in name:
        count = int(sides[2]) + bool(sides[1])
        return f"partial(trailing_axes, count={count})", [*range(rank - count)]
    if _WORKS_ON_MATRICES.fullmatch(name):
        return "partial(trailing_axes, count=2)", [*range(rank - 2)]
    if _WORKS_ALONG_DIM.fullmatch(name) and not case.params["target"].endswith("out"):
        given = [*case.params["args"], case.params["kwargs"].get("dim"), *(n for values in lists for n in values)]
        named = {n % rank for n in given if type(n) is int and -rank <= n < rank}
        free = [n for n in range(rank) if n not in named]
        return "dim_axes", [n for n in free if n < rank - 1] or free  # the last axis is the usual default
    return "pointwise_axes", [*range(rank)]


def _with_sizes_in_arguments(start: Case, case: Case) -> Case:
    """Some ops are told their tensors' sizes once more, in plain numbers."""
    target = case.params.get("target", "")
    if not re.match(r"native_group_norm|upsample_\w+_backward", target):
        return case
    args = list(case.params["args"])
    batch, channels = (size_of(size, case.dims) for size in args[0]["tensor"][:2])
    if target.startswith("upsample"):
        args[2] = [batch, channels, *args[2][2:]]
    else:
        groups = max(1, args[-2] * channels // size_of(args[0]["tensor"][1], start.dims))
        args[-5:-1] = batch, channels, args[-3], groups
        if "backward" in target:
            args[2:4] = ({**statistic, "tensor": [batch, groups]} for statistic in args[2:4])
    return replace(case, params={**case.params, "args": args})
