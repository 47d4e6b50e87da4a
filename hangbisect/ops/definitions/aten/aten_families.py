"""The axes along which an `aten` case may be split, and the public op that picks its kernel."""

import dataclasses
import re

from msgspec.structs import replace

from hangbisect.model.case import ARGUMENT_NAMES, Case
from hangbisect.ops.definitions.aten.replay_script import tensor_tables
from hangbisect.ops.families import (
    BATCHED_PRODUCTS,
    CONVOLUTIONS,
    PRODUCTS,
    Family,
    by_shape,
    convolutions,
    products,
)
from hangbisect.ops.shapes import size_of

_LIBRARY_BATCH_NORM = re.compile(r"(?:cudnn|miopen)_batch_norm")
# Only these are split. For any other op, pieces might give a different result that generated inputs would not
# reveal.
_WORKS_ALONG_DIM = re.compile(
    r"(_?(log_|safe_)?softmax(_backward_data)?|_?(log)?cum(sum|prod|max|min|sumexp)|sort|topk|kthvalue|gather"
    r"|scatter(_add|_reduce)?_?|index_(select|add_?|copy_?)|cat|flip|glu|_fft_\w+|(nan)?(sum|mean|median)|prod"
    r"|a?(max|min)|arg(max|min)|aminmax|(var|std)(_mean)?|any|all|logsumexp|linalg_vector_norm)"
)
_WORKS_ON_MATRICES = re.compile(r"_?linalg_(eig\w*|svd|qr|det|(cholesky|inv|lu_factor)_ex)|tri[lu]_?")
_WORKS_ON_SIDES = re.compile(r"(?:pad|(?<!un)pool|upsample_\w+?|(grid_sampler_))([123])d")


def family(case: Case) -> Family | None:
    """Return the family of an `aten` case, guessed from its op's name, or None if the case has no tensor."""
    tensors = tensor_tables(case)
    if not tensors:
        return None
    return dataclasses.replace(
        _family_by_name(case),
        # Only tensors with no dtype of their own take the case's.
        can_change_dtype=any("dtype" not in tensor for tensor in tensors),
        is_guessed=True,
        after_resizing=_with_sizes_in_arguments,
    )


def choosing_case(case: Case) -> Case | None:
    """Return a `batch_norm` case for a case of cuDNN's or MIOpen's batch norm, and None for any other case."""
    target, tensors = case.params.get("target", ""), tensor_tables(case)
    if not _LIBRARY_BATCH_NORM.match(target):
        return None
    backward = "backward" in target
    image, weight = tensors[0], tensors[2 if backward else 1]
    training = backward or case.params["args"][5]
    statistics = [{"none": True}] * 2 if training else case.params["args"][3:5]
    args = [image, weight, weight, *statistics, "none" in statistics[0], 0.1, 1e-5, True]
    names = [
        "input",
        "weight",
        "bias",
        "running_mean",
        "running_var",
        "training",
        "momentum",
        "eps",
        "cudnn_enabled",
    ]
    return replace(case, params={"target": "batch_norm.default", "args": args, "kwargs": {}, ARGUMENT_NAMES: names})


def _family_by_name(case: Case) -> Family:
    target: str = case.params["target"]
    name = target.partition(".")[0]
    shapes = [tensor["tensor"] for tensor in tensor_tables(case)]
    if name in (*PRODUCTS, *BATCHED_PRODUCTS) and target.endswith(".default"):
        *batch, rows, inner = shapes[-2]
        return products(batch[0] if batch else 1, [rows], inner, shapes[-1][-1], batched=bool(batch))
    if name in CONVOLUTIONS:
        args = case.params["args"]
        if "backward" in name:  # it has the result's gradient first
            args, shapes = args[1:], shapes[1:]
        transposed, _, groups = args[6:9]
        image, weight = shapes[:2]
        return convolutions(image, weight[1 if transposed else 0], groups)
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
    return by_shape((target, *others), axes, shape, free)


def _batch_axes(case: Case, name: str, rank: int) -> tuple[str, list[int]]:
    """Return the name of the function that gives the op's axes, and the axes that can probably be split."""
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
    """Return the resized case, updating any integer arguments that repeat its sizes, as group norm's do."""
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
