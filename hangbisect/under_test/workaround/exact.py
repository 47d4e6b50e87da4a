"""Makes a workaround's results match the op's own in dtypes, strides, aliasing, out= and random numbers."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable

import torch

from .op_calls import Arguments, Kernel, call_by_name, each, inputs_of, is_pointwise, tensors, written_names


def exactly(method: Any, may_be_random: bool = False) -> Any:
    """Wrap a workaround so that its results have the op's own dtypes and strides, and it refuses calls in doubt."""

    def exact_method(kernel: Kernel, op: Any, args: Arguments) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in op.tags and args.get("dropout_p") != 0
        if is_random and not may_be_random:
            raise NotImplementedError(f"{op} would draw other random numbers")
        if "as_strided" in op.name():
            raise NotImplementedError(f"{op} reads its input's memory as it lies")
        if op.name().endswith("_attention_forward"):
            raise NotImplementedError(f"{op} takes few dtypes, and returns the state of its random numbers")
        if "ihfft" in op.name():
            raise NotImplementedError(f"{op} returns a conjugate view, which a copy between devices may misread")
        refuse_doubtful_writes(op, args)
        expected = expected_result(op, args)
        result = method(kernel, op, args)
        if result is NotImplemented or expected is None or any(value.alias_info for value in op._schema.returns):
            return result
        pairs = zip(result, expected) if isinstance(result, (tuple, list)) else [(result, expected)]
        shapes = [(part.shape, model.shape) for part, model in pairs if len(tensors([part, model])) == 2]
        has_written = op._schema.is_mutable or args.get("training")  # then it must not be run a second time
        if not has_written and any(shape != wanted for shape, wanted in shapes):
            raise NotImplementedError(f"{op} gave a result of another shape")
        return conformed(result, expected, tensors(args))

    # The first use imports much of torch. Inside an op that would look like a hang, and hold a lock across a fork.
    fake_result(torch.ops.aten.neg.default, (("tensor", (1,), (1,), torch.float32, "cpu"),), ())
    return exact_method


def refuse_doubtful_writes(op: Any, args: Arguments) -> None:
    """Raise NotImplementedError for a write that torch might refuse, but would miss on copies or in pieces."""

    def span(t: Any) -> range:
        last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride()))
        return range(t.data_ptr(), t.data_ptr() + (last + 1) * t.element_size() if t.numel() else 0)

    for name in written_names(op):
        if isinstance(args[name], list):
            raise NotImplementedError(f"{op} keeps the version counters of a list itself")
        for target in tensors(args[name]):
            is_broadcast = name == "self" and is_pointwise(op)
            if is_broadcast and torch.broadcast_shapes(*(t.shape for t in tensors(args))) != target.shape:
                raise NotImplementedError(f"{op} writes to a tensor that is too small")
            if any(size > 1 and stride == 0 for size, stride in zip(target.shape, target.stride())):
                raise NotImplementedError(f"{op} writes to an expanded tensor")
            for other in tensors([value for other_name, value in args.items() if other_name != name]):
                ours, theirs = span(target), span(other)
                is_same = (ours, target.shape, target.stride()) == (theirs, other.shape, other.stride())
                is_harmless = is_same and is_pointwise(op)
                if max(ours.start, theirs.start) < min(ours.stop, theirs.stop) and not is_harmless:
                    raise NotImplementedError(f"{op} writes to memory that it reads")


