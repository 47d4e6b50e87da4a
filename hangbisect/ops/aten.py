"""Any aten op, replayed on made-up tensors. Its arguments may come from a stranger's list.

An argument is a number, a bool, a plain word, a list of arguments, or one of these tables:

    {tensor = [SIZE...], dtype = NAME, order = [AXIS...], gaps = [N...], cpu = true}
    {dim = NAME}    {torch = NAME}    {float = "inf"}    {device = "cpu" | "gpu"}    {none = true}

A SIZE is a number or the name of a dim. `order` lists the axes as they lie in memory, less the broadcast
ones, and `gaps` has, for each of those, how many times wider than its contents a step along it is.
A tensor with no dtype has the case's.
"""

import keyword
import math
import re
from typing import Any

import msgspec

from hangbisect.case import Case
from hangbisect.errors import UsageError
from hangbisect.ops import source, spec
from hangbisect.ops.spec import Body, Op, Scene

_FLOATS = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_WHOLE = ("bool", "uint8", "int8", "int16", "int32", "int64")
_CONSTANTS = (
    *_FLOATS,
    *_WHOLE,
    "strided",
    "contiguous_format",
    "preserve_format",
    "channels_last",
    "channels_last_3d",
)
_TARGET = re.compile(r"(_?[a-z][a-z0-9_]*|__i?(?:and|or|xor|lshift|rshift)__)\.([A-Za-z][A-Za-z0-9_]*)")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_WORD = re.compile(r"[A-Za-z0-9_ ,>.-]{0,64}")
# These reach files or the terminal, and none of them is a kernel.
_FORBIDDEN = ("from_file", "save", "_print", "warn")
_LARGEST_ITEM = {"float64": 8, "int64": 8, "complex64": 8, "complex128": 16, "bool": 1, "uint8": 1, "int8": 1}


class _Tensor(msgspec.Struct, forbid_unknown_fields=True):
    tensor: list[int | str]
    dtype: str | None = None
    order: list[int] | None = None
    gaps: list[int] | None = None
    cpu: bool = False


class _Call:
    """Renders the arguments of one case, and refuses whatever is not plain data."""

    def __init__(self, case: Case, scene: Scene) -> None:
        self.case, self.scene = case, scene
        self.alloc: list[str] = []
        self.memory = 0
        target = _TARGET.fullmatch(case.params["target"])
        if not target or target[1] in _FORBIDDEN:
            raise UsageError(f"{case.params['target']!r} is not an aten op that can be replayed")
        arguments = [self.value(value) for value in case.params["args"]]
        for name, value in case.params["kwargs"].items():
            if not _NAME.fullmatch(name) or keyword.iskeyword(name):
                raise UsageError(f"{name!r} is not the name of an argument")
            arguments.append(f"{name}={self.value(value)}")
        function = "torch.ops.aten"
        for name in target.groups():
            function = f'getattr({function}, "{name}")' if keyword.iskeyword(name) else f"{function}.{name}"
        self.line = f"y = {function}({', '.join(arguments)})"

    def value(self, value: Any) -> str:
        match value:
            case bool() | int():
                return repr(value)
            case float() if math.isfinite(value):
                return repr(value)
            case str() if _WORD.fullmatch(value):
                return repr(value)
            case list():
                return f"[{', '.join(map(self.value, value))}]"
            case {"tensor": _}:
                return self.tensor(msgspec.convert(value, _Tensor))
            case {"dim": str(name)} if name in self.case.dims:
                return str(self.case.dims[name])
            case {"torch": name} if name in _CONSTANTS:
                return f"torch.{name}"
            case {"float": "inf" | "-inf" | "nan" as text}:
                return f'float("{text}")'
            case {"device": "cpu" | "gpu" as place}:
                return '"cpu"' if place == "cpu" else "device"
            case {"none": True}:
                return "None"
        raise UsageError(f"{value!r:.80} is not an argument that can be replayed")

    def tensor(self, given: _Tensor) -> str:
        shape = tuple(self.case.dims.get(size, -1) if isinstance(size, str) else size for size in given.tensor)
        order = list(range(len(shape))) if given.order is None else given.order
        gaps = given.gaps or [1] * len(order)
        dtype = given.dtype or spec.DTYPES[self.case.choices["dtype"]]
        sound = min(shape, default=0) >= 0 and len(gaps) == len(order) and min(gaps, default=1) >= 1
        if not sound or not set(order) <= set(range(len(shape))) or dtype not in (*_FLOATS, *_WHOLE):
            raise UsageError(f"{given!r:.120} is not a tensor that can be replayed")
        strides, count = [0] * len(shape), 1
        for axis, gap in reversed(list(zip(order, gaps, strict=True))):
            strides[axis] = count * gap
            count = strides[axis] * shape[axis]
        dense = given.order is None and given.gaps is None
        # Zero is the one value that is a valid index, whatever the op does with it.
        maker = "torch.randn" if dtype in _FLOATS else "torch.ones" if dtype == "bool" else "torch.zeros"
        arguments = f"{shape if dense else count}, dtype=torch.{dtype}"
        made = f"{maker}({arguments})" if given.cpu else source.on_device(maker, arguments, self.case, self.scene)
        self.memory += count * _LARGEST_ITEM.get(dtype, 4 if "32" in dtype else 2)
        name = f"t{len(self.alloc)}"
        self.alloc.append(f"{name} = {made}{'' if dense else f'.as_strided({shape}, {tuple(strides)})'}")
        return name


def _body(case: Case, scene: Scene) -> Body:
    call = _Call(case, scene)
    return Body(call.alloc, {"op": [call.line]})


def _objection(case: Case) -> str | None:
    try:
        if not all(map(_NAME.fullmatch, case.dims)):
            return "a dim's name is letters, digits and underscores"
        _Call(case, Scene())
    except (UsageError, msgspec.ValidationError) as error:
        return str(error)
    return None


ATEN = Op(
    "aten",
    summary="An op that a trace recorded.",
    example="",
    usage="",
    shapes=(),
    recorded=("target", "args", "kwargs", "error"),
    body=_body,
    memory=lambda case: _Call(case, Scene()).memory,
    objection=_objection,
)
