"""Every kind of case, and how the kinds differ. Other code looks up a case's kind, and never tests its name."""

from collections.abc import Callable
from dataclasses import dataclass

from hangbisect.codegen import control_script, op_script, user_code
from hangbisect.codegen.opening import Script
from hangbisect.model.case import SEQUENCE, Case
from hangbisect.ops import catalogue, naming
from hangbisect.ops.definitions import aten
from hangbisect.ops.spec import ScriptContext


def _named_label(case: Case) -> str:
    return naming.with_dims(case.params.get("name", case.op), case)


def _named_description(case: Case) -> str:
    return " ".join([_named_label(case), *(f"{name}={value}" for name, value in case.choices.items())])


@dataclass(frozen=True)
class CaseKind:
    """How cases of one kind are rendered, named and judged."""

    script: Callable[[Case, ScriptContext], Script]
    params: tuple[str, ...] = ()  # the keys that its cases may have
    label: Callable[[Case], str] = _named_label
    description: Callable[[Case], str] = _named_description
    # Its script runs on the environment's torch device, so the tiny copy and add is a fair control for it.
    uses_device: bool = True
    # Exit 0 is a pass and 125 untestable. Otherwise the script has to reach its last phase.
    judged_by_exit_code: bool = False
    # Whether one of its streams may wait for another, so that a flag which serialises streams would deadlock it.
    streams_may_wait: bool = False
    can_loop: bool = False
    can_share_process: Callable[[Case], bool] = lambda case: False
    # For a case whose generated inputs may be invalid: the errors that count as failures, besides GPU errors. None
    # if every error counts.
    errors_of_its_own: Callable[[Case], tuple[str, ...] | None] = lambda case: None


def _traced_errors(case: Case) -> tuple[str, ...] | None:
    traced = [part for part in case.parts if aten.has_invented_inputs(part)]
    return tuple(part.params["error"] for part in traced if "error" in part.params) if traced else None


def _ops_kind(*params: str) -> CaseKind:
    return CaseKind(
        op_script.render,
        params,
        naming.steps_label,
        naming.steps_description,
        can_loop=True,
        can_share_process=lambda case: True,
        errors_of_its_own=_traced_errors,
    )


def _user_code_kind(script: Callable[[Case, ScriptContext], Script], *params: str) -> CaseKind:
    return CaseKind(
        script,
        (*params, "name", "floors", "alternatives"),
        uses_device=False,
        judged_by_exit_code=True,
        streams_may_wait=True,
        can_share_process=user_code.is_python,
    )


KINDS = {
    **{
        op.name: _ops_kind(*(p.name for p in op.params), *op.recorded, catalogue.WARMUP.name)
        for op in catalogue.OPS.values()
    },
    SEQUENCE: _ops_kind("feed"),
    control_script.CONTROL: CaseKind(control_script.render),
    user_code.RUN: _user_code_kind(user_code.render_command, "command", "save"),
    user_code.FUNCTION: _user_code_kind(user_code.render_function),
}


def kind_of(case: Case) -> CaseKind:
    return KINDS[case.op]


def script_of(case: Case, context: ScriptContext) -> Script:
    """Return the script that runs the case, which is also its repro."""
    return kind_of(case).script(case, context)


def label(case: Case) -> str:
    """Return the short name of a case, such as `linear 3840x2560`."""
    return kind_of(case).label(case)


def describe(case: Case) -> str:
    """Return the case's label, followed by its options, switches and flags, and whether it loops."""
    settings = (f"{name}={value}" for name, value in {**case.switches, **case.env}.items())
    looping = ["in a loop" if case.loop.wait_every == 1 else "in a loop without waits"] if case.loop else []
    return " ".join([kind_of(case).description(case), *settings, *looping])
