# Written by hangbisect; it needs only torch. It works around:
#
#   matmul 40x1x1 fp32
#       now in pieces of at most 32 rows
#
# Seen on: torch 2.13.0+cpu, AMD EPYC
# Put `import workaround` at the top of the program, or run it as:  python workaround.py -- COMMAND...

from __future__ import annotations

import importlib.util
import inspect
import math
import os
import shutil
import signal
import sys
import tempfile
import warnings
from functools import partial
from types import SimpleNamespace
from typing import Any, Callable, Dict, NamedTuple, NoReturn


def apply():
    global torch
    import torch

    notice_changes('2.13.0+cpu', None)
    mend(
        ['addmm', 'mm'],
        'cpu',
        partial(in_pieces, axes=matrix_axes, most={'rows': 32, 'inner': 1, 'columns': 1, 'batch': 1}),
        when=lambda op, a: beyond([{'inner': 1, 'rows': 32, 'columns': 1, 'batch': 1}], matrix_axes(op, a)),
    )
    mend(
        ['addmm.out', 'mm.out'],
        'cpu',
        partial(into_out, method=partial(in_pieces, axes=matrix_axes, most={'rows': 32, 'inner': 1, 'columns': 1, 'batch': 1})),
        when=lambda op, a: beyond([{'inner': 1, 'rows': 32, 'columns': 1, 'batch': 1}], matrix_axes(op, a)),
    )
    wrap_if_replaced(torch.nn.functional, "linear", wrapped_linear)


Arguments = Dict[str, Any]  # of one call of an op, by their names in its schema


Call = Callable[[Arguments], Any]


STRICT = False  # hangbisect sets this to verify the file: a call that may fail is then refused


def mend(names: list[str], device: str, method: Any, when: Any = None) -> None:
    """From now on these ops go through `method` on this device, wherever `when(op, a)` holds."""
    mended = vars(torch).setdefault("_workarounds", {})  # shared with any other workaround.py
    for name, _, overload in (name.partition(".") for name in names):
        op = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
        if op is not None:
            if op not in mended:
                mended[op] = []
                intercept(op, device)
            mended[op].append((device, method, when))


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


class Axis(NamedTuple):
    size: int
    inputs: dict[str, int] | None = None  # where it lies in each argument. With none, it cannot be cut
    outputs: tuple[int | None, ...] = ()  # the same for each result, or None where the pieces add up
    grain: int = 1  # a piece is a multiple of this
    cut: Any = None  # what does the cutting, where `in_slices` does not


def beyond(passes: list[dict[str, int]], axes: dict[str, Axis]) -> bool:
    """Whether a call is larger, in some way, than each of those that were seen to pass."""
    return all(any(axis.size > sizes.get(name, 1) for name, axis in axes.items()) for sizes in passes)


def in_pieces(call: Call, op: Any, a: Arguments, axes: Any, most: dict[str, int]) -> Any:
    found: dict[str, Axis] = axes(op, a)
    steps = {name: min(x.size, most.get(name, x.size)) if x.inputs else x.size for name, x in found.items()}
    if 0 in steps.values():
        return call(a)
    if STRICT and any(steps[name] > most.get(name, steps[name]) for name in found):
        raise NotImplementedError(f"{op} cannot be cut down to {most}")
    # Where a size is too large and cannot be cut, others make up for it: first the one that cured the fault.
    cured, *others = most
    room = math.prod(most.values())
    if found.keys() <= most.keys():
        room = most[cured] * math.prod(min(most[name], steps.get(name, 1)) for name in others)
    for name in (name for name in (cured, *found) if name in found and found[name].inputs):
        while math.prod(steps.values()) > room and steps[name] > 1:
            steps[name] -= steps[name] // 2
    cuts = [(axis, steps[name]) for name, axis in found.items() if steps[name] < axis.size]
    if cuts and op.name() != "aten::copy_":
        call = partial(on_copies, call, op, copy=without_gaps)
    for axis, step in cuts:
        call = partial(axis.cut or in_slices, call, axis=axis, step=step)
    return call(a)


