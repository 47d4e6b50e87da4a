"""The ops by name, and what can be said of the ops in a case."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from hangbisect.model.case import Case
from hangbisect.model.errors import UsageError
from hangbisect.ops import alloc, aten, attention, conv, ffn, linear, matmul, memcpy, softmax, spec
from hangbisect.ops.shapes import SWITCHES, find_dtype, parse_shape, parse_size
from hangbisect.ops.spec import Choice, Dim, Op, Param

# Each of these is a command, and a kind of case in a shape list.
COMMANDS = (
    linear.LINEAR,
    attention.ATTENTION,
    softmax.SOFTMAX,
    memcpy.MEMCPY,
    matmul.MATMUL,
    conv.CONV,
    ffn.FFN,
    alloc.ALLOC,
)
OPS = {op.name: op for op in (*COMMANDS, aten.ATEN)}

WARMUP = Param("warmup", 0, "Untimed runs before the timed ones", functools.partial(parse_size, least=0))


def choices_of(op: Op) -> tuple[Choice, ...]:
    return (spec.DTYPE, *op.choices, spec.INPUTS)


def options_of(op: Op) -> tuple[Dim | Choice | Param, ...]:
    return (*op.dims, spec.REPEAT, *choices_of(op), *op.params, WARMUP)


def build(name: str, shape: str | int | Sequence[int], options: Mapping[str, Any]) -> Case:
    """A case from its shape and options, as typed. An option that is None was not given."""
    op = OPS.get(name)
    if op not in COMMANDS or op is None:
        raise UsageError(f"unknown op {name!r}: the ops are {', '.join(op.name for op in COMMANDS)}")
    given = {key: str(value) for key, value in options.items() if value is not None}
    if unknown := given.keys() - {option.name for option in options_of(op)}:
        raise UsageError(f"{name} has no option {min(unknown)!r}")
    dims = _dims(op, shape if isinstance(shape, str | int) else "x".join(map(str, shape)), given)
    choices = {c.name: pick(c, given.get(c.name, c.values[0])) for c in choices_of(op)}
    case = Case(name, dims, choices, {}, _params(op, dims, given))
    if objection := op.objection(case):
        raise UsageError(f"{name} {spelled(case)[0]}: {objection}")
    return case


def _dims(op: Op, shape: str | int, given: Mapping[str, str]) -> dict[str, int]:
    sizes = parse_shape(str(shape), in_bytes=op.in_bytes)
    names = next((names for names in op.shapes if len(names) == len(sizes)), None)
    if names is None:
        count = f"{len(sizes)} size{'s' * (len(sizes) != 1)}"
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
    """Those that are not at their default."""
    params = {}
    for param in (*op.params, WARMUP):
        if param.name in given:
            value, default = _named(param.name, param.parse, given[param.name]), param.default
            if isinstance(param, conv.PerSide):
                value, default = param.spelled(value, dims), param.spelled([default], dims)
            if value != default:
                params[param.name] = value
    return params


def _named(name: str, parse: Any, text: str) -> Any:
    try:
        return parse(text)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def pick(choice: Choice, text: str) -> str:
    spelling = text.strip().lower().replace("_", "-")
    value = find_dtype(spelling) if choice is spec.DTYPE else SWITCHES.get(spelling, spelling)
    if value is None or value not in choice.values:
        raise UsageError(f"{choice.name} cannot be {text!r}: it is one of {', '.join(choice.values)}")
    return value


def spelled(case: Case) -> tuple[str, dict[str, Any]]:
    """The shape and the options other than defaults from which `build` makes this case."""
    op = OPS[case.op]
    fitting = [names for names in op.shapes if set(names) <= case.dims.keys()]
    defaults = {d.name: case.dims.get(d.default) if isinstance(d.default, str) else d.default for d in op.dims}
    # The shortest shape that leaves only defaults out, such as matmul's batch of 1.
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


def memory(case: Case) -> tuple[int, int]:
    """The most bytes that the case's tensors take at once: on the device, and on the host beside it."""
    device = host = 0
    for part in case.parts:
        if op := OPS.get(part.op):
            gradients = 2 if part.choices.get("backward") == "on" else 1
            device = max(device, op.memory(part) * gradients - op.on_host(part))
            host = max(host, op.on_host(part))
    return device, host


def floors(case: Case) -> dict[str, int]:
    """The least size of each of the case's axes whose least size is not 1."""
    if case.steps:
        return {f"{n}.{dim}": size for n, step in enumerate(case.steps, 1) for dim, size in floors(step).items()}
    least = conv.floors(case) if case.op == conv.CONV.name else case.floors
    return {dim: size for dim, size in least.items() if size > 1}


def objection(case: Case) -> str | None:
    return next(filter(None, (OPS[part.op].objection(part) for part in case.parts if part.op in OPS)), None)


def needs_gpu(case: Case) -> str | None:
    return next(filter(None, (OPS[part.op].needs_gpu(part) for part in case.parts if part.op in OPS)), None)


def rates(case: Case, seconds: float | None) -> tuple[float | None, float | None]:
    """TFLOP/s and GB/s, where the op has such a measure. The backward pass counts as two forward ones."""
    if case.op not in OPS or not seconds:
        return None, None
    op = OPS[case.op]
    per_second = case.dims.get("repeat", 1) * (3 if case.choices.get("backward") == "on" else 1) / seconds
    return op.flops(case) * per_second / 1e12 or None, op.bytes_moved(case) * per_second / 1e9 or None
