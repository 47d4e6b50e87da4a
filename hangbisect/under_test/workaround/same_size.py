"""The methods that leave an op's sizes as they are."""

from __future__ import annotations

import threading
from typing import Any, Callable

import torch

from .dispatch import STRICT, Arguments, Call, tensors

BACKEND_LOCK = threading.RLock()  # the choice of a backend is global


def each(change: Callable[[Any], Any], value: Any) -> Any:
    return type(value)(map(change, value)) if type(value) in (list, tuple) else change(value)


def on_copies(call: Call, op: Any, a: Arguments, copy: Callable[[Any], Any]) -> Any:
    """Call the op on `copy` of each tensor. What it writes to a copy goes back to the original."""
    b = {name: each(lambda t: copy(t) if isinstance(t, torch.Tensor) else t, value) for name, value in a.items()}
    result, originals = call(b), {}
    for formal in op._schema.arguments:
        # Batch norms update their statistics without saying so in the schema.
        if (formal.alias_info and formal.alias_info.is_write) or formal.name.startswith("running_"):
            for original, written in zip(tensors({"": a[formal.name]}), tensors({"": b[formal.name]})):
                if written is not original:
                    (original.resize_(written.shape) if formal.is_out else original).copy_(written)
                    originals[id(written)] = original
    return each(lambda t: originals.get(id(t), t), result)


def contiguous(call: Call, op: Any, a: Arguments) -> Any:
    return on_copies(call, op, a, torch.Tensor.contiguous)


def laid_out(call: Call, op: Any, a: Arguments, innermost: dict[str, int]) -> Any:
    """`innermost` has, for each argument, the axis whose values are to lie side by side in memory."""
    moved = {name: a[name].movedim(n, -1).contiguous().movedim(-1, n) for name, n in innermost.items() if name in a}
    return each(lambda t: t if t is None else t.contiguous(), call({**a, **moved}))


def kept_in_dtype(call: Call, op: Any, a: Arguments, dtypes: dict[Any, Any]) -> Any:
    """Each of the `dtypes` gives way to its substitute, in the result too."""
    if not any(t.ndim and t.is_floating_point() for t in tensors(a)):
        return call(a)  # such as a kernel that casts a number
    b = {name: dtypes.get(value, value) if isinstance(value, torch.dtype) else value for name, value in a.items()}
    if b.get("half_to_float"):
        b["half_to_float"] = a["self"].dtype not in dtypes
    return on_copies(call, op, b, lambda t: t.to(dtypes.get(t.dtype, t.dtype)))


def in_dtype(call: Call, op: Any, a: Arguments, dtypes: dict[Any, Any]) -> Any:
    """As `kept_in_dtype`, but the result has the dtype that the program expects."""
    given = {t.dtype for t in tensors(a) if t.ndim}
    asked = a.get("dtype") or a.get("input_dtype") or (torch.float32 if a.get("half_to_float") else None)
    promoted = torch.Tag.pointwise in op.tags or op.name() == "aten::cat"
    if not {*given, asked} & dtypes.keys():
        return call(a)
    back = {dtypes[own]: own for own in ([asked] if asked else [*dtypes, *given]) if own in dtypes}

    def cast_back(t: Any) -> Any:
        return t.to(back[t.dtype]) if isinstance(t, torch.Tensor) and t.dtype in back else t

    result = kept_in_dtype(call, op, a, dtypes)
    if promoted and given & back.keys():
        return result
    if "_norm" in op.name() and isinstance(result, tuple):
        return (cast_back(result[0]), *result[1:])  # the statistics need their digits
    return each(cast_back, result)


def on_cpu(call: Call, op: Any, a: Arguments) -> Any:
    """In fp32, since a CPU is slow in half precision, or lacks the kernel."""
    device = next(t.device for t in tensors(a) if t.is_cuda)
    halves = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
    result = on_copies(lambda b: in_dtype(call, op, b, halves), op, a, torch.Tensor.cpu)
    return each(lambda t: t.to(device) if isinstance(t, torch.Tensor) else t, result)


def from_simpler_ops(call: Call, op: Any, a: Arguments) -> Any:
    """As torch.compile takes the op apart, so its own kernel is never run."""
    decomposition = torch._decomp.decomposition_table.get(op)
    if decomposition is None and STRICT:
        raise NotImplementedError(f"torch cannot take {op} apart")
    if decomposition is None:
        return call(a)
    named = {formal.name: a[formal.name] for formal in op._schema.arguments if formal.kwarg_only}
    result = decomposition(*(value for name, value in a.items() if name not in named), **named)
    return each(lambda t: t.contiguous() if isinstance(t, torch.Tensor) and "normalized_shape" in a else t, result)


def native_batch_norm(call: Call, op: Any, a: Arguments) -> Any:
    return torch.native_batch_norm(*list(a.values())[:-1])[0] if a["input"].numel() else call(a)


def with_backends(call: Call, op: Any, a: Arguments, **enabled: bool) -> Any:
    """These backends of attention are on or off for this call, whatever the program chose."""
    cuda = torch.backends.cuda
    with BACKEND_LOCK:
        before = {name: getattr(cuda, f"{name}_sdp_enabled")() for name in enabled}
        try:
            for name, value in enabled.items():
                getattr(cuda, f"enable_{name}_sdp")(value)
            return call(a)
        finally:
            for name, value in before.items():
                getattr(cuda, f"enable_{name}_sdp")(value)


def after(call: Call, op: Any, a: Arguments, prepare: Callable[[], None]) -> Any:
    prepare()
    return call(a)
