import math

from hangbisect.model.case import Case
from hangbisect.ops import spec
from hangbisect.ops.source import random
from hangbisect.ops.spec import Body, Dim, Op, Reference, ScriptContext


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
        Reference(inputs, "y", batch, tokens, max(out, width), [want]),
    )


def _memory(case: Case) -> int:
    batch, tokens, out, width = _sizes(case)
    return (batch * tokens * (width + out) + out * width) * spec.item_size(case)


LINEAR = Op(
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
)
