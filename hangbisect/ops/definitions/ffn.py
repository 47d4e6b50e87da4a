"""The `ffn` op: a transformer's feed-forward block."""

import math

from hangbisect.model.case import Case
from hangbisect.ops import spec
from hangbisect.ops.definitions.linear import layer_family
from hangbisect.ops.source import random
from hangbisect.ops.spec import BlockReference, Body, Dim, Op, ScriptContext


def _sizes(case: Case) -> tuple[int, int, int]:
    return case.dims["tokens"], case.dims["dim"], case.dims["hidden"]


def _body(case: Case, context: ScriptContext) -> Body:
    tokens, dim, hidden = _sizes(case)
    order = (1, 0) if case.choices["layout"] == "transposed" else ()
    # Unscaled, two layers of this size overflow fp16.
    alloc = [
        f"x = {random(case, context, (1, tokens, dim))}",
        f"up = {random(case, context, (hidden, dim), order=order, fan_in=dim)}",
        f"down = {random(case, context, (dim, hidden), order=order, fan_in=hidden)}",
    ]
    op = [
        "h = torch.nn.functional.gelu(torch.nn.functional.linear(x, up))",
        "y = torch.nn.functional.linear(h, down)",
    ]
    want = [
        'h = torch.einsum("grd,hd->grh", x[some, rows].double(), up.double())',
        'want = torch.einsum("grh,dh->grd", h * (1 + torch.erf(h * 2**-0.5)) / 2, down.double())',
    ]
    return Body(alloc, {"op": op}, BlockReference(["x", "up", "down"], "y", 1, tokens, max(dim, hidden), want))


def _memory(case: Case) -> int:
    tokens, dim, hidden = _sizes(case)
    return 2 * (tokens * dim + dim * hidden + tokens * hidden) * spec.item_size(case)


OP = Op(
    "ffn",
    summary="A feed-forward block: linear, GELU, linear.",
    example="3072x12288 --tokens 4096",
    usage="DIMxHIDDEN",
    shapes=(("dim", "hidden"),),
    dims=(Dim("tokens", 1024, "Rows of the input"),),
    choices=(spec.layout("transposed", help="How the weights lie in memory"), spec.BACKWARD),
    body=_body,
    memory=_memory,
    flops=lambda case: 4 * math.prod(_sizes(case)),
    family=lambda case: layer_family(("tokens",), "dim", "hidden"),
)