def expected_result(op: Any, args: Arguments) -> Any:
    """Return the op's result as the fake tensors that torch.compile expects. None if data decides its size."""

    def described(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return "tensor", tuple(value.shape), value.stride(), value.dtype, value.device
        return ("list", *map(described, value)) if isinstance(value, (list, tuple)) else (type(value), value)

    if any(type(t).__name__ in ("FakeTensor", "FunctionalTensor") for t in tensors(args)):  # it is being compiled
        with torch.fx.experimental.proxy_tensor.disable_proxy_modes_tracing(), torch.no_grad():
            return call_by_name(op, op, args)
    backends = torch.backends
    settings = (  # those that the result's dtype and strides depend on
        *(getattr(backends.cuda, f"{name}_sdp_enabled")() for name in ("flash", "mem_efficient", "cudnn", "math")),
        *(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")),
        backends.cudnn.enabled,
        backends.mkldnn.enabled,
    )
    result = fake_result(op, tuple(described(args[name]) for name, _ in inputs_of(op)), settings)
    if isinstance(result, str):
        raise NotImplementedError(f"the result of {op} cannot be matched: {result}")
    return result


@functools.lru_cache(4096)
def fake_result(op: Any, described: tuple[Any, ...], settings: tuple[Any, ...]) -> Any:
    """Run the op on fake tensors, which launches no kernel. Return the result, or the error's text."""
    from torch._subclasses import fake_tensor
    from torch.utils._python_dispatch import _disable_current_modes

    def made(kind: Any, *facts: Any) -> Any:
        if kind == "tensor":
            return torch.empty_strided(facts[0], facts[1], dtype=facts[2], device=facts[3])
        return [made(*item) for item in facts] if kind == "list" else facts[0]

    def silence(record: Any) -> bool:
        return False

    fake_tensor.log.addFilter(silence)
    try:
        with _disable_current_modes(), fake_tensor.FakeTensorMode(allow_fallback_kernels=False):
            args = {name: made(*value) for (name, _), value in zip(inputs_of(op), described)}
            if is_reordered_by_cufft(op, args):
                return "its strides depend on the order of its dims in memory"
            result = call_by_name(op, op, args)
            is_view = any(torch._C._is_alias_of(part, t) for part in tensors(result) for t in tensors(args))
            if torch.Tag.inplace_view in op.tags or (is_view and not op._schema.is_mutable):
                return "it is a view"
            result = each(functools.partial(with_kernels_strides, op, args), result)
            overlaps = not op._schema.is_mutable and any(map(overlaps_itself, tensors(result)))
            return "its fake result overlaps itself" if overlaps else result
    except (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException):
        return None
    except Exception as error:
        return str(error).partition("\n")[0]
    finally:
        fake_tensor.log.removeFilter(silence)


def is_reordered_by_cufft(op: Any, args: Arguments) -> bool:
    """Return whether it is an FFT on a GPU whose dims the kernel sorts by their strides. Fake tensors do not."""
    if not re.search(r"::(fft_\w+[2n]|_fft_c2c)$", op.name()) or not args["self"].is_cuda:
        return False
    source = args["self"]
    strides = [source.stride(dim) for dim in args["dim"] or range(source.ndim) if source.size(dim) > 1]
    return strides != sorted(strides, reverse=True)


def overlaps_itself(t: Any) -> bool:
    """Return whether two elements may share an address, as in the fake result of an FFT over unsorted dims."""
    span = 1
    for stride, size in sorted((stride, size) for stride, size in zip(t.stride(), t.shape) if size > 1):
        if stride < span:
            return bool(t.numel())
        span += stride * (size - 1)
    return False


def with_kernels_strides(op: Any, args: Arguments, fake: Any) -> Any:
    """Correct a fake result's strides, for the ops whose real kernels were seen to choose others."""
    contiguous = r"(mse_loss|huber_loss|l1_loss|softmax|layer_norm|glu)_backward|::nll_loss"
    contiguous += "|log_sigmoid(_forward)?$" if fake.is_cpu else ""
    as_its_input = r"batch_norm|group_norm|max_unpool2d|channel_shuffle|pad[23]d|::pad$"  # or else contiguous
    if re.search(contiguous + r"|pow\.Scalar", op.name()):
        return fake.contiguous()
    if re.search(as_its_input, op.name()) and fake.is_cpu and args.get("mode") != "circular":
        source = args["input" if "input" in args else "self"]
        layout = torch._prims_common.suggest_memory_format(source if fake.ndim == source.ndim else fake)
        return torch.empty_like(fake, memory_format=layout)
    if fake.is_cuda and fake.ndim > 1 and tensors(args) and (layout := layout_on_a_gpu(op, args)):
        return torch.empty_like(fake, memory_format=layout)
    if op.name().startswith("aten::ldexp.") and fake.is_cuda:  # a product with a contiguous power of 2
        return torch.empty_like(args["self"] * args["other"].new_empty(args["other"].shape), dtype=fake.dtype)
    is_like_add = is_pointwise(op) and not re.search("(?<!dropout)_backward|masked_fill|rsub", op.name())
    if is_like_add and len(tensors(args)) == 2 and not op._schema.is_mutable:
        return torch.empty_like(torch.add(*tensors(args)), dtype=fake.dtype)
    return fake


def layout_on_a_gpu(op: Any, args: Arguments) -> Any:
    """Return the memory format in which a GPU's kernel gives this op's result, where fake tensors may not."""
    first = tensors(args)[0]
    if re.search(r"upsample_(?!.*backward)|native_dropout_backward", op.name()):
        return torch._prims_common.suggest_memory_format(first)
    if op.name().endswith(("::native_batch_norm_backward", "::batch_norm_backward")):
        last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(first.ndim)
        is_kept = args.get("train", args.get("update")) and last and args["input"].is_contiguous(memory_format=last)
        return last if is_kept else torch.contiguous_format
    return torch.contiguous_format if re.search("pixel_(un)?shuffle", op.name()) else None


def conformed(result: Any, expected: Any, inputs: list[Any]) -> Any:
    """Return the result with the expected dtypes, strides and devices, in memory of its own."""
    if isinstance(result, (tuple, list)):
        return type(expected)(conformed(part, model, inputs) for part, model in zip(result, expected))
    if not isinstance(result, torch.Tensor) or expected is None:
        return result
    if result.shape != expected.shape:
        return result.to(expected.device, expected.dtype)
    form = (expected.dtype, expected.device, expected.stride(), 0)
    is_right = (result.dtype, result.device, result.stride(), result.storage_offset()) == form
    if is_right and not any(torch._C._is_alias_of(result, t) for t in inputs):
        return result
    right = result.new_empty_strided(result.shape, expected.stride(), dtype=expected.dtype, device=expected.device)
    return right.copy_(result)


def write_out(compute: Callable[[Arguments], Any], form: Any, op: Any, args: Arguments) -> Any:
    """Handle a call with out= by `compute`, which takes the other arguments.

    Return NotImplemented to leave it to torch.
    """
    inputs = {name: args[name] for name, _ in inputs_of(op)}
    outs = [value for name, value in args.items() if name not in inputs]
    try:
        refuse_doubtful_writes(form, args)
        expected = tensors(expected_result(op, inputs))
    except NotImplementedError:
        return NotImplemented
    if [(t.dtype, t.device) for t in expected] != [(t.dtype, t.device) for t in outs]:
        return NotImplemented  # the op may compute in the dtype of its out=
    device = "CUDA" if outs[0].is_cuda else "CPU"
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(form.name(), device):
        return NotImplemented  # so torch refuses it
    resized = [model for model, out in zip(expected, outs) if model.shape != out.shape]
    if not is_pointwise(op) and not all(model.is_contiguous() for model in resized):
        return NotImplemented  # each kernel has its own way to lay out an out= that it resizes
    result = compute(inputs)
    if result is NotImplemented:
        return result
    for out, part in zip(outs, tensors(result)):
        if out.shape != part.shape:
            torch._prims_common.wrappers._maybe_resize_out(out, part.shape)  # which warns as torch does
            out.as_strided_(part.shape, part.stride())
        out.copy_(part)
    return outs[0] if len(outs) == 1 else tuple(outs)
