"""One aten call, made plainly and under each workaround that takes it. This imports torch: see workarounds.py."""

import __future__

import contextlib
import functools
import re
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hangbisect.codegen.workaround_file import workaround_text
from hangbisect.model.call import Call, spelled_call
from hangbisect.model.case import merged
from hangbisect.model.machine import Machine
from hangbisect.model.workaround import Workaround
from hangbisect.ops.catalogue import cases_of, choosing_case, family_of
from hangbisect.ops.families import ATTENTION
from hangbisect.remedies.methods import WIDER, Methods
from hangbisect.under_test.tracer.arguments import encoded

LAYOUTS = ("as given", "gaps", "reversed", "channels last")
# These launch nothing, or return memory that nobody has written.
NO_VALUES = re.compile(r"empty|resize|^aten::(set_|is_|sym_|_unsafe_view|_local_scalar|lift)")
# By op, the results that torch leaves open: the sign of an eigenvector, or the choice among equal values.
UNSPECIFIED_RESULTS = {
    r"linalg_svd|::svd": (0, 2),
    r"::_ctc_loss($|\.)": (1,),  # a buffer, of which only a part is written
    r"linalg_eigh?$|::(topk|kthvalue|mode)|::(nan)?median\.dim|::sort($|\.values$)": (1,),
}
ROUNDING_STEPS = 4
CACHES = {}


@dataclass
class AtenCall:
    op: object
    args: tuple
    kwargs: dict


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def record_of(op, args, kwargs):
    return Call(str(op), args=encoded(args, []), kwargs={name: encoded(v, []) for name, v in kwargs.items()})


def recorded_calls(info, sample, seen):
    """Return the aten calls that the sample makes in each of its forms, but for those in `seen`."""
    calls = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            given = tensors((args, kwargs))
            is_dense = all(t.layout is torch.strided and not t.is_nested and not t.is_quantized for t in given)
            if given and is_dense and op.namespace == "aten" and not op.is_view and not NO_VALUES.search(op.name()):
                key = repr(record_of(op, args, kwargs))
                if key not in seen and torch.Tag.inplace_view not in op.tags:
                    seen.add(key)
                    with torch.inference_mode(False):
                        calls.append(AtenCall(op, *copied((args, kwargs), "as given")))
            return op(*args, **kwargs)

    def run(function, first, **more):
        with Recording():
            return function(first, *sample.args, **sample.kwargs, **more)

    # Some samples raise in some forms. Those calls are compared too.
    with contextlib.suppress(Exception):
        outputs = [t for t in tensors(run(info, sample.input)) if t.requires_grad]
        gradients = list(map(torch.randn_like, outputs))
        with Recording():
            torch.autograd.backward(outputs, gradients)
    with contextlib.suppress(Exception), torch.inference_mode():
        run(info, sample.input)
    with torch.no_grad():
        with contextlib.suppress(Exception):
            run(info.inplace_variant, tree_map_only(torch.Tensor, torch.clone, sample.input))
        for made in (torch.zeros_like, lambda t: t.new_empty(0)) if info.supports_out else ():
            with contextlib.suppress(Exception):
                result = info(sample.input, *sample.args, **sample.kwargs)
                result = tuple(result) if isinstance(result, tuple) else result
                run(info, sample.input, out=tree_map_only(torch.Tensor, made, result))
    return calls


def copied(value, layout, dtype=None):
    """Return the arguments with each tensor copied into this layout. A tensor that is given twice stays one."""

    @functools.cache
    def copy(t):
        t = t.detach().to(dtype if dtype and t.is_floating_point() else t.dtype)
        if layout == "gaps":
            return t.new_zeros(*t.shape, 2)[..., 1].copy_(t).detach()
        if layout == "reversed":
            order = list(reversed(range(t.ndim)))
            return t.permute(order).clone(memory_format=torch.contiguous_format).permute(order).detach()
        if layout == "channels last" and t.ndim in (4, 5):
            return t.clone(memory_format=torch.channels_last if t.ndim == 4 else torch.channels_last_3d)
        return t.clone()

    return tree_map_only(torch.Tensor, copy, value)


