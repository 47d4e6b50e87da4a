"""An op as a stranger would add it. A test copies this file into `ops/definitions/`."""

from hangbisect.ops.building import build_case
from hangbisect.ops.families import by_shape
from hangbisect.ops.recorded_tensors import from_arguments, is_dense, require, shared_dtype
from hangbisect.ops.source import random
from hangbisect.ops.spec import BlockReference, Body, Op, item_size


def body(case, context):
    rows, cols = case.dims["rows"], case.dims["cols"]
    want = f"want = x[None][some, rows].double() @ torch.ones({cols}, {cols}).triu().double()"
    reference = BlockReference(["x"], "y[None]", 1, rows, cols, [want])
    return Body([f"x = {random(case, context, (rows, cols))}"], {"op": ["y = x.cumsum(1)"]}, reference)


def from_cumsum(x, axis):
    require(axis == 1 and is_dense(x))
    return build_case(OP, x["shape"], {"dtype": shared_dtype(x)})


OP = Op(
    "running-sum",
    summary="The running sum of each row.",
    example="40x6",
    usage="ROWSxCOLS",
    shapes=(("rows", "cols"),),
    body=body,
    memory=lambda case: 2 * case.size * item_size(case),
    recognisers={"aten.cumsum": from_arguments(from_cumsum)},
    family=lambda case: by_shape(("cumsum",), "dim_axes", ["rows", "cols"], free=[0]),
)
