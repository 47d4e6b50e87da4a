"""Inserts workaround functions (`method`s) between autograd and an op's kernel. Other ops are not touched."""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from functools import partial
from numbers import Number
from typing import Any, Iterator

import torch

from .exact import write_out
from .op_calls import Arguments, Kernel, inputs_of, tensors

STRICT = False  # hangbisect sets this to verify the file: a call that no workaround can handle then raises


def add_hook(names: list[str], device: str, method: Any, only_if: Any = None) -> None:
    """Send these ops, and their out= forms, through `method` on this device, wherever `only_if(op, args)` holds.

    `method(kernel, op, args)` computes what `kernel(args)` would, in another way. It returns NotImplemented if that
    call needs no change, and raises NotImplementedError if it cannot give the op's own result.
    """
    hooked = vars(torch).setdefault("_workarounds", {})  # shared with any other workaround.py
    for op, *with_out in filter(None, map(forms_of, names)):
        if op not in hooked:
            hooked[op] = []
            for form in [op] if is_composite(op, device) else [op, *with_out]:
                intercept(form, op, device)
        hooked[op].append((device, method, only_if))


def forms_of(name: str) -> list[Any]:
    """Return the op with a name such as `add.Tensor`, then its out= forms. Empty if this torch lacks it."""
    packet_name, _, overload = name.partition(".")
    packet = getattr(torch.ops.aten, packet_name, None)
    named = getattr(packet, overload or "default", None)
    if packet is None or named is None:
        return []
    forms = [named, *(getattr(packet, other) for other in packet.overloads())]
    alike = [
        form for form in forms if inputs_of(form) == inputs_of(named) and torch._C._dispatch_has_kernel(form.name())
    ]
    with_out = [form for form in dict.fromkeys(alike) if any(formal.is_out for formal in form._schema.arguments)]
    plain = [form for form in alike if form not in with_out]
    return [plain[0], *with_out] if plain else []


def has_kernel(op: Any, key: Any) -> Any:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def is_composite(op: Any, device: str) -> bool:
    """Return whether torch builds this op from other ops, and so decomposes it before autograd sees it."""
    return has_kernel(op, "CompositeImplicitAutograd") and not has_kernel(op, device.upper())


def autograd_sees_parts(op: Any, args: Arguments) -> bool:
    """Return whether autograd will record the ops that a workaround calls, instead of this op."""
    needing = [t for t in tensors(args) if t.requires_grad and torch.is_grad_enabled()]
    return bool(needing) and is_composite(op, needing[0].device.type)


def this_thread() -> dict[Any, bool]:
    """Return the ops whose workarounds are running in this thread, and whether each may use its own kernel."""
    ops: dict[Any, bool] = vars(vars(torch).setdefault("_workarounds_running", threading.local()))
    return ops


@contextlib.contextmanager
def running(op: Any, may_use_kernel: bool = True) -> Iterator[None]:
    """Mark the op's workaround as running, so that its own calls of the op, as in a cast, do not recurse."""
    ops = this_thread()
    before = dict(ops)
    ops[op.overloadpacket] = may_use_kernel
    try:
        yield
    finally:
        ops.clear()
        ops.update(before)


def is_ordinary(op: Any, tensor: Any) -> bool:
    """Return whether a workaround may handle this tensor: only a plain dense one.

    The compiler's fake tensors count for attention, whose backend is chosen once, at compile time.
    """
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor") and "product_attention" in op.name()
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def methods_for(op: Any, args: Arguments, first: int = 0) -> list[tuple[int, Any]]:
    """Return the workarounds that apply to this call, from number `first` on, each with its number."""
    hooks, given, found = torch._workarounds.get(op, [])[first:], tensors(args), []
    if hooks and all(is_ordinary(op, t) for t in given):
        for number, (device, method, only_if) in enumerate(hooks, first):
            with contextlib.suppress(LookupError, ValueError):  # arguments that torch will refuse
                if any(t.device.type == device for t in given) and (only_if is None or only_if(op, args)):
                    found.append((number, method))
    return found


def try_methods(kernel: Kernel, op: Any, args: Arguments, first: int = 0) -> Any:
    """Return the result of the first workaround that handles the call, or NotImplemented.

    The kernel calls that it makes go through the later workarounds.
    """
    refusal = None
    for number, method in methods_for(op, args, first):
        try:
            with running(op):
                result = method(partial(with_methods, kernel, op, first=number + 1), op, args)
        except NotImplementedError as error:
            result, refusal = NotImplemented, str(error)
        if result is not NotImplemented:
            return result
    if STRICT and refusal and not first:
        raise NotImplementedError(refusal)
    return NotImplemented


