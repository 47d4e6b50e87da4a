"""The workarounds that leave an op's sizes as they are."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Callable

import torch

from .dispatch import autograd_sees_parts, running
from .exact import expected_result
from .op_calls import Arguments, Kernel, call_by_name, each, inputs_of, tensors, written_names

DEFINED_BY_DTYPE = (  # these ops depend on a dtype's limits, steps or bits, or on a rounded threshold
    "nan_to_num|nextafter|logit|pinv|matrix_rank|lstsq|quant|hist|round|floor_divide|remainder|fmod|threshold"
    "|shrink|hardtanh_backward|isclose|hash|_amp_|copy|grid_sampler|margin|_fused_"
    "|batch_norm_with_update|::batch_norm_backward"  # which choose a kernel by it, and cuDNN's takes fewer layouts
)


def on_copies(kernel: Kernel, op: Any, args: Arguments, copy: Callable[[Any], Any]) -> Any:
    """Call the op on `copy(tensor)` for each tensor.

    Whatever it writes to a copy is copied back to the original.
    """
    copies = each(copy, args)
    result, originals = kernel(copies), {}
    for name in written_names(op):
        for original, written in zip(tensors(args[name]), tensors(copies[name])):
            if written is not original:
                (original.data if name.startswith("running_") and "batch" in op.name() else original).copy_(written)
                originals[id(written)] = original
    return each(lambda t: originals.get(id(t), t), result)


def contiguous(kernel: Kernel, op: Any, args: Arguments) -> Any:
    if all(t.is_contiguous() for t in tensors(args)):
        return NotImplemented
    return on_copies(kernel, op, args, torch.Tensor.contiguous)


def laid_out(kernel: Kernel, op: Any, args: Arguments, innermost: dict[str, int]) -> Any:
    """Call the op on copies in which, for each argument in `innermost`, that axis is contiguous in memory."""
    turned = {name: args[name].movedim(dim, -1) for name, dim in innermost.items() if name in args}
    if all(t.is_contiguous() for t in turned.values()):
        return NotImplemented
    return kernel({**args, **{name: t.contiguous().movedim(-1, innermost[name]) for name, t in turned.items()}})


def widened(kernel: Kernel, op: Any, args: Arguments, wider: dict[Any, Any]) -> Any:
    """Call the op with each dtype in `wider` replaced by its wider one. The result is not cast back."""
    if not any(t.dtype in wider for t in tensors(args)):
        return NotImplemented
    dtypes = {name: wider.get(value, value) for name, value in args.items() if isinstance(value, torch.dtype)}
    args = {**args, **dtypes, **({"half_to_float": False} if "half_to_float" in args else {})}
    return on_copies(kernel, op, args, lambda t: t.to(wider.get(t.dtype, t.dtype)))


def in_wider_dtype(kernel: Kernel, op: Any, args: Arguments, wider: dict[Any, Any]) -> Any:
    """Compute in a wider dtype, if that only makes the op more exact. `exactly` rounds the result."""
    if not any(t.dtype in wider for t in tensors(args)):
        return NotImplemented
    expected = expected_result(op, args)
    has_number = any(
        kind in ("number", "Tensor") and not torch.is_tensor(args[name]) for name, kind in inputs_of(op)
    )
    is_mixed = has_number or len({t.dtype for t in tensors(args)}) > 1
    compares = not any(t.is_floating_point() or t.is_complex() for t in tensors(expected))
    has_own_rounding = args.get("rounding_mode") or args.get("eps", 0) is None
    if expected is None or (compares and is_mixed) or has_own_rounding or re.search(DEFINED_BY_DTYPE, op.name()):
        raise NotImplementedError(f"{op} may mean something else in another dtype")
    return widened(kernel, op, args, wider)


def cast_unless_it_overflows(kernel: Kernel, op: Any, args: Arguments, dtype: Any) -> Any:
    """Skip a cast to `dtype` that would turn finite values into inf. Casts in a backward pass are left alone."""
    source, is_backward = args["self"], torch._C._current_graph_task_id() != -1
    if args["dtype"] != dtype or not source.is_floating_point() or is_backward:
        return NotImplemented
    result = kernel(args)
    return kernel({**args, "dtype": source.dtype}) if result.isinf().sum() > source.isinf().sum().item() else result


def on_cpu(kernel: Kernel, op: Any, args: Arguments) -> Any:
    """Run the op on the CPU, in fp32 where that is safe: a CPU is slow in half precision, or lacks the kernel."""
    # These ops move data themselves, or give their backward pass buffers that only the same device can read.
    if args.get("device") or re.search("::copy_|log_sigmoid|ctc_loss|embedding_bag", op.name()):
        raise NotImplementedError(f"{op} depends on its device")

    def cpu_kernel(moved: Arguments) -> Any:
        halves, result = dict.fromkeys((torch.float16, torch.bfloat16), torch.float32), NotImplemented
        try:
            with contextlib.suppress(NotImplementedError):
                # A GPU works out a grid's coordinates in fp32, and a CPU in their own dtype.
                result = (widened if "grid_sampler" in op.name() else in_wider_dtype)(kernel, op, moved, halves)
            return kernel(moved) if result is NotImplemented else result
        except RuntimeError as error:  # a CPU's kernel may support fewer calls than a GPU's
            raise NotImplementedError(str(error)) from error

    result = on_copies(cpu_kernel, op, args, lambda t: t.cpu().contiguous())  # some misread other layouts
    if expected_result(op, args) is not None:
        return result  # `exactly` moves it back to the device
    device = next((t.device for t in tensors(args) if not t.is_cpu), "cpu")
    if "unique" in op.name():  # a CPU also fills the results that were not asked for
        wanted = (True, args.get("return_inverse"), args.get("return_counts"))
        result = tuple(part if is_wanted else part.new_empty(0) for part, is_wanted in zip(result, wanted))
    return each(lambda t: t.new_empty_strided(t.shape, t.stride(), device=device).copy_(t), result)


def from_simpler_ops(kernel: Kernel, op: Any, args: Arguments) -> Any:
    """Decompose the op into simpler ones as torch.compile does, so that its own kernel is never run."""
    decomposition = torch._decomp.decomposition_table.get(op)
    if decomposition is None or autograd_sees_parts(op, args):  # some parts have no backward pass
        raise NotImplementedError(f"torch cannot take {op} apart")
    if "view" in op.name() or (op._schema.is_mutable and not tensors(args)[0].is_floating_point()):
        raise NotImplementedError(f"the parts of {op} accept other strides and dtypes than it does")
    try:
        with running(op, may_use_kernel=False), torch._C._DisableAutocast():
            return call_by_name(decomposition, op, args)
    except (TypeError, ValueError, AssertionError) as error:
        raise NotImplementedError(f"torch cannot take this call of {op} apart") from error


def native_batch_norm(kernel: Kernel, op: Any, args: Arguments) -> Any:
    """Use torch's own kernel, and not cuDNN's or MIOpen's."""
    *operands, _cudnn_enabled = args.values()
    return torch.native_batch_norm(*operands)[0] if args["input"].numel() else NotImplemented
