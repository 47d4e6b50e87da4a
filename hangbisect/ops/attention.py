import math
import re

from hangbisect.model.case import Case
from hangbisect.ops import spec
from hangbisect.ops.source import indented, random
from hangbisect.ops.spec import Body, Choice, Dim, Op, Reference, ScriptContext

_FUSED = {
    "math": "MATH",
    "flash": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
}


def _sizes(case: Case) -> tuple[int, ...]:
    return tuple(case.dims[dim] for dim in ("batch", "heads", "seq", "kv", "head_dim"))


def _body(case: Case, context: ScriptContext) -> Body:
    batch, heads, seq, kv, width = _sizes(case)
    backend, causal = case.choices["backend"], case.choices["causal"] == "on"
    order = (0, 2, 1, 3) if case.choices["layout"] == "transposed" else ()
    alloc = [
        f"{name} = {random(case, context, (batch, heads, length, width), order=order)}"
        for name, length in (("q", seq), ("k", kv), ("v", kv))
    ]
    call = f"y = torch.nn.functional.scaled_dot_product_attention(q, k, v{', is_causal=True' if causal else ''})"
    if backend == "manual":
        future = f"torch.ones({seq}, {kv}, dtype=torch.bool, device=device).triu(1)"
        mask = [f'scores = scores.masked_fill({future}, float("-inf"))'] if causal else []
        stages = {
            "scores": [f"scores = torch.matmul(q, k.transpose(-2, -1)) * {width}**-0.5", *mask, *context.sync],
            "softmax": ["weights = torch.softmax(scores, dim=-1)", *context.sync],
            "values": ["y = torch.matmul(weights, v)", *context.sync],
        }
    elif backend == "auto":
        stages = {"op": [call]}
    else:
        stages = {"op": [*_only(backend, context), *indented([call])]}
    hidden = f"torch.arange({kv}) > torch.arange({seq})[rows, None]"
    want = [
        "queries, keys, values = (t.flatten(0, 1)[some].double() for t in (q, k, v))",
        f'logits = torch.einsum("grd,gkd->grk", queries[:, rows], keys) * {width}**-0.5',
        *([f'logits = logits.masked_fill({hidden}, float("-inf"))'] if causal else []),
        'want = torch.einsum("grk,gkd->grd", (logits - logits.logsumexp(-1, True)).exp(), values)',
    ]
    # A result is a mean over the keys, so it shrinks as they grow. Under a mask the first rows see few.
    scale = 1.0 if causal else min(1.0, 4 / math.sqrt(kv))
    row_values = max(kv, width, kv * width // seq)
    return Body(alloc, stages, Reference("qkv", "y.flatten(0, 1)", batch * heads, seq, row_values, want, scale))


def _only(backend: str, context: ScriptContext) -> list[str]:
    if re.match(r"1\.|2\.[0-2]\.", context.torch or ""):
        switches = (("math", "math"), ("flash", "flash"), ("mem_efficient", "efficient"))
        enabled = ", ".join(f"enable_{theirs}={ours == backend}" for theirs, ours in switches)
        return [f"with torch.backends.cuda.sdp_kernel({enabled}):"]
    return [
        "from torch.nn.attention import SDPBackend, sdpa_kernel",
        f"with sdpa_kernel(SDPBackend.{_FUSED[backend]}):",
    ]


def _memory(case: Case) -> int:
    batch, heads, seq, kv, width = _sizes(case)
    scores = 2 * seq * kv if case.choices["backend"] in ("manual", "math") else 0
    return batch * heads * (2 * (seq + kv) * width + scores) * spec.item_size(case)


ATTENTION = Op(
    "attention",
    summary="Scaled dot-product attention. The manual backend has a phase for each of its three stages.",
    example="1x16x1024x64 --dtype fp16 --backend flash",
    usage="BxHxSxD",
    shapes=(("batch", "heads", "seq", "head_dim"),),
    dims=(Dim("kv", "seq", "Length of the keys and values"),),
    choices=(
        Choice("backend", ("auto", "manual", *_FUSED), "The implementation"),
        Choice("causal", spec.SWITCH, "Mask later positions", extra=True),
        spec.layout("transposed", help="transposed: stored as BxSxHxD, as models have it"),
        spec.BACKWARD,
    ),
    body=_body,
    memory=_memory,
    flops=lambda case: 4 * math.prod(_sizes(case)),
    needs_gpu=lambda case: "this backend" if case.choices["backend"] in ("efficient", "cudnn") else None,
)
