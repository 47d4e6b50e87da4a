"""Names the sizes of an `aten` case after its op's schema: `input.size(1)` for a dim that the case calls `d1`."""

from collections.abc import Iterator
from typing import Any

from hangbisect.model.case import ARGUMENT_NAMES, Case
from hangbisect.ops.shapes import size_of


def size_names(case: Case) -> dict[str, str]:
    """Return each dim's display name, after the first argument that uses it.

    Empty if the schema's names are unknown.
    """
    names: dict[str, str] = {}
    for argument, value in _arguments(case) if ARGUMENT_NAMES in case.params else ():
        for size, name in _sizes_in(value, argument):
            if size in case.dims:
                names.setdefault(size, name)
    return names


def spelled_arguments(case: Case, *, only_sized: bool) -> str:
    """Return the arguments for display, as in `input[4, 300], dim=1`."""
    given = [(name, value) for name, value in _arguments(case) if value != {"none": True}]
    if only_sized:
        given = [(name, value) for name, value in given if any(_sizes_in(value, name))]
    return ", ".join(f"{name}{'' if _is_tensor(value) else '='}{_spelled(value, case)}" for name, value in given)


def _arguments(case: Case) -> list[tuple[str, Any]]:
    # torch's own documents call a schema's `self` the input.
    names = ["input" if name == "self" else name for name in case.params[ARGUMENT_NAMES]]
    return [*zip(names, case.params["args"], strict=False), *case.params["kwargs"].items()]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and "tensor" in value


def _sizes_in(value: Any, name: str) -> Iterator[tuple[Any, str]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _sizes_in(item, f"{name}[{index}]")
    elif _is_tensor(value):
        yield from ((size, f"{name}.size({axis})") for axis, size in enumerate(value["tensor"]))
    elif isinstance(value, dict) and "dim" in value:
        yield value["dim"], name


def _spelled(value: Any, case: Case) -> str:
    match value:
        case list():
            return f"[{', '.join(_spelled(item, case) for item in value)}]"
        case {"tensor": sizes}:
            return f"{[size_of(size, case.dims) for size in sizes]} {value.get('dtype') or ''}".rstrip()
        case {"dim": size}:
            return str(size_of(size, case.dims))
        case {"none": True}:
            return "None"
        case dict():
            return str(*value.values())
    return repr(value)
