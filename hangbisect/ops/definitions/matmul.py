"""The `matmul` op: a product of two matrices, or of two batches of them."""

import dataclasses
import functools
import math

from hangbisect.model.case import Case
from hangbisect.ops import spec
from hangbisect.ops.building import build_case
from hangbisect.ops.definitions.linear import is_layer
from hangbisect.ops.families import Family, products
from hangbisect.ops.recorded_tensors import (
    RecordedTensor,
    from_arguments,
    is_flipped,
    require,
    shared_dtype,
)
from hangbisect.ops.source import random
from hangbisect.ops.spec import BlockReference, Body, Dim, Op, ScriptContext

# The layout's name, by whether the first and the second matrix are transposed views.
LAYOUTS = {
    (False, False): "contiguous",
    (False, True): "transposed",
    (True, False): "transposed-first",
    (True, True): "transposed-both",
}


def _sizes(case: Case) -> tuple[int, int, int, int]:
    return case.dims["batch"], case.dims["m"], case.dims["n"], case.dims["k"]


def _body(case: Case, context: ScriptContext) -> Body:
    batch, m, n, k = _sizes(case)
    lead, flipped = ((batch,), (0, 2, 1)) if batch > 1 else ((), (1, 0))
    first, second = next(flips for flips, name in LAYOUTS.items() if name == case.choices["layout"])
    fan_in = k if context.check else 1
    alloc = [
        f"a = {random(case, context, (*lead, m, k), order=flipped if first else ())}",
        f"b = {random(case, context, (*lead, k, n), order=flipped if second else (), fan_in=fan_in)}",
    ]
    want = [
        f"left, right = a.reshape({batch}, {m}, {k})[some, rows], b.reshape({batch}, {k}, {n})[some]",
        'want = torch.einsum("grk,gkn->grn", left.double(), right.double())',
    ]
    reference = BlockReference(["a", "b"], f"y.reshape({batch}, {m}, {n})", batch, m, max(n, k, n * k // m), want)
    return Body(alloc, {"op": ["y = torch.matmul(a, b)"]}, reference)


def _memory(case: Case) -> int:
    batch, m, n, k = _sizes(case)
    return batch * (m * k + k * n + m * n) * spec.item_size(case)


def _from_product(rank: int | None, a: RecordedTensor, b: RecordedTensor) -> Case:
    *batch, m, k = a["shape"]
    require(rank in (None, len(a["shape"])) and b["shape"][:-1] == [*batch, k] and not is_layer(a, b))
    options = {"dtype": shared_dtype(a, b), "layout": LAYOUTS[is_flipped(a), is_flipped(b)]}
    return build_case(OP, (math.prod(batch), m, b["shape"][-1], k), options)


def _family(case: Case) -> Family:
    batched = case.dims["batch"] > 1
    layouts = {
        name: f"partial(matrices_laid_out, first={-2 if first else -1}, second={-2 if second else -1})"
        for (first, second), name in LAYOUTS.items()
    }
    return dataclasses.replace(
        products("batch" if batched else 1, ["m"], "k", "n", batched=batched), layouts=layouts
    )


OP = Op(
    "matmul",
    summary="torch.matmul of M x K by K x N.",
    example="24x4096x4096x128 --layout transposed",
    usage="[Bx]MxNxK",
    shapes=(("m", "n", "k"), ("batch", "m", "n", "k")),
    dims=(Dim("batch", 1, "Batch size"),),
    choices=(
        spec.layout(
            *list(LAYOUTS.values())[1:], help="Which matrices are transposed views (transposed: the second)"
        ),
        spec.BACKWARD,
    ),
    body=_body,
    memory=_memory,
    flops=lambda case: 2 * math.prod(_sizes(case)),
    rocm_library="rocBLAS or hipBLASLt",
    recognisers={
        name: from_arguments(functools.partial(_from_product, rank))
        for name, rank in (("aten.mm", 2), ("aten.bmm", 3), ("aten.matmul", None))
    },
    family=_family,
)
