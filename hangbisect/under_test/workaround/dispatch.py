"""Putting methods between autograd and an op's kernel. Other ops are not touched.

A method is `method(call, op, a)`: it gives the result of `call(a)`, by calling `call` in some other way.
"""

from __future__ import annotations

import sys
import warnings
from functools import partial
from typing import Any, Callable, Dict

import torch

Arguments = Dict[str, Any]  # of one call of an op, by their names in its schema
Call = Callable[[Arguments], Any]
STRICT = False  # hangbisect sets this to verify the file: a call that may fail is then refused


def add_hook(names: list[str], device: str, method: Any, when: Any = None) -> None:
    """From now on these ops go through `method` on this device, wherever `when(op, a)` holds."""
    hooked = vars(torch).setdefault("_workarounds", {})  # shared with any other workaround.py
    for name, _, overload in (name.partition(".") for name in names):
        op = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
        if op is not None:
            if op not in hooked:
                hooked[op] = []
                intercept(op, device)
            hooked[op].append((device, method, when))


def tensors(a: Arguments) -> list[Any]:
    values = (item for value in a.values() for item in (value if isinstance(value, list) else [value]))
    return [value for value in values if isinstance(value, torch.Tensor)]


def with_methods(call: Call, op: Any, a: Arguments, first: int = 0) -> Any:
    """Each method sees the calls that the one before it makes. Sparse, fake and other such tensors see none."""
    methods, plain = torch._workarounds[op][first:], torch.Tensor.__torch_dispatch__
    given = tensors(a) if methods else []
    if all(type(t).__torch_dispatch__ is plain and t.layout is torch.strided and not t.is_nested for t in given):
        for following, (device, method, when) in enumerate(methods, first + 1):
            if any(getattr(t, "is_" + device) for t in given) and (when is None or when(op, a)):
                return method(partial(with_methods, call, op, first=following), op, a)
    return call(a)


def intercept(op: Any, device: str) -> None:
    key, has_kernel = torch._C.DispatchKey, partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    defaults = {formal.name: formal.default_value for formal in op._schema.arguments}
    operands = [formal.name for formal in op._schema.arguments if str(formal.type) == "Tensor"]
    lower_keys = torch._C._dispatch_keyset_full_after(key.BackendSelect)

    def backend(keys: Any, a: Arguments, b: Arguments) -> Any:
        if b is not a:  # a method may have moved the tensors
            keys = torch._C.DispatchKeySet(key.CUDA if any(t.is_cuda for t in tensors(b)) else key.CPU)
        if not any(isinstance(b[name], (int, float, complex)) for name in operands):
            return op.redispatch(keys & lower_keys, **b)
        own = (keys & lower_keys).remove(key.PythonDispatcher).highestPriorityTypeId()  # redispatch takes no number
        shared = key.CompositeExplicitAutogradNonFunctional, key.CompositeExplicitAutograd
        return op._op_dk(next(filter(has_kernel, (own, *shared, key.CompositeImplicitAutograd))), **b)

    def composite(keys: Any, a: Arguments, b: Arguments) -> Any:
        return op._op_dk(key.CompositeImplicitAutograd, **b)

    def handle(beneath: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        a = {**defaults, **dict(zip(defaults, args)), **kwargs}
        with torch._C.DisableTorchFunction():
            return with_methods(partial(beneath, keys, a), op, a)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        # The compiler would take these lines for the model's.
        may_compile = hasattr(sys.modules.get("torch._dynamo"), "disable")
        return (uncompiled if may_compile else handle)(*args, **kwargs)

    uncompiled = torch._disable_dynamo(handle)
    kernel.library = library = torch.library.Library("aten", "IMPL")  # type: ignore[attr-defined]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel of torch's is overridden
        library.impl(op, partial(kernel, backend), "BackendSelect", with_keyset=True)  # just above the kernel
        if has_kernel(key.CompositeImplicitAutograd) and not has_kernel(device.upper()):
            # An op that is made of others has come apart by then, except under inference mode.
            library.impl(op, partial(kernel, composite), "Autograd" + device.upper(), with_keyset=True)
