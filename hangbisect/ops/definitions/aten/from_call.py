"""Converts any recorded call to an `aten` case, in which sizes that must agree share one dim."""

import re
from collections import Counter
from typing import Any

from msgspec.structs import replace

from hangbisect.model.call import Call, device_of, tensors_in
from hangbisect.model.case import ARGUMENT_NAMES, Case
from hangbisect.ops.definitions.aten.demands import choose_fills, floors_of, tie_sizes
from hangbisect.ops.definitions.aten.replay_script import LAYOUT, NAME, objection, tensor_tables
from hangbisect.ops.shapes import find_dtype

# The ops whose list arguments hold sizes. Other ops' lists hold axes, strides or windows, which only look like
# sizes.
_LISTS_OF_SIZES = ("norm", "view", "reshape", "expand", "zeros", "ones", "full", "empty", "rand", "unflatten")


def as_aten(call: Call) -> Case | None:
    """Return a recorded call as an `aten` case, or None if it cannot be replayed from shapes alone."""
    namespace, _, target = call.op.partition(".")
    if namespace != "aten" or call.args is None or not device_of(call).startswith(("cpu", "cuda")):
        return None
    arguments = _Arguments(call, target)
    args = list(map(arguments.value, call.args))
    kwargs = {name: arguments.value(value) for name, value in call.kwargs.items()}
    dims = {name: size for (size, _), name in arguments.dims.items()}
    try:
        choose_fills(target, args)
        tie_sizes(target, args, dims)
        floors = floors_of(target, args)
    except (TypeError, ValueError, LookupError):
        return None  # its arguments are not those that the op takes
    params = {"target": target, "args": args, "kwargs": kwargs}
    known = {"error": call.error, "floors": floors, ARGUMENT_NAMES: call.names}
    params |= {name: value for name, value in known.items() if value}
    choices = {"dtype": find_dtype(arguments.dtype) or "fp32", "inputs": "device"}
    used = re.findall(r"\bd\d+", repr([args, kwargs]))
    case = Case(NAME, {dim: size for dim, size in dims.items() if dim in used}, choices, {}, params)
    if any("order" in table for table in tensor_tables(case)):
        case = replace(case, choices=choices | {LAYOUT.name: LAYOUT.values[0]})
    return None if objection(case) else case


class _Arguments:
    """Turns recorded arguments into an `aten` case's, and names their sizes as dims.

    Equal sizes in different arguments are taken to agree. Within one tensor they are separate dims.
    They are paired from the last axis, as broadcasting pairs them. Where that guess is wrong, the cases
    that it leads to raise an error and count as untestable, and the search moves equal dims together.
    """

    def __init__(self, call: Call, target: str) -> None:
        tensors = list(tensors_in([call.args, list(call.kwargs.values())]))
        self.dtype = next((tensor["dtype"] for tensor in tensors if find_dtype(tensor["dtype"])), "float32")
        self.on_gpu = device_of(call) != "cpu"
        self.sized_lists = any(word in target for word in _LISTS_OF_SIZES) and "vector" not in target
        self.dims: dict[tuple[int, int], str] = {}
        for tensor in tensors:
            self.sizes(tensor["shape"])
        self.makes_tensor = not tensors

    def sizes(self, shape: list[int]) -> list[int | str]:
        later = Counter(shape)
        named: list[int | str] = []
        for size in shape:
            later[size] -= 1
            named.append(size if size < 2 else self.dims.setdefault((size, later[size]), f"d{len(self.dims)}"))
        return named

    def value(self, value: Any) -> Any:
        match value:
            case None:
                return {"none": True}
            case [int(), *_] if self.sized_lists and all(type(n) is int and self._is_size(n) for n in value):
                return [{"dim": size} if isinstance(size, str) else size for size in self.sizes(value)]
            case list():
                return list(map(self.value, value))
            case {"shape": _}:
                return self.tensor(value)
            case {"device": place}:
                return {"device": "cpu" if self.on_gpu and place == "cpu" else "gpu"}
        return value

    def _is_size(self, number: int) -> bool:
        return self.makes_tensor or number < 2 or (number, 0) in self.dims

    def tensor(self, tensor: dict[str, Any]) -> dict[str, Any]:
        shape, stride = tensor["shape"], tensor["stride"]
        made: dict[str, Any] = {"tensor": self.sizes(shape)}
        if tensor["dtype"] != self.dtype:
            made["dtype"] = tensor["dtype"]
        if self.on_gpu and tensor["device"] == "cpu":
            made["cpu"] = True
        wide = [axis for axis, size in enumerate(shape) if size > 1]
        order = sorted((axis for axis in wide if stride[axis]), key=lambda axis: -stride[axis])
        gaps: list[int] = []
        extent = 1
        for axis in reversed(order):
            gaps.insert(0, max(1, -(-stride[axis] // extent)))
            extent *= gaps[0] * shape[axis]
        if 0 not in shape and (order != wide or max(gaps, default=1) > 1):
            made |= {"order": order, "gaps": gaps}
        return made
