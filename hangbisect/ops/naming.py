"""The names and descriptions that users see for an op's case, or for a sequence of them."""

from hangbisect.model.case import ARGUMENT_NAMES, Case
from hangbisect.ops.catalogue import OPS, spelled
from hangbisect.ops.definitions.aten import size_names

_MOST_STEPS_IN_A_LABEL = 3
_MOST_STEPS_DESCRIBED = 6


def op_name(case: Case) -> str:
    """Return the name of the case's op, such as `linear`, or `aten.cumsum.default`."""
    return f"{case.op}.{case.params['target']}" if "target" in case.params else case.op


def with_dims(name: str, case: Case) -> str:
    """Return the name, followed by each dim as `name=size`."""
    return " ".join([name, *(f"{dim}={size}" for dim, size in case.dims.items())])


def op_label(case: Case) -> str:
    """Return the op and its shape, such as `linear 3840x2560`."""
    if OPS[case.op].shapes:
        return f"{case.op} {spelled(case)[0]}"
    return _as_a_call(case, only_sized=True) if ARGUMENT_NAMES in case.params else with_dims(op_name(case), case)


def _as_a_call(case: Case, *, only_sized: bool) -> str:
    arguments = size_names.spelled_arguments(case, only_sized=only_sized)
    repeat = f" repeat={case.dims['repeat']}" if "repeat" in case.dims else ""
    return f"{op_name(case).removesuffix('.default')}({arguments}){repeat}"


def dim_names(case: Case) -> dict[str, str]:
    """Return the display name for each key of `case.axes`."""
    if not case.steps:
        return {dim: dim for dim in case.dims} | size_names.size_names(case)
    steps = enumerate(case.steps, 1)
    return {f"{n}.{dim}": f"step {n}'s {name}" for n, step in steps for dim, name in dim_names(step).items()}


def op_description(case: Case) -> str:
    """Return the label, the dtype, and each option that is not at its default."""
    options = spelled(case)[1] if OPS[case.op].shapes else {}
    others = (f"{name}={value}" for name, value in options.items() if name != "dtype")
    call = _as_a_call(case, only_sized=False) if ARGUMENT_NAMES in case.params else op_label(case)
    return " ".join([call, case.choices["dtype"], *others])


def steps_label(case: Case) -> str:
    """Return the label of one op, those of a few steps, or the count of many."""
    if len(case.parts) > _MOST_STEPS_IN_A_LABEL:
        return f"{len(case.parts)} steps"
    return " then ".join(map(op_label, case.parts))


def steps_description(case: Case) -> str:
    """Return the description of one op, those of a few steps, or the count of many."""
    if len(case.parts) > _MOST_STEPS_DESCRIBED:
        return steps_label(case)
    return "; then ".join(map(op_description, case.parts))
