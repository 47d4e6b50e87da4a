"""Remedies for code that torch.compile has made: one Inductor setting, one function in eager, or all in eager."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from hangbisect.model.call import Call
from hangbisect.model.case import Change, Harm, Hook, Patch
from hangbisect.search.trials import Group
from hangbisect.under_test.common import trace_files

# A program gets few runs, and each halving of a group takes one.
_MOST_SETTINGS = 6
_MOST_FUNCTIONS = 3


@dataclass(frozen=True)
class _Setting:
    """Turns off one thing that Inductor does."""

    values: dict[str, bool | int]  # by their names in torch._inductor.config
    bears_on: str = ""  # a pattern for kernel or op names that show this feature may be in use


# The most specific first. torch's own _inductor/compiler_bisector.py goes through much the same.
_SETTINGS = (
    _Setting({"triton.cudagraphs": False}, trace_files.GRAPH_REPLAY),
    _Setting({"max_autotune": False, "max_autotune_gemm": False}, r"_tem_|^cpp_.*(gemm|_mm|addmm)"),
    _Setting({"triton.mix_order_reduction": False}, "triton_(red|per)_"),
    _Setting({"layout_optimization": False}, "convolution"),
    _Setting({"cpp.simdlen": 1}, "^cpp_"),
    _Setting({"pattern_matcher": False}),
    _Setting({"inplace_buffers": False, "allow_buffer_reuse": False}),
    _Setting({"split_reductions": False}, "triton_red_"),
    _Setting({"max_fusion_size": 1}),
    _Setting({"comprehensive_padding": False}, "triton_"),
)
_NOT_CAPTURED = Patch(
    "no torch.compile",
    "with torch.compile turned off",
    Harm.SIMPLER_OPS,
    (Hook((), 'hold_flags({"TORCHDYNAMO_DISABLE": "1"})'),),
)


def remedies_for_compiled_code(suspect: Call | None, calls: Sequence[Call]) -> Group:
    """Return the remedies, the narrowest first, or none if the program compiled nothing.

    If the suspect is in a compiled function, only that function is tried in eager.
    """
    functions = list(dict.fromkeys(call.region.function for call in calls if call.region))
    if suspect and suspect.region:
        # Functions may share a kernel, which is listed only once, so every function's kernels count.
        return [*_settings_for([suspect, *calls]), _in_eager(suspect.region.function)]
    if not functions:
        return [_as_change(_NOT_CAPTURED)] if any(call.op == trace_files.COMPILING for call in calls) else []
    one_by_one = map(_in_eager, functions) if len(functions) <= _MOST_FUNCTIONS else [_in_eager(None)]
    return [*_settings_for(calls), *one_by_one, _as_change(_NOT_CAPTURED)]


def _settings_for(calls: Sequence[Call]) -> Group:
    ops = {call.op for call in calls if call.region}
    in_use = [setting for setting in _SETTINGS if any(re.search(setting.bears_on, op) for op in ops)]
    return [_held(setting.values) for setting in in_use[:_MOST_SETTINGS]]


def _held(values: dict[str, bool | int]) -> Change:
    spelled = " and ".join(f"{name}={value}" for name, value in values.items())
    hook = Hook((), f"hold_inductor_settings({values!a})")
    return _as_change(Patch(spelled, f"with Inductor's {spelled}", Harm.BACKEND, (hook,)))


def _in_eager(function: str | None) -> Change:
    description = f"with {function or 'every function'} run in eager, not compiled"
    return _as_change(Patch(description, description, Harm.SIMPLER_OPS, (Hook((), f"run_in_eager({function!a})"),)))


def _as_change(patch: Patch) -> Change:
    return Change({}, {}, {}, (patch,))


def is_compiled_work(call: Call | None) -> bool:
    """Whether the call is a compiled graph or a kernel of one, and not one of torch's ops that the graph calls."""
    return bool(call and call.region and not call.op.startswith("aten."))
