"""What a script gains when it verifies a `workaround.py`: the import, and a check of the gradients."""

import re
from dataclasses import replace

import msgspec

from hangbisect.model.case import Case
from hangbisect.ops.catalogue import OPS
from hangbisect.ops.source import indented, phase
from hangbisect.ops.spec import Reference, ScriptContext

WORKAROUND = "workaround.py"
VERIFY = "verify"  # a key of the case's params

IMPORT = [
    "import importlib, sys",
    "sys.dont_write_bytecode = True  # another workaround.py may lie here within the second",
    "importlib.invalidate_caches()",
    "import workaround",
    "workaround.STRICT = True",
]

# As many values as the reference is asked for. The last ones, since real faults begin past 2^31 elements.
_BLOCK_VALUES = 2**23
# On a CPU, a product's backward pass can take forty times as long as its forward pass in half precision.
_MOST_HALF_FLOPS_ON_A_CPU = 10**8

CHECK_GRADIENTS = '''\
def check_gradients(op, inputs, reference, result_part, input_part=lambda t: t):
    """`reference` gives a part of the result from parts of the inputs, on the CPU. Only that part is weighted."""

    def gradients(function, tensors, count):
        leaves = [t.detach().requires_grad_(n < count and t.is_floating_point()) for n, t in enumerate(tensors)]
        result = function(*leaves)
        weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result.device)
        (result * weights).sum().backward()
        return result.detach(), [leaf.grad for leaf in leaves]

    def differs(got, want, scale):
        limits = torch.finfo(got.dtype)
        got, want = got.cpu().float(), want.float()
        underflow = limits.tiny * limits.eps * want.numel() ** 0.5
        return not (got - want).norm() <= max(0.02, 8 * limits.eps) * (want.norm() + scale) + underflow

    for count in (len(inputs), 1):  # some inputs, such as running statistics, may not ask for a gradient
        try:
            result, wanted = gradients(reference, [input_part(t).cpu() for t in inputs], count)
            break
        except (RuntimeError, IndexError):
            pass
    else:
        return  # the op has no gradient
    try:
        got, found = gradients(lambda *leaves: result_part(op(*leaves)), inputs, count)
    except RuntimeError as error:
        if "out of memory" in str(error) or "not implemented for" in str(error):
            return  # nor can the program take it, at this size
        raise
    if got.shape != result.shape or differs(got, result, 0):
        return  # the values have been found right, so the op is random, or this part depends on the rest
    for n, (gradient, want) in enumerate(zip(found, wanted)):
        if want is not None and want.isfinite().all():
            if gradient is None or differs(input_part(gradient), want, result.norm() / 10):
                raise AssertionError(f"wrong values: the gradient of input {n + 1}")

'''

_ANY_OP = f"""\
def first(result):
    return result[0] if isinstance(result, (tuple, list)) else result

def in_float64(*tensors):
    return first(op(*(t.double() if t.is_floating_point() else t for t in tensors)))

def last_rows(t):
    along = t.ndim == largest.ndim > 0 and t.shape[axis] == largest.shape[axis]
    return t.narrow(axis, t.shape[axis] - rows, rows) if along else t

largest = max(inputs, key=torch.numel)
axis = next((n for n, size in enumerate(largest.shape) if size > 1), 0)
size = largest.shape[axis] if largest.ndim else 1
rows = min(size, max(1, size * {_BLOCK_VALUES} // max(largest.numel(), 1)))
check_gradients(op, inputs, in_float64, lambda result: last_rows(first(result)), last_rows)"""

# These change their input, are themselves a gradient, or break ties as they please.
_NO_GRADIENT_TO_COMPARE = re.compile(
    r"_\.|out$|backward|^(a?(max|min)|sort|topk|kthvalue|\w*median|mode)\.|quantile|linalg_(eig|svd)"
)


def is_asked_for(case: Case) -> bool:
    """Whether this run under a workaround also checks values and gradients. Its repeats need not."""
    return bool(case.params.get(VERIFY))


def warmed_up(case: Case) -> Case:
    """Candidates are compared by their time, so a first call's costs are left out of it."""
    if "_." in case.params.get("target", ""):
        return case  # it would change its input twice
    return msgspec.structs.replace(case, params={"warmup": 1, **case.params})


def with_gradients(checks: list[str], case: Case, context: ScriptContext) -> list[str]:
    """`checks` are those of the values, which may take the inputs' names for copies."""
    # Unchecked, an aten case's stage is the bare call.
    body = OPS[case.op].body(case, replace(context, check=False))
    call = [line for lines in body.stages.values() for line in lines]
    if body.reference:
        names, comparison = list(body.reference.inputs), _by_reference(body.reference)
    elif "target" in case.params and not _NO_GRADIENT_TO_COMPARE.search(case.params["target"]):
        names, comparison = re.findall(r"\bt\d+\b", " ".join(call)), _ANY_OP.split("\n")
    else:
        names, comparison = [], []
    gradients = [
        phase("check"),
        "",
        f"def op({', '.join(names)}):",
        *indented([*call, "return y"]),
        "",
        *comparison,
    ]
    too_slow = context.device == "cpu" and OPS[case.op].flops(case) > _MOST_HALF_FLOPS_ON_A_CPU
    inputs = ", ".join(f"{name}.float()" if too_slow else name for name in names)
    return ["workaround.STRICT = False", f"inputs = [{inputs}]", *checks, *(gradients if names else [])]


def _by_reference(reference: Reference) -> list[str]:
    rows = max(1, min(reference.rows, _BLOCK_VALUES // reference.row_values))
    groups = max(1, min(reference.groups, _BLOCK_VALUES // (rows * reference.row_values)))
    return [
        f"def reference({', '.join(reference.inputs)}):",
        *indented([*reference.want, "return want"]),
        "",
        f"some = slice({reference.groups - groups}, {reference.groups})",
        f"rows = slice({reference.rows - rows}, {reference.rows})",
        f"check_gradients(op, inputs, reference, lambda y: {reference.got}[some, rows])",
    ]