def observed(call, layout, dtype=None, counting=contextlib.nullcontext):
    """Make the call, and its backward pass if it has one. Return each tensor and fact that a program could see."""
    args, kwargs = copied((call.args, call.kwargs), layout, dtype)
    inputs = tensors((args, kwargs))
    leaves = [] if call.op._schema.is_mutable or "backward" in call.op.name() else inputs
    statistics = [v for f, v in zip(call.op._schema.arguments, args, strict=False) if "running" in f.name]
    leaves = [t.requires_grad_() for t in leaves if t.is_floating_point() and all(t is not s for s in statistics)]
    versions = [t._version for t in inputs]
    torch.manual_seed(0) if torch.Tag.nondeterministic_seeded in call.op.tags else None
    try:
        with counting():
            result = call.op(*args, **kwargs)
    except Exception:
        try:  # some arguments may not ask for a gradient
            with torch.no_grad(), counting():
                result = call.op(*args, **kwargs)
        except Exception as error:
            return {"error": type(error).__name__}, repr(error)
    unspecified = next((at for name, at in UNSPECIFIED_RESULTS.items() if re.search(name, call.op.name())), ())
    seen, outputs = {"error": None}, []
    for n, part in enumerate(tree_leaves(result)):
        if "backward" in call.op.name() and torch.is_tensor(part) and part.shape == (0,):
            part = None  # a gradient that was not asked for, which one kernel gives in both forms
        if not isinstance(part, torch.Tensor) or part.layout is not torch.strided:
            seen[f"result {n}"] = part.to_dense() if isinstance(part, torch.Tensor) else part
            continue
        strides = [stride for size, stride in zip(part.shape, part.stride(), strict=True) if size > 1]
        seen[f"form of result {n}"] = part.shape, part.dtype, part.device, strides if part.numel() else []
        seen[f"aliases of result {n}"] = [(t is part, torch._C._is_alias_of(t, part)) for t in inputs]
        seen[f"result {n} needs a gradient"] = part.requires_grad
        if n not in unspecified:
            seen[f"result {n}"] = part.detach()
            outputs += [part] if part.requires_grad else []
    seen["versions changed"] = [t._version - version for t, version in zip(inputs, versions, strict=True)]
    returned = tensors(result)
    seen |= {f"input {n}": t.detach() for n, t in enumerate(inputs) if all(t is not part for part in returned)}
    if outputs and not unspecified:
        try:
            weights = [torch.arange(t.numel(), device=t.device).view(t.shape) % 7 / 4 - 0.5 for t in outputs]
            weights = [weight.to(t.dtype) for weight, t in zip(weights, outputs, strict=True)]
            with counting():
                gradients = torch.autograd.grad(outputs, leaves, weights, allow_unused=True)
            seen |= {f"gradient {n}": t if t is None else t.to_dense() for n, t in enumerate(gradients)}
        except Exception as error:
            return seen | {"error in the backward pass": type(error).__name__}, repr(error)
    return seen, ""


def distances(got, want):
    """Return each value's difference, which is infinite where only one of the two is NaN or inf."""
    got, want = (t.to(torch.complex128 if want.is_complex() else torch.float64) for t in (got, want))
    same = (got == want) | (got.isnan() & want.isnan())
    return (got - want).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def peak(t):
    """Return the largest finite magnitude."""
    return t.to(torch.complex128).abs().nan_to_num(0, 0, 0).max().item() if t.numel() else 0


