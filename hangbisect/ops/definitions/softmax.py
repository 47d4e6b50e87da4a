"""The `softmax` op, over the last axis."""

import math
from typing import Any

from hangbisect.model.case import Case
from hangbisect.ops import spec
from hangbisect.ops.building import build_case
from hangbisect.ops.families import Family, by_shape
from hangbisect.ops.recorded_tensors import (
    RecordedTensor,
    from_arguments,
    is_dense,
    last_two_swapped,
    layout_of,
    require,
    shared_dtype,
)
from hangbisect.ops.source import random
from hangbisect.ops.spec import BlockReference, Body, Choice, Op, ScriptContext

_AXES = ("outer", "groups", "batch", "heads", "rows", "cols")


def _shape(case: Case) -> list[int]:
    return [case.dims[axis] for axis in _AXES if axis in case.dims]


def _body(case: Case, context: ScriptContext) -> Body:
    shape = _shape(case)
    rank, cols = len(shape), shape[-1]
    flipped = case.choices["layout"] == "transposed" and rank > 1
    order = (*range(rank - 2), rank - 1, rank - 2) if flipped else ()
    manual = ["e = torch.exp(x - x.max(dim=-1, keepdim=True).values)", "y = e / e.sum(dim=-1, keepdim=True)"]
    op = manual if case.choices["impl"] == "manual" else ["y = torch.softmax(x, dim=-1)"]
    want = [
        f"logits = x.reshape(1, -1, {cols})[some, rows].double()",
        "want = (logits - logits.logsumexp(-1, True)).exp()",
    ]
    reference = BlockReference(
        "x", f"y.reshape(1, -1, {cols})", 1, math.prod(shape[:-1]), cols, want, f"1 / {cols}"
    )
    return Body([f"x = {random(case, context, shape, order=order)}"], {"op": op}, reference)


def _bytes(case: Case) -> int:
    return 2 * math.prod(_shape(case)) * spec.item_size(case)


def _from_softmax(x: RecordedTensor, axis: int, widen: Any = None) -> Case:
    require(axis in (-1, len(x["shape"]) - 1) and not widen)
    layout = "contiguous" if is_dense(x) else layout_of("transposed", last_two_swapped(x), x)
    return build_case(OP, x["shape"], {"dtype": shared_dtype(x), "layout": layout})


def _family(case: Case) -> Family | None:
    if case.choices["impl"] != "native":
        return None
    shape = [axis for axis in _AXES if axis in case.dims]
    return by_shape(("_softmax", "_softmax_backward_data"), "dim_axes", shape, range(len(shape) - 1))


OP = Op(
    "softmax",
    summary="Softmax over the last axis.",
    example="1x16x1024x1024 --impl manual",
    usage="SHAPE",
    shapes=tuple(_AXES[-rank:] for rank in range(1, len(_AXES) + 1)),
    choices=(
        Choice("impl", ("native", "manual"), "torch.softmax, or max, exp and sum"),
        spec.layout("transposed", help="transposed: the last two axes are swapped in memory"),
        spec.BACKWARD,
    ),
    body=_body,
    memory=_bytes,
    bytes_moved=_bytes,
    recognisers=dict.fromkeys(("aten.softmax", "aten._softmax"), from_arguments(_from_softmax)),
    family=_family,
)
