"""What a script gains when it verifies a `workaround.py`: the import, and a check of the gradients."""

from msgspec.structs import replace

from hangbisect.codegen.value_check import block_size
from hangbisect.model.case import Case
from hangbisect.ops.catalogue import OPS
from hangbisect.ops.source import indented, phase
from hangbisect.ops.spec import BlockReference, Body, ScriptContext

WORKAROUND = "workaround.py"
VERIFY = "verify"  # a key of the case's params

IMPORT = [
    "import importlib, sys",
    "sys.dont_write_bytecode = True  # another workaround.py may lie here within the second",
    "importlib.invalidate_caches()",
    "import workaround",
    "workaround.STRICT = True",
]

# On a CPU, a product's backward pass can take forty times as long as its forward pass in half precision.
_MOST_HALF_FLOPS_ON_A_CPU = 10**8


def is_asked_for(case: Case) -> bool:
    """Return whether this run under a workaround must also check values and gradients. Repeats of it need not."""
    return bool(case.params.get(VERIFY))


def warmed_up(case: Case) -> Case:
    """Return the case with an untimed run first, since workarounds are compared by their time."""
    if OPS[case.op].body(case, ScriptContext()).changes_inputs:
        return case  # it would change them twice
    return replace(case, params={"warmup": 1, **case.params})


def with_gradients(checks: list[str], case: Case, body: Body, context: ScriptContext) -> list[str]:
    """Return the lines that check the values, followed by lines that check the gradients.

    The inputs are saved first, since the value checks may rebind their names to copies.
    """
    call = [line for lines in body.stages.values() for line in lines]
    if body.reference:
        names, comparison = body.reference.inputs, _by_reference(body.reference)
    else:
        names, comparison = body.differentiable, ["value_checks.check_gradients_in_float64(op, inputs)"]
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


def _by_reference(reference: BlockReference) -> list[str]:
    """Return lines that check the gradients of the last block, since real faults begin past 2^31 elements."""
    groups, rows = block_size(reference)
    return [
        f"def reference({', '.join(reference.inputs)}):",
        *indented([*reference.want, "return want"]),
        "",
        f"some = slice({reference.groups - groups}, {reference.groups})",
        f"rows = slice({reference.rows - rows}, {reference.rows})",
        f"value_checks.check_gradients(op, inputs, reference, lambda y: {reference.got}[some, rows])",
    ]
