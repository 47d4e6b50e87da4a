"""Finds the ops in `definitions/`, and answers questions about a case or a recorded call by asking its op."""

import contextlib
import importlib
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from hangbisect.model.call import Call, device_of
from hangbisect.model.case import Case
from hangbisect.model.errors import UsageError
from hangbisect.ops import definitions
from hangbisect.ops.building import WARMUP as WARMUP
from hangbisect.ops.building import build_case, shape_and_options
from hangbisect.ops.building import choices_of as choices_of
from hangbisect.ops.building import options_of as options_of
from hangbisect.ops.building import pick as pick
from hangbisect.ops.definitions.aten.from_call import as_aten
from hangbisect.ops.families import Family
from hangbisect.ops.spec import Op


def _find_ops() -> dict[str, Op]:
    entries = pkgutil.iter_modules(definitions.__path__, f"{definitions.__name__}.")
    ops = (importlib.import_module(entry.name).OP for entry in entries)
    return {op.name: op for op in ops}


OPS = _find_ops()
# An op whose shape can be typed is also a command, and a kind of case in a shape list.
COMMANDS = tuple(op for op in OPS.values() if op.shapes)


def build(name: str, shape: str | int | Sequence[int], options: Mapping[str, Any]) -> Case:
    """Make a case of the named op from its shape and options, as typed. An option that is None was not given."""
    if name not in OPS or not OPS[name].shapes:
        raise UsageError(f"unknown op {name!r}: the ops are {', '.join(op.name for op in COMMANDS)}")
    return build_case(OPS[name], shape, options)


def spelled(case: Case) -> tuple[str, dict[str, Any]]:
    """Return the shape, and the options other than defaults, from which `build` makes this case."""
    return shape_and_options(OPS[case.op], case)


def recognised_case(call: Call) -> Case | None:
    """Return a recorded call as a case of one of the commands, or None if it is not exactly such an op."""
    if call.args is None or call.op.endswith("out") or not device_of(call).startswith(("cpu", "cuda")):
        return None
    name = ".".join(call.op.split(".")[:2])
    for op in OPS.values():
        if name in op.recognisers:
            # Any of these exceptions means that the call has arguments which our op does not take.
            with contextlib.suppress(UsageError, TypeError, ValueError, LookupError):
                return op.recognisers[name](call)
    return None


def cases_of(call: Call) -> list[Case]:
    """Return the cases that replay a recorded call: as a command, which has more choices, then as recorded."""
    return [case for case in (recognised_case(call), as_aten(call)) if case]


def family_of(case: Case) -> Family | None:
    """Return the aten ops and axes that a workaround for the case may use, or None if none can reach it."""
    return OPS[case.op].family(case) if case.op in OPS else None


def choosing_case(case: Case) -> Case:
    """Return a case of the same sizes for the public op that picks this case's kernel: usually the case itself.

    A trace sees a backend's own op, such as flash attention. A workaround can only switch backends in the op that
    programs call, before the backend is chosen.
    """
    return next(filter(None, (op.choosing_case(case) for op in OPS.values())), case)


def is_fed(chain: Case, number: int) -> bool:
    """Return whether step `number` of a sequence takes the previous step's output as its input."""
    if not chain.params.get("feed") or not 1 < number <= len(chain.steps):
        return False
    before, step = chain.steps[number - 2 : number]
    return OPS[step.op].can_feed(before, step)


def rocm_libraries(case: Case) -> set[str]:
    """Return the libraries in which the case's ops usually run on ROCm."""
    return {library for part in case.parts if part.op in OPS and (library := OPS[part.op].rocm_library)}


def memory(case: Case) -> tuple[int, int]:
    """Return the peak bytes that the case's tensors take on the device, and on the host."""
    device = host = 0
    for part in case.parts:
        if op := OPS.get(part.op):
            gradients = 2 if part.choices.get("backward") == "on" else 1
            device = max(device, op.memory(part) * gradients - op.on_host(part))
            host = max(host, op.on_host(part))
    return device, host


def floors(case: Case) -> dict[str, int]:
    """Return the minimum size of each of the case's axes whose minimum is not 1."""
    if case.steps:
        return {f"{n}.{dim}": size for n, step in enumerate(case.steps, 1) for dim, size in floors(step).items()}
    least = OPS[case.op].floors(case) if case.op in OPS else case.floors
    return {dim: size for dim, size in least.items() if size > 1}


def objection(case: Case) -> str | None:
    """Return why the case makes no sense, such as a kernel that is larger than its image, or None."""
    return next(filter(None, (OPS[part.op].objection(part) for part in case.parts if part.op in OPS)), None)


def needs_gpu(case: Case) -> str | None:
    """Return a phrase naming what in the case needs a GPU, such as "pinned memory", or None."""
    return next(filter(None, (OPS[part.op].needs_gpu(part) for part in case.parts if part.op in OPS)), None)


def rates(case: Case, seconds: float | None) -> tuple[float | None, float | None]:
    """Return TFLOP/s and GB/s, where the op has such a measure. The backward pass counts as two forward ones."""
    if case.op not in OPS or not seconds:
        return None, None
    op = OPS[case.op]
    per_second = case.dims.get("repeat", 1) * (3 if case.choices.get("backward") == "on" else 1) / seconds
    return op.flops(case) * per_second / 1e12 or None, op.bytes_moved(case) * per_second / 1e9 or None
