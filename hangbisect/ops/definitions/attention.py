"""The `attention` op: scaled dot-product attention, by any of its backends."""

import functools
import math
import re

from msgspec.structs import replace

from hangbisect.model.call import Call
from hangbisect.model.case import Case
from hangbisect.ops import spec
from hangbisect.ops.building import build_case
from hangbisect.ops.definitions.aten import tensor_tables
from hangbisect.ops.families import ATTENTION, Family
from hangbisect.ops.recorded_tensors import layout_of, require, shared_dtype
from hangbisect.ops.shapes import size_of
from hangbisect.ops.source import indented, random
from hangbisect.ops.spec import BlockReference, Body, Choice, Dim, Op, ScriptContext

_FUSED = {
    "math": "MATH",
    "flash": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
}
# Each recorded op's backend, and its arguments after q, k and v.
_RECORDED = {
    "_scaled_dot_product_flash_attention": ("flash", "dropout_p is_causal return_debug_mask"),
    "_scaled_dot_product_flash_attention_for_cpu": ("flash", "dropout_p is_causal"),
    "_scaled_dot_product_efficient_attention": ("efficient", "attn_bias compute_log_sumexp dropout_p is_causal"),
    "_scaled_dot_product_cudnn_attention": (
        "cudnn",
        "attn_bias compute_log_sumexp dropout_p is_causal return_debug_mask",
    ),
    "scaled_dot_product_attention": (None, "attn_mask dropout_p is_causal"),
}
_BACKEND_OP = re.compile(r"_?scaled_dot_product_(?:(flash|efficient|cudnn)_)?attention")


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
    # Each row of the result is a mean over the keys that it attends to, so its values shrink as keys are added.
    typical = f"{min(1, 4 / math.sqrt(kv)):.3g}"
    if causal:
        typical = f"4 / (torch.arange({seq})[rows, None] + 1).clamp(16, {max(kv, 16)}).sqrt()"
    row_values = max(kv, width, kv * width // seq)
    return Body(
        alloc, stages, BlockReference("qkv", "y.flatten(0, 1)", batch * heads, seq, row_values, want, typical)
    )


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


def _from_call(backend: str | None, further: str, call: Call) -> Case:
    q, k, v, *rest = call.args or []
    given = dict(zip(further.split(), rest, strict=False)) | call.kwargs
    batch, heads, _, width = q["shape"]
    require(k["shape"] == v["shape"] == [batch, heads, k["shape"][2], width])
    require(given.get("scale") is None or math.isclose(given["scale"] ** 2 * width, 1, rel_tol=1e-6))
    # With as many heads for the keys as for the queries, enable_gqa changes nothing.
    require({name for name in given if given[name]} <= {"is_causal", "scale", "enable_gqa", "compute_log_sumexp"})
    options = {
        "kv": k["shape"][2],
        "dtype": shared_dtype(q, k, v),
        "backend": backend or (call.backends[0] if len(call.backends) == 1 else "auto"),
        "causal": bool(given.get("is_causal")),
        "layout": layout_of("transposed", (0, 2, 1, 3), q, k, v),
    }
    return build_case(OP, q["shape"], options)


def _family(case: Case) -> Family | None:
    if case.choices["backend"] == "manual":
        return None
    names = {"queries": "seq", "heads": "heads", "batch": "batch", "keys": "kv", "width": "head_dim"}
    dims = {axis: (dim,) for axis, dim in names.items()}
    return Family(ATTENTION, "attention_axes", dims, ("queries", "heads", "batch"), {"batch": "samples"})


def _choosing_case(case: Case) -> Case | None:
    target, tensors = case.params.get("target", ""), tensor_tables(case)
    fused = _BACKEND_OP.match(target)
    if not fused or any(len(tensor["tensor"]) != 4 for tensor in tensors[:3]):
        return None
    backward = "backward" in target
    inputs = tensors[1:] if backward else tensors  # the result's gradient comes first
    query, key = ([size_of(size, case.dims) for size in tensor["tensor"]] for tensor in inputs[:2])
    options = {"kv": key[2], "dtype": case.choices["dtype"], "backend": fused[1], "backward": backward}
    return replace(build_case(OP, query, options), env=case.env, switches=case.switches)


OP = Op(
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
    recognisers={f"aten.{name}": functools.partial(_from_call, *form) for name, form in _RECORDED.items()},
    family=_family,
    choosing_case=_choosing_case,
)
