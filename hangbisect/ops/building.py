"""Converts between an op's case and the shape and options that a user types for it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from hangbisect.model.case import Case
from hangbisect.model.errors import UsageError
from hangbisect.ops import spec
from hangbisect.ops.shapes import SWITCHES, find_dtype, parse_shape, parse_size
from hangbisect.ops.spec import Choice, Dim, Op, Param

WARMUP = Param("warmup", 0, "Untimed runs before the timed ones", functools.partial(parse_size, least=0))


def choices_of(op: Op) -> tuple[Choice, ...]:
    """Return the op's own choices, with those that every op has."""
    return (spec.DTYPE, *op.choices, spec.INPUTS)


def options_of(op: Op) -> tuple[Dim | Choice | Param, ...]:
    """Return every option that the op takes besides its shape."""
    return (*op.dims, spec.REPEAT, *choices_of(op), *op.params, WARMUP)


def build_case(op: Op, shape: str | int | Sequence[int], options: Mapping[str, Any]) -> Case:
    """Make a case of the op from its shape and options, as typed. An option that is None was not given."""
    given = {key: str(value) for key, value in options.items() if value is not None}
    if unknown := given.keys() - {option.name for option in options_of(op)}:
        raise UsageError(f"{op.name} has no option {min(unknown)!r}")
    dims = _dims(op, shape if isinstance(shape, str | int) else "x".join(map(str, shape)), given)
    choices = {c.name: pick(c, given.get(c.name, c.values[0])) for c in choices_of(op)}
    case = Case(op.name, dims, choices, {}, _params(op, dims, given))
    if objection := op.objection(case):
        raise UsageError(f"{op.name} {shape_and_options(op, case)[0]}: {objection}")
    return case


def _dims(op: Op, shape: str | int, given: Mapping[str, str]) -> dict[str, int]:
    sizes = parse_shape(str(shape), in_bytes=op.in_bytes)
    names = next((names for names in op.shapes if len(names) == len(sizes)), None)
    if names is None:
        count = "1 size" if len(sizes) == 1 else f"{len(sizes)} sizes"
        raise UsageError(f"shape {shape!r} has {count}, but {op.name} takes {op.usage}")
    shaped = dict(zip(names, sizes, strict=True))
    before: dict[str, int] = {}
    after: dict[str, int] = {}
    for dim in (*op.dims, spec.REPEAT):
        size = shaped[dim.default] if isinstance(dim.default, str) else shaped.get(dim.name, dim.default)
        if dim.name in given:
            in_bytes = op.in_bytes and dim is not spec.REPEAT
            size = _named(dim.name, functools.partial(parse_size, in_bytes=in_bytes), given[dim.name])
            if shaped.get(dim.name, size) != size:
                raise UsageError(f"{dim.name} is {shaped[dim.name]} in the shape, but {size} as an option")
        if size is not None and (dim, size) != (spec.REPEAT, 1):
            (before if isinstance(dim.default, int) else after)[dim.name] = size
    return {**before, **shaped, **after}


def _params(op: Op, dims: Mapping[str, int], given: Mapping[str, str]) -> dict[str, Any]:
    """Parse the given params, and return those that are not at their default."""
    params = {}
    for param in (*op.params, WARMUP):
        if param.name in given:
            value = _named(param.name, functools.partial(param.stored, dims=dims), given[param.name])
            if value != param.stored(None, dims):
                params[param.name] = value
    return params


def _named(name: str, parse: Any, text: str) -> Any:
    try:
        return parse(text)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def pick(choice: Choice, text: str) -> str:
    """Return the value of the choice that the typed text means, or raise UsageError."""
    spelling = text.strip().lower().replace("_", "-")
    value = find_dtype(spelling) if choice is spec.DTYPE else SWITCHES.get(spelling, spelling)
    if value is None or value not in choice.values:
        raise UsageError(f"{choice.name} cannot be {text!r}: it is one of {', '.join(choice.values)}")
    return value


def shape_and_options(op: Op, case: Case) -> tuple[str, dict[str, Any]]:
    """Return the shape, and the options other than defaults, from which `build_case` makes this case."""
    fitting = [names for names in op.shapes if set(names) <= case.dims.keys()]
    defaults = {d.name: case.dims.get(d.default) if isinstance(d.default, str) else d.default for d in op.dims}
    # Use the shortest shape that omits only defaults, such as matmul's batch of 1.
    names = next(
        (n for n in fitting if all(defaults.get(d, 0) == case.dims[d] for d in fitting[-1] if d not in n)), ()
    )
    sizes = (_in_units(case.dims[name]) if op.in_bytes else str(case.dims[name]) for name in names)
    options: dict[str, Any] = {d: s for d, s in case.dims.items() if d not in names and s != defaults.get(d)}
    options |= {c.name: case.choices[c.name] for c in choices_of(op) if case.choices[c.name] != c.values[0]}
    return "x".join(sizes), options | case.params


def _in_units(size: int) -> str:
    units = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
    return next((f"{size // unit}{name}" for name, unit in units if size % unit == 0), str(size))