def without_gaps(t: Any) -> Any:
    """A slice keeps the strides of the whole, and a kernel may fail on those too."""
    return t.clone() if sum((n - 1) * stride for n, stride in zip(t.shape, t.stride())) >= t.numel() else t


def share(value: Any, dim: int, start: int, count: int, size: int) -> Any:
    """The part of an argument that goes with `count` of an axis's `size`."""
    if isinstance(value, list) and isinstance(value[0], int):  # a shape
        return [n * count // size if at == dim % len(value) else n for at, n in enumerate(value)]
    if isinstance(value, list):
        return [share(item, dim, start, count, size) for item in value]
    if isinstance(value, int):
        return value * count // size
    if value is None or value.ndim < -dim or value.shape[dim] == 1:  # it is broadcast
        return value
    return value.narrow(dim, value.shape[dim] * start // size, value.shape[dim] * count // size)


def in_slices(call: Call, a: Arguments, axis: Axis, step: int, adjust: Any = None) -> Any:
    """`adjust(piece, start)` gives a piece's arguments, where slicing them is not all."""
    step, size = max(step - step % axis.grain, axis.grain), axis.size
    wholes: dict[int, Any] = {}
    for start in range(0, size, step):
        count = min(step, size - start)
        sliced = {
            name: share(a[name], n, start, count, size) for name, n in (axis.inputs or {}).items() if name in a
        }
        piece = adjust({**a, **sliced}, start) if adjust else {**a, **sliced}
        result = call(piece)
        parts = result if isinstance(result, tuple) else (result,)
        for n, (part, dim) in enumerate(zip(parts, axis.outputs)):
            if part is None or not part.numel():
                wholes[n] = part
            elif part is piece.get("self"):  # it was changed in place
                wholes[n] = a["self"]
            elif dim is None:
                wholes[n] = wholes[n].add_(part) if start else fit_to_sum(part)
            else:
                if not start:
                    wholes[n] = longer(part, dim, part.shape[dim] * size // count)
                share(wholes[n], dim, start, count, size).copy_(part)
    joined = [None if part is None else wholes[n].to(part.dtype) for n, part in enumerate(parts)]
    return tuple(joined) if isinstance(result, tuple) else joined[0]


def fit_to_sum(t: Any) -> Any:
    return t.float() if t.dtype in (torch.float16, torch.bfloat16) else t


def longer(t: Any, dim: int, length: int) -> Any:
    """An empty tensor that lies in memory as `t` does."""
    shape = list(t.shape)
    shape[dim] = length
    order = range(t.ndim) if t.is_contiguous() else sorted(range(t.ndim), key=lambda n: -t.stride(n))
    return torch.empty_permuted(shape, list(order), dtype=t.dtype, device=t.device)


def factors(a: Arguments) -> list[str]:
    return [name for name in a if name in ("self", "mat1", "mat2", "batch1", "batch2")][-2:]


def matrix_axes(op: Any, a: Arguments) -> dict[str, Axis]:
    left, right = factors(a)
    bias = ["self"] * (left != "self")
    add_bias_once = partial(in_slices, adjust=lambda b, start: {**b, "beta": 0} if start and bias else b)
    return {
        "inner": Axis(a[left].shape[-1], {left: -1, right: -2}, (None,), cut=add_bias_once),
        "columns": Axis(a[right].shape[-1], dict.fromkeys([right, *bias], -1), (-1,)),
        "rows": Axis(a[left].shape[-2], dict.fromkeys([left, *bias], -2), (-2,)),
        "batch": Axis(math.prod(a[left].shape[:-2]), dict.fromkeys([left, right, *bias], -3), (-3,)),
    }


def into_out(call: Call, op: Any, a: Arguments, method: Any) -> Any:
    """A product that is told where to put its result, as those in compiled code are."""
    inputs = {name: value for name, value in a.items() if name != "out"}
    result = method(lambda b: call({**b, "out": tensors(b)[-1].new_empty(0)}), op.overloadpacket.default, inputs)
    return a["out"].resize_(result.shape).copy_(result)


def wrap_if_replaced(owner: Any, name: str, wrapper: Any) -> None:
    function = getattr(owner, name)
    path = getattr(getattr(function, "__code__", None), "co_filename", "")
    if not inspect.isbuiltin(function) and path != torch.nn.functional.__file__:
        setattr(owner, name, partial(wrapper, function))


def wrapped_linear(linear: Any, input: Any, weight: Any, bias: Any = None) -> Any:
    def call(b: Arguments) -> Any:
        if b is a:
            return linear(input, weight, bias)
        return linear(b["mat1"][None], b["mat2"].t(), b["self"] if b["beta"] else None)[0]

    a = {"self": bias, "mat1": input.reshape(-1, weight.shape[-1]), "mat2": weight.t(), "beta": 1, "alpha": 1}
    return with_methods(call, torch.ops.aten.addmm.default, a).reshape(*input.shape[:-1], *weight.shape[:-1])


def start(apply: Callable[[], None], flags: dict[str, str | None], summary: str) -> None:
    if __name__ == "sitecustomize":
        run_next_sitecustomize()
    for name, value in flags.items():
        if os.environ.get(name) != value and "torch" in sys.modules:
            say_once(f"it may be too late to change {name}: import workaround before torch")
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    say_once(f"active: {summary}")
    if __name__ == "__main__":
        run_command(sys.argv[2:] if sys.argv[1:2] == ["--"] else sys.argv[1:])
    after_torch_import(apply)


def say_once(message: str) -> None:
    """Child processes inherit the note of what has been said."""
    said = os.environ.get("WORKAROUND_SAID", "")
    if message not in said:
        os.environ["WORKAROUND_SAID"] = said + message
        print("workaround.py:", message, file=sys.stderr, flush=True)


def run_command(command: list[str]) -> NoReturn:
    """Every Python that the command starts finds a copy of this file as its sitecustomize."""
    if not command:
        sys.exit("usage: python workaround.py -- COMMAND...")
    folder = os.path.abspath(__file__) + ".startup"
    if os.pathsep in folder or not os.access(os.path.dirname(folder), os.W_OK):
        folder = tempfile.mkdtemp()
    os.makedirs(folder, exist_ok=True)
    copy = shutil.copyfile(__file__, os.path.join(folder, str(os.getpid())))
    os.replace(copy, os.path.join(folder, "sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        say_once(f"cannot start {command[0]}: {error.strerror}")
        sys.exit(127)


def run_next_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    ours = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def after_torch_import(apply: Callable[[], object]) -> None:
    """Importing torch here would come before the program's own flags, and slow every other Python."""

    def find_spec(name: str, *_: object) -> Any:
        if name != "torch" or finder not in sys.meta_path:
            return None
        sys.meta_path.remove(finder)
        spec: Any = importlib.util.find_spec(name)
        sys.meta_path.insert(0, finder)  # the program may only be asking whether torch is installed
        if spec:
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), apply())
        return spec

    finder: Any = SimpleNamespace(find_spec=find_spec)
    if "torch" in sys.modules:
        apply()
    else:
        sys.meta_path.insert(0, finder)


def notice_changes(version: str | None, card: str | None) -> None:
    def look_at_cards() -> None:
        if card not in map(torch.cuda.get_device_name, range(torch.cuda.device_count())):
            say_once(f"it may no longer be needed: it was written for another card, {card}")

    if version and str(torch.__version__) != version:
        say_once(f"it may no longer be needed: it was written for torch {version}, and this is {torch.__version__}")
    if card:
        torch.cuda._lazy_call(look_at_cards)  # once the program itself has started the GPU


start(apply, {}, 'matmul 40x1x1 fp32, now in pieces of at most 32 rows')
