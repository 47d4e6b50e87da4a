"""Working around an overflow: the true result does not fit its dtype, so it has to stay in a wider one."""

from hangbisect.model.call import Call, tensors_in
from hangbisect.model.case import Change, Harm, Hook, Patch
from hangbisect.model.workaround import Workaround
from hangbisect.ops.families import ATTENTION, BATCHED_PRODUCTS, CONVOLUTIONS, PRODUCTS
from hangbisect.ops.shapes import find_dtype
from hangbisect.ops.spec import DTYPES
from hangbisect.remedies.methods import substitutes

_NORMS = ("layer_norm", "group_norm", "rms_norm", "batch_norm", "instance_norm")
# These ops refuse a wide value with a narrow weight. Other ops promote by themselves.
_REFUSING_MIXED_DTYPES = (
    *PRODUCTS,
    *BATCHED_PRODUCTS,
    "mv",
    "addmv",
    "dot",
    "prelu",
    *CONVOLUTIONS,
    *ATTENTION,
    *_NORMS,
)
# These are composed of the ops above, and under inference mode a trace shows them whole.
_MADE_OF_THOSE = ("linear", "matmul", "einsum", "conv", "native_", "_native_", "_scaled_dot", "cudnn_", "miopen_")
_CASTS = ("_to_copy", "to", "type_as")
_NO_COMPILING = Hook((), 'os.environ["TORCHDYNAMO_DISABLE"] = "1"  # compiled code would misread the wider results')


def overflow_workaround(call: Call) -> Workaround:
    """Return the workaround for an overflow in this call.

    That op and all matrix products give results in a wider dtype, which later ops keep. The weights are unchanged.
    """
    dtype = _result_dtype(call)
    wider = "fp32" if dtype == "fp16" else "fp64"  # bf16 has the range of fp32
    target = call.op.removeprefix("aten.")
    name = target.partition(".")[0]
    ops: tuple[str, ...] = _REFUSING_MIXED_DTYPES
    casts, widened = [], "products, convolutions and norms"
    if name in _CASTS:
        casts = [Hook(("_to_copy",), f"partial(cast_unless_it_overflows, dtype=torch.{DTYPES[dtype]})")]
        widened = f"casts that would overflow, {widened}"
    # An op that writes in place is as wide as the op that made its tensor.
    elif not (name in ops or name.startswith(_MADE_OF_THOSE) or name.endswith("_")):
        ops, widened = (target, *ops), f"{name}, {widened}"
    hooks = (*casts, Hook(ops, f"partial(widened, wider={substitutes(dtype, wider)})"), _NO_COMPILING)
    description = f"with the results of {widened} kept in {wider}, and any torch.compile turned off"
    patch = Patch("overflow", description, Harm.WIDER_DTYPE, hooks)
    return Workaround(f"an overflow of {dtype} in {call.op}", Change({}, {}, patches=(patch,)))


def _result_dtype(call: Call) -> str:
    """Return the dtype of the call's result: the one that it asks for, or else that of its first tensor."""
    values = [*(call.args or ()), *call.kwargs.values()]
    asked = [value["torch"] for value in values if isinstance(value, dict) and "torch" in value]
    operands = list(tensors_in(values))
    if call.op.startswith(("aten.type_as.", "aten.to.other")):
        operands.reverse()
    operands.sort(key=lambda tensor: not tensor["shape"])  # a scalar tensor counts last, as in torch
    return next(filter(None, map(find_dtype, [*asked, *(tensor["dtype"] for tensor in operands)])), "fp16")
