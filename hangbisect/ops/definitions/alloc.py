"""The `alloc` op: many tensors held at once."""

from hangbisect.model.case import Case
from hangbisect.ops.source import on_device, raw_bytes, wrong_values
from hangbisect.ops.spec import Body, Op, ScriptContext


def _body(case: Case, context: ScriptContext) -> Body:
    dtype, item = raw_bytes(case, case.dims["size"])
    tensor = on_device("torch.ones", f"{case.dims['size'] // item}, dtype={dtype}", case, context)
    live = [f"live = [{tensor} for _ in range({case.dims['count']})]", *context.sync]
    if context.check:
        live += wrong_values("not all(t.eq(1).all() for t in live)", '"a tensor lost its contents"')
    release = ["torch.cuda.empty_cache()"] if context.sync else []
    return Body([], {"op": live, "free": ["del live", *release]})


def _bytes(case: Case) -> int:
    return case.dims["count"] * case.dims["size"]


OP = Op(
    "alloc",
    summary="Hold COUNT tensors of SIZE bytes at once, then free them.",
    example="10x64MiB",
    usage="COUNTxSIZE",
    shapes=(("count", "size"),),
    in_bytes=True,
    body=_body,
    memory=_bytes,
    bytes_moved=_bytes,
)
