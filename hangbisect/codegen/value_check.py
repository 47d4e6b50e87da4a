"""The lines that `--check` adds to a script, and the checking code that the script has to carry for them.

Those lines refer to definitions in `under_test/checks/reference/` as `value_checks.NAME`.
"""

import ast
import functools
from collections.abc import Sequence

from hangbisect.codegen.bundle import CHECKING_CODE, needed_by
from hangbisect.model.case import Case
from hangbisect.ops.source import indented, phase, wrong_values
from hangbisect.ops.spec import BlockReference

_BLOCK_VALUES = 2**23
# Above this much work (some seconds on two cores), only evenly spaced blocks are checked.
_MOST_FLOPS = 7 * 10**11


def checks_definition(lines: Sequence[str]) -> list[str]:
    """Return source that defines `value_checks` with only the names that these lines use, if they use any."""
    uses = (node for node in ast.walk(ast.parse("\n".join(lines))) if isinstance(node, ast.Attribute))
    names = {node.attr for node in uses if isinstance(node.value, ast.Name) and node.value.id == "value_checks"}
    return [_definition(tuple(sorted(names))), "", "", "value_checks = load_value_checks()"] if names else []


@functools.cache
def _definition(names: tuple[str, ...]) -> str:
    """Return source for a function that defines these names and all they need, apart from the setup's names."""
    namespace = f"SimpleNamespace({', '.join(f'{name}={name}' for name in names)})"
    imports, definitions = needed_by(namespace, CHECKING_CODE)
    parts = ["\n".join([*imports, "from types import SimpleNamespace"]), *definitions, f"return {namespace}"]
    return "def load_value_checks():\n" + "\n\n".join(indented(parts))


def block_size(reference: BlockReference) -> tuple[int, int]:
    """Return how many groups, and how many rows, the reference computes at once."""
    rows = max(1, min(reference.rows, _BLOCK_VALUES // reference.row_values))
    return max(1, min(reference.groups, _BLOCK_VALUES // (rows * reference.row_values))), rows


def check_lines(case: Case, reference: BlockReference, flops: int, on_gpu: bool) -> list[str]:
    """Return the lines that compare `y` with a float64 reference on the CPU, block by block."""
    group_step, row_step = block_size(reference)
    skip = -(-flops // _MOST_FLOPS)
    names = ", ".join(["y", *reference.inputs])
    gradients = [f"{name}.grad" for name in reference.inputs if case.choices.get("backward") == "on"]
    products = f"value_checks.products_dtype(y.dtype, on_cpu={not on_gpu}, uses_cudnn={reference.uses_cudnn})"
    compare = [
        *reference.want,
        f"bad = value_checks.differs(got[some, rows], want, {reference.typical}, tolerance)",
        *wrong_values("bad.any()", 'f"{bad.sum()} differ, from row {rows.start + bad.nonzero()[0, 1]}"'),
    ]
    return [
        f"results = [t.detach().cpu() for t in [{', '.join(['y', *gradients])}]]",
        f"{names} = results[0], {', '.join(f'{name}.detach().cpu()' for name in reference.inputs)}",
        "",
        phase("check"),
        *wrong_values("not all(t.isfinite().all() for t in results)", '"NaN or infinity"'),
        f"got = {reference.got}",
        f"tolerance = value_checks.tolerance_of(y.dtype, {products})",
        f"blocks = [(slice(g, g + {group_step}), slice(r, r + {row_step}))",
        f"          for g in range(0, {reference.groups}, {group_step})"
        f" for r in range(0, {reference.rows}, {row_step})]",
        f"for some, rows in {f'blocks[::{skip}] + blocks[-1:]' if skip > 1 else 'blocks'}:",
        *indented(compare),
    ]
