"""Lines and expressions that the scripts of several ops use."""

import textwrap
from collections.abc import Iterable, Sequence

from hangbisect.model.case import Case
from hangbisect.ops.spec import DTYPES, ScriptContext, item_size


def phase(name: str) -> str:
    """Return the line with which a script announces the start of this phase."""
    return f'print("[phase] {name}", flush=True)'


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def dtype(case: Case) -> str:
    return f"torch.{DTYPES[case.choices['dtype']]}"


def on_device(maker: str, arguments: str, case: Case, context: ScriptContext) -> str:
    """Return Python that calls `maker` on the device or, if the case's `inputs` says so, copies to it."""
    if case.choices["inputs"] == "device":
        return f"{maker}({arguments}, device=device)"
    return f"{maker}({arguments}).to(device{', copy=True' if context.device == 'cpu' else ''})"


def random(
    case: Case, context: ScriptContext, shape: Sequence[int], *, order: Sequence[int] = (), fan_in: int = 1
) -> str:
    """Return Python for a random tensor. `order` is that of its axes in memory; `fan_in` scales it as a weight."""
    stored = [shape[axis] for axis in order] or shape
    text = on_device("torch.randn", f"{', '.join(map(str, stored))}, dtype={dtype(case)}", case, context)
    if fan_in > 1:
        text += f".mul_({fan_in}**-0.5)"
    if order:
        text += f".permute({', '.join(str(order.index(axis)) for axis in range(len(shape)))})"
    return text + (".requires_grad_()" if case.choices.get("backward") == "on" else "")


def wrong_values(condition: str, detail: str) -> list[str]:
    """Return lines that fail with the verdict `wrong` if the condition holds. `detail` is a Python string."""
    return [f"if {condition}:", f'    raise AssertionError("wrong values: " + {detail})']


def raw_bytes(case: Case, *sizes: int) -> tuple[str, int]:
    """Return the dtype and item size for buffers of these byte sizes: the case's if it fits them, or uint8."""
    item = item_size(case)
    return ("torch.uint8", 1) if any(size % item for size in sizes) else (dtype(case), item)
