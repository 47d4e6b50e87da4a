"""The `linear` op: a linear layer."""

import dataclasses
import math

from hangbisect.model.case import Case
from hangbisect.ops import spec
from hangbisect.ops.building import build_case
from hangbisect.ops.families import Family, products
from hangbisect.ops.recorded_tensors import (
    RecordedTensor,
    from_arguments,
    has_bias,
    is_dense,
    is_flipped,
    layout_of,
    require,
    shared_dtype,
)
from hangbisect.ops.source import random
from hangbisect.ops.spec import BlockReference, Body, Dim, Op, ScriptContext


def _sizes(case: Case) -> tuple[int, int, int, int]:
    return case.dims["batch"], case.dims["tokens"], case.dims["out"], case.dims["in"]


def _body(case: Case, context: ScriptContext) -> Body:
    batch, tokens, out, width = _sizes(case)
    bias = case.choices["bias"] == "on"
    order = (1, 0) if case.choices["layout"] == "transposed" else ()
    alloc = [
        f"x = {random(case, context, (batch, tokens, width))}",
        f"w = {random(case, context, (out, width), order=order, fan_in=width if context.check else 1)}",
        *([f"b = {random(case, context, (out,))}"] if bias else []),
    ]
    inputs = ["x", "w", "b"] if bias else ["x", "w"]
    want = f'want = torch.einsum("gri,oi->gro", x[some, rows].double(), w.double()){" + b" if bias else ""}'
    return Body(
        alloc,
        {"op": [f"y = torch.nn.functional.linear({', '.join(inputs)})"]},
        BlockReference(inputs, "y", batch, tokens, max(out, width), [want]),
    )


def _memory(case: Case) -> int:
    batch, tokens, out, width = _sizes(case)
    return (batch * tokens * (width + out) + out * width) * spec.item_size(case)


def _from_linear(x: RecordedTensor, w: RecordedTensor, bias: RecordedTensor | None = None) -> Case:
    *batch, tokens, width = x["shape"]
    require(w["shape"][1:] == [width] and is_dense(x))
    options = {
        "batch": math.prod(batch),
        "tokens": tokens,
        "dtype": shared_dtype(x, w, bias),
        "bias": has_bias(bias, w["shape"][0]),
        "layout": layout_of("transposed", (1, 0), w),
    }
    return build_case(OP, w["shape"], options)


def _transposed(matrix: RecordedTensor) -> RecordedTensor:
    return matrix | {"shape": matrix["shape"][::-1], "stride": matrix["stride"][::-1]}


def is_layer(a: RecordedTensor, b: RecordedTensor) -> bool:
    """Return whether the product of these two tensors is how torch runs a linear layer that has no bias."""
    return len(b["shape"]) == 2 and is_dense(a) and (len(a["shape"]) > 2 or is_flipped(b))


def _from_matmul(a: RecordedTensor, b: RecordedTensor) -> Case:
    require(is_layer(a, b))
    return _from_linear(a, _transposed(b))


def _from_mm(a: RecordedTensor, b: RecordedTensor) -> Case:
    require(len(a["shape"]) == 2)
    return _from_matmul(a, b)


def _from_addmm(bias: RecordedTensor, x: RecordedTensor, second: RecordedTensor) -> Case:
    require(len(x["shape"]) == 2)
    return _from_linear(x, _transposed(second), bias)


def layer_family(rows: tuple[str, ...], width: str, out: str) -> Family:
    """Return the family of a linear layer whose sizes are these dims."""
    return dataclasses.replace(
        products(1, rows, width, out, batched=False),
        nouns={"inner": "input features", "columns": "output features"},
        layouts={  # the product takes the weight transposed
            "contiguous": "partial(laid_out, innermost={'mat2': -2})",
            "transposed": "partial(laid_out, innermost={'mat2': -1})",
        },
    )


def _can_feed(before: Case, case: Case) -> bool:
    return (
        before.op == case.op
        and before.dims["out"] == case.dims["in"]
        and all(before.dims[dim] == case.dims[dim] for dim in ("batch", "tokens"))
        and before.choices["dtype"] == case.choices["dtype"]
        and before.choices["backward"] == case.choices["backward"] == "off"
    )


OP = Op(
    "linear",
    summary="A linear layer, F.linear. The shape is the weight's.",
    example="3840x2560 --dtype fp16",
    usage="OUTxIN",
    shapes=(("out", "in"),),
    dims=(Dim("batch", 1, "Batch size"), Dim("tokens", 1024, "Rows of the input")),
    choices=(
        spec.BIAS,
        spec.layout("transposed", help="How the weight lies in memory"),
        spec.BACKWARD,
    ),
    body=_body,
    memory=_memory,
    flops=lambda case: 2 * math.prod(_sizes(case)),
    can_feed=_can_feed,
    rocm_library="rocBLAS or hipBLASLt",
    # Under inference_mode the dispatcher shows an op before it is decomposed, so both forms are here.
    recognisers={
        "aten.linear": from_arguments(_from_linear),
        "aten.addmm": from_arguments(_from_addmm),
        "aten.mm": from_arguments(_from_mm),
        "aten.matmul": from_arguments(_from_matmul),
    },
    family=lambda case: layer_family(("batch", "tokens"), "in", "out"),
)