def difference(got, want, exact, inputs):
    """Describe the first difference beyond rounding, or return None. `exact()` gives the call in float64.

    Rounding is a few steps of the dtype at the largest value that went in or came out. Where the op itself is
    further than that from float64, the workaround may be a few times as far. Where the op gives NaN and
    float64 does not, the workaround may agree with either.
    """
    floats = [t for t in inputs if t.is_floating_point() or t.is_complex()]
    for name in {**want, **got}:
        ours, theirs = got.get(name), want.get(name)
        if not isinstance(ours, torch.Tensor) or not isinstance(theirs, torch.Tensor):
            if repr(ours) != repr(theirs):
                return " ".join(f"{name} is {ours!s:.150}, not {theirs!s:.150}".split())
        elif (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"{name} is {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}"
        elif ours.dtype == torch.complex32 or not torch.equal(ours, theirs):
            if not (theirs.is_floating_point() or theirs.is_complex()):
                return f"{name} has other values"
            step = max(torch.finfo(t.dtype).eps for t in (theirs, *floats))
            rounding = ROUNDING_STEPS * step * max(map(peak, (theirs, *floats)))
            off = distances(ours, theirs)
            if (off > rounding).any() and torch.is_tensor(true := exact().get(name)) and true.shape == ours.shape:
                true = true.to(ours.dtype)
                rounding += ROUNDING_STEPS * (step * peak(true) + peak(distances(theirs, true)))
                off = distances(ours, true).where(off > rounding, 0)
            if (off > rounding).any():
                return f"{name} is off by {off.max().item():.3g}, where rounding is {rounding:.3g}"
    return None


def changes_for(record, device, chance):
    """Return each workaround that hangbisect could write for this call, by its method's name."""
    cases = [choosing_case(case) for case in cases_of(record)]
    case = chance.choice(cases) if cases else None
    if not case or not (family := family_of(case)):
        return {}
    methods, whole = Methods(case, family, (), device != "cpu"), family.sizes(case)
    cut = [axis for axis in family.cuttable if whole[axis] > 1]
    cut = chance.sample(cut, min(len(cut), chance.randint(1, 2)))
    changes = {
        "pieces": cut
        and methods.in_pieces(
            whole
            | {axis: whole[axis] // 3 + 1 for axis in cut if whole[axis] > 2}
            | {axis: 1 for axis in cut if whole[axis] == 2}
        ),
        "padding": family.gemm_axes and methods.padded(dict.fromkeys(family.gemm_axes, 8)),
        "layout": family.layouts and methods.laid_out(chance.choice(sorted(family.layouts))),
        "dtype": methods.in_dtype(WIDER.get(case.choices.get("dtype"), "")),
        "bias": family.gemm_axes and methods.bias_apart(),
        "simpler ops": methods.from_simpler_ops(),
        "backend": family.ops == ATTENTION and methods.with_backend("math"),
        "own kernel": family.ops[0] == "batch_norm.default" and methods.native_batch_norm(),
        "cpu": device != "cpu" and methods.on_cpu(),
    }
    changes = {name: change for name, change in changes.items() if change}
    group = [change for change in changes.values() if chance.random() < 0.7]
    return changes | ({"stacked": merged(group)} if len(group) > 1 else {})


@contextlib.contextmanager
def applied(change, device):
    """Run the text of workaround.py, and take its kernels out afterwards. Yield the ops on which methods act."""
    machine = Machine(device="cpu") if device == "cpu" else Machine(device="cuda:0", cuda=torch.version.cuda or "")
    names, acted = {"__name__": "workaround", "__file__": "workaround.py"}, []
    for definition in workaround_text([Workaround("a comparison", change)], machine).split("\n\n\n"):
        exec(compiled(definition), names)
        if definition.startswith("@functools.lru_cache"):  # one cache serves every file, for speed
            names["fake_result"] = CACHES.setdefault(definition, names["fake_result"])
    try_methods = names["try_methods"]

    def counted(kernel, op, *rest):
        result = try_methods(kernel, op, *rest)
        acted.extend([] if result is NotImplemented else [op])
        return result

    names["try_methods"] = counted
    try:
        yield acted
    finally:
        for library in vars(torch).pop("_workarounds_libraries", ()):
            library._destroy()
        del torch._workarounds


@contextlib.contextmanager
def growth_of(acted, counted):
    """Add to `counted` what `acted` gains meanwhile. Our own copying may meet a method too, and must not count."""
    acted.clear()
    yield
    counted += acted


@functools.lru_cache(256)
def compiled(text):
    return compile(text, "workaround.py", "exec", __future__.annotations.compiler_flag)


def compare(call, device, chance):
    """Yield, for each method and layout: the method's name, whether it acted, and any difference."""
    record = record_of(call.op, call.args, call.kwargs)
    inputs = tensors((call.args, call.kwargs))
    layouts = [layout for layout in LAYOUTS if layout != "channels last" or any(t.ndim in (4, 5) for t in inputs)]
    if "embedding_bag" in call.op.name():  # in another layout, torch's own kernel fails an assert on a GPU
        layouts = ["as given"]
    changes = changes_for(record, device, chance)
    plain = {layout: observed(call, layout) for layout in (layouts if changes else ())}
    exact = functools.cache(lambda: observed(call, "as given", torch.float64)[0])

    def takes(layout):
        """Whether the op itself works in this layout. Some kernels refuse, or misread, one that they never get."""
        (seen, error), (usual, usual_error) = plain[layout], plain["as given"]
        values = [{name: t for name, t in one.items() if torch.is_tensor(t)} for one in (seen, usual)]
        return bool(error) == bool(usual_error) and not difference(*values, exact, inputs)

    layouts = list(filter(takes, plain))
    for method, change in changes.items():
        results = []
        with applied(change, device) as acted:
            for layout in layouts:
                counted = []
                seen = observed(call, layout, counting=functools.partial(growth_of, acted, counted))
                results.append((layout, *seen, bool(counted)))
        for layout, got, error, has_acted in results:
            want, own_error = plain[layout]
            found = difference(got, want, exact, inputs) if has_acted or error != own_error else None
            yield method, has_acted, found and f"{found}: {spelled_call(record)}, {layout}. {error or own_error}"