def with_methods(kernel: Kernel, op: Any, args: Arguments, first: int = 0) -> Any:
    result = try_methods(kernel, op, args, first)
    return kernel(args) if result is NotImplemented else result


def numbers_as_tensors(op: Any, args: Arguments) -> Arguments:
    """Turn each number that was passed for a tensor back into one, unless the op takes numbers from Python."""
    numbers = [name for name, kind in inputs_of(op) if kind == "Tensor" and isinstance(args[name], Number)]
    if not numbers or torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return args

    def as_tensor(number: Any) -> Any:
        other = next((t for t in reversed(operands) if t.dtype != torch.bool), number)
        exact = torch.tensor(number, dtype=type(number), device="cpu")
        promoted = torch.result_type(other, number)
        return exact if torch.result_type(other, exact) == promoted else exact.to(promoted)

    operands = tensors([args[name] for name, _ in inputs_of(op)])
    return {**args, **{name: as_tensor(args[name]) for name in numbers}}


def call_backend(op: Any, keys: Any, args: Arguments) -> Any:
    """Run the op's own kernel."""
    key = torch._C.DispatchKey
    keys &= torch._C._dispatch_keyset_full_after(key.BackendSelect)
    if not any(kind == "Tensor" and not torch.is_tensor(args[name]) for name, kind in inputs_of(op)):
        return op.redispatch(keys, **args)
    own = keys.remove(key.PythonDispatcher).highestPriorityTypeId()  # redispatch takes no number for a tensor
    shared = key.CompositeExplicitAutogradNonFunctional, key.CompositeExplicitAutograd
    return op._op_dk(next(filter(partial(has_kernel, op), (own, *shared, key.CompositeImplicitAutograd))), **args)


def intercept(form: Any, op: Any, device: str) -> None:
    """Register a kernel for `form` (`op` or an out= variant) that sends its calls through `op`'s workarounds."""
    key = torch._C.DispatchKey
    defaults = {formal.name: formal.default_value for formal in form._schema.arguments}
    outs = [formal.name for formal in form._schema.arguments if formal.is_out]

    def backend(args: Arguments) -> Any:  # a workaround may have moved the tensors
        on_gpu = any(t.is_cuda for t in tensors(args))
        return call_backend(op, torch._C.DispatchKeySet(key.CUDA if on_gpu else key.CPU), args)

    def composite(args: Arguments) -> Any:
        return op._op_dk(key.CompositeImplicitAutograd, **args)

    def by_methods(kernel: Kernel, args: Arguments) -> Any:
        if op.overloadpacket in this_thread():
            if not this_thread()[op.overloadpacket]:
                raise NotImplementedError(f"torch cannot compute {op} without its own kernel")
            return NotImplemented
        if not outs:
            return try_methods(kernel, op, args)
        inputs = {name: value for name, value in args.items() if name not in outs}
        if not methods_for(op, inputs) or not all(is_ordinary(op, t) for t in tensors(args)):
            return NotImplemented
        return write_out(partial(try_methods, kernel, op), form, op, args)

    def handle(keys: Any, above_autograd: bool, positional: Any, named: Any) -> Any:
        args = numbers_as_tensors(form, {**defaults, **dict(zip(defaults, positional)), **named})
        beneath = contextlib.nullcontext if above_autograd else torch._C._AutoDispatchBelowADInplaceOrView
        with torch._C.DisableTorchFunction():
            with beneath():  # so that our own copies bump no version counter
                result = by_methods(composite if above_autograd else backend, args)
            if result is not NotImplemented:
                return result
            return composite(args) if above_autograd else call_backend(form, keys, args)

    def kernel(above_autograd: bool, keys: Any, /, *positional: Any, **named: Any) -> Any:
        # Hide these lines from torch.compile, which would take them for part of the model.
        may_compile = hasattr(sys.modules.get("torch._dynamo"), "disable")
        return (uncompiled if may_compile else handle)(keys, above_autograd, positional, named)

    uncompiled = torch._disable_dynamo(handle)
    library = torch.library.Library("aten", "IMPL")
    vars(torch).setdefault("_workarounds_libraries", []).append(library)  # keeps the kernel registered
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the warning that one of torch's kernels is overridden
        library.impl(form, partial(kernel, False), "BackendSelect", with_keyset=True)  # just above the kernel
        if form is op and is_composite(op, device):
            library.impl(op, partial(kernel, True), "Autograd" + device.upper(), with_keyset=True)
