"""Working around an overflow: the true result does not fit its dtype, so it has to stay in a wider one."""

from hangbisect.model.case import Change, Harm, Hook, Patch
from hangbisect.model.workaround import Workaround
from hangbisect.ops.families import ATTENTION, BATCHED_PRODUCTS, CONVOLUTIONS, PRODUCTS
from hangbisect.remedies.methods import substitutes

_NORMS = ("layer_norm", "group_norm", "rms_norm", "batch_norm", "instance_norm")
# Where a wide value meets a narrow weight, these refuse. Other ops promote by themselves.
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
# These are made of the ops above, and a trace shows them whole under inference mode.
_MADE_OF_THOSE = ("linear", "matmul", "einsum", "conv", "native_", "_native_", "_scaled_dot", "cudnn_", "miopen_")


def overflow_workaround(op_name: str, dtype: str) -> Workaround:
    """`op_name` is as in `aten.addmm.default`, and `dtype` is `fp16`, `bf16` or `fp32`.

    That op and the products give wide results, which the ops after them keep. The weights stay as they are.
    """
    wider = "fp32" if dtype == "fp16" else "fp64"  # bf16 has the range of fp32
    target = op_name.removeprefix("aten.")
    name = target.partition(".")[0]
    # An op that writes in place is as wide as the op that made its tensor.
    covered = name in _REFUSING_MIXED_DTYPES or name.startswith(_MADE_OF_THOSE) or name.endswith("_")
    ops = _REFUSING_MIXED_DTYPES if covered else (target, *_REFUSING_MIXED_DTYPES)
    hook = Hook(ops, f"partial(kept_in_dtype, dtypes={substitutes(dtype, wider)})")
    description = (
        f"with the results of products, convolutions{'' if covered else f', {name}'} and norms kept in {wider}"
    )
    patch = Patch("overflow", description, Harm.WIDER_DTYPE, (hook,))
    return Workaround(f"an overflow of {dtype} in {op_name}", Change({}, {}, patches=(patch,)))
