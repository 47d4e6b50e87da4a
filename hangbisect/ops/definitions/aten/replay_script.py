"""The script of an `aten` case. Its arguments may come from a stranger's list, so only plain data is accepted.

An argument is a number, a bool, a plain word, a list of arguments, or one of these tables:

    {tensor = [SIZE...], dtype = NAME, order = [AXIS...], gaps = [N...], cpu = true}
    {dim = SIZE}    {torch = NAME}    {float = "inf"}    {device = "cpu" | "gpu"}    {none = true}

A SIZE is a number, the name of a dim, or an expression such as "d1+64" or "d2*d3". `order` lists the axes as they
lie in memory, without the broadcast ones. `gaps` gives, for each of those, its stride as a multiple of the span
of the inner axes. A tensor with no dtype has the case's. Its values are generated, unless it has one of these keys:

    fill = WORD             generated too: "unit" (between 0 and 1), "zeros", "ones" or "eye"
    values = [NUMBER...]    in row-major order, with one value along a broadcast axis
    at = N                  likewise, from N bytes after the first line of the file beside the script
"""

import keyword
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import msgspec

from hangbisect.model.case import Case
from hangbisect.model.errors import UsageError
from hangbisect.ops import source, spec
from hangbisect.ops.shapes import size_of
from hangbisect.ops.spec import Body, Choice, ScriptContext

NAME = "aten"
INPUTS_FILE = "inputs.bin"
LAYOUT = Choice("layout", ("recorded", "contiguous"), "The strides of its tensors", extra=True)
ITEM_BYTES = {
    **dict.fromkeys(("bool", "uint8", "int8"), 1),
    **dict.fromkeys(("float16", "bfloat16", "int16"), 2),
    **dict.fromkeys(("float32", "int32"), 4),
    **dict.fromkeys(("float64", "int64", "uint64", "complex64"), 8),
    "complex128": 16,
}

_FLOATS = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_WHOLE = ("bool", "uint8", "int8", "int16", "int32", "int64", "uint64")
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
_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_WORD = re.compile(r"[A-Za-z0-9_ ,>.-]{0,64}")
# These reach files or the terminal, and none of them is a kernel.
_FORBIDDEN = ("from_file", "save", "_print", "warn")
# These change their input, are themselves a gradient, or break ties arbitrarily.
_NO_GRADIENT_TO_COMPARE = re.compile(
    r"_\.|out$|backward|^(a?(max|min)|sort|topk|kthvalue|\w*median|mode)\.|quantile|linalg_(eig|svd)"
)
_READ_FILE = (
    f'with open(os.path.join(os.path.dirname(__file__), "{INPUTS_FILE}"), "rb") as file:',
    "    file.readline()  # says in JSON what follows",
    "    saved = file.read()",
)


class _TensorTable(msgspec.Struct, forbid_unknown_fields=True):
    tensor: list[int | str]
    dtype: str | None = None
    order: list[int] | None = None
    gaps: list[int] | None = None
    cpu: bool = False
    fill: Literal["unit", "zeros", "ones", "eye"] | None = None
    values: list[Any] | None = None
    at: int | None = None


def tensor_tables(case: Case) -> list[dict[str, Any]]:
    """Return the tables that describe the case's tensors, in the arguments' order. Other ops' cases have none."""

    def within(value: Any) -> Iterator[dict[str, Any]]:
        if isinstance(value, list):
            for item in value:
                yield from within(item)
        elif isinstance(value, dict) and "tensor" in value:
            yield value

    return list(within([case.params.get("args"), list(case.params.get("kwargs", {}).values())]))


def has_invented_inputs(case: Case) -> bool:
    """Return whether the case replays a recorded op on generated values, which may cause an exception."""
    return any(part.op == NAME and not part.params.get("as_saved") for part in case.parts)


class _RenderedCall:
    """Renders the arguments of one case, and refuses whatever is not plain data."""

    def __init__(self, case: Case, context: ScriptContext) -> None:
        self.case, self.context = case, context
        self.tensors: list[str] = []  # the tensors' variable names
        self.alloc: list[str] = []
        self.memory = 0
        self.reads_file = False
        target = _TARGET.fullmatch(case.params["target"])
        if not target or target[1] in _FORBIDDEN:
            raise UsageError(f"{case.params['target']!r} is not an aten op that can be replayed")
        self.args = [self.value(value) for value in case.params["args"]]
        self.kwargs: list[str] = []
        for name, value in case.params["kwargs"].items():
            if not _IDENTIFIER.fullmatch(name) or keyword.iskeyword(name):
                raise UsageError(f"{name!r} is not the name of an argument")
            self.kwargs.append(f"{name}={self.value(value)}")
        function = "torch.ops.aten"
        for name in target.groups():
            function = f'getattr({function}, "{name}")' if keyword.iskeyword(name) else f"{function}.{name}"
        self.function = function
        self.in_place = target[1].startswith("__i") or (target[1].endswith("_") and not target[1].endswith("__"))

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
                return self.tensor(msgspec.convert(value, _TensorTable))
            case {"dim": str(size)} if size_of(size, self.case.dims) >= 0:
                return str(size_of(size, self.case.dims))
            case {"torch": name} if name in _CONSTANTS:
                return f"torch.{name}"
            case {"float": "inf" | "-inf" | "nan" as text}:
                return f'float("{text}")'
            case {"device": "cpu" | "gpu" as place}:
                return '"cpu"' if place == "cpu" else "device"
            case {"none": True}:
                return "None"
        raise UsageError(f"{value!r:.80} is not an argument that can be replayed")

    def tensor(self, given: _TensorTable) -> str:
        shape = tuple(size_of(size, self.case.dims) for size in given.tensor)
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
        name = f"t{len(self.alloc)}"
        if given.values is None and given.at is None and given.fill != "eye":
            made = self.made_up(given, f"{shape if dense else count}, dtype=torch.{dtype}", dtype)
            made += "" if dense else f".as_strided({shape}, {tuple(strides)})"
        else:
            stored = tuple(size if axis in order else 1 for axis, size in enumerate(shape))
            place = '"cpu"' if given.cpu else "device"
            empty = f"torch.empty_strided({stored}, {tuple(strides)}, dtype=torch.{dtype}, device={place})"
            values = self.given_values(given, stored, dtype)
            made = f"{values}.to({place})" if dense else f"{empty}.copy_({values})"
            made += "" if stored == shape else f".expand({shape})"
        copied = not dense and self.case.choices.get(LAYOUT.name) == "contiguous"
        if copied:
            made += ".contiguous()"
            count += math.prod(shape)
        self.memory += count * ITEM_BYTES[dtype]
        self.tensors.append(name)
        self.alloc.append(f"{name} = {made}")
        return name

    def made_up(self, given: _TensorTable, arguments: str, dtype: str) -> str:
        # Zero is the one value that is a valid index, whatever the op does with it.
        maker = "torch.randn" if dtype in _FLOATS else "torch.ones" if dtype == "bool" else "torch.zeros"
        maker = {"unit": "torch.rand", "zeros": "torch.zeros", "ones": "torch.ones"}.get(given.fill or "", maker)
        return f"{maker}({arguments})" if given.cpu else source.on_device(maker, arguments, self.case, self.context)

    def given_values(self, given: _TensorTable, shape: tuple[int, ...], dtype: str) -> str:
        """Return Python for a dense tensor on the CPU that holds the table's values."""
        if given.values is not None:
            numbers = all(
                isinstance(n, int | float) or (isinstance(n, dict) and "float" in n) for n in given.values
            )
            if numbers and len(given.values) == math.prod(shape):
                return f"torch.tensor({self.value(given.values)}, dtype=torch.{dtype}).view({shape})"
        elif given.at is not None:
            if INPUTS_FILE in self.case.files:
                self.reads_file = True
                part = f"bytearray(saved[{given.at}:{given.at + math.prod(shape) * ITEM_BYTES[dtype]}])"
                return f"torch.frombuffer({part}, dtype=torch.{dtype}).view({shape})"
        elif len(shape) > 1:
            return f"torch.eye({shape[-2]}, {shape[-1]}, dtype=torch.{dtype}).expand({shape}).contiguous()"
        raise UsageError(f"{given!r:.120} does not have the values that it says")


def body(case: Case, context: ScriptContext) -> Body:
    call = _RenderedCall(case, context)
    alloc = [*(("import os", *_READ_FILE) if call.reads_file else ()), *call.alloc]
    stages = {"op": [f"y = {call.function}({', '.join([*call.args, *call.kwargs])})"]}
    has_gradient = not _NO_GRADIENT_TO_COMPARE.search(case.params["target"])
    unchecked = Body(
        alloc, stages, differentiable=call.tensors if has_gradient else (), changes_inputs=call.in_place
    )
    # An in-place op that is repeated works on its own results, so it cannot be checked.
    if not context.check or (
        call.in_place and (case.dims.get("repeat", 1) > 1 or case.params.get("warmup") or case.loop)
    ):
        return unchecked
    arguments = f"{call.function}, [{', '.join(call.args)}], dict({', '.join(call.kwargs)})"
    verify = [
        source.phase("check"),
        "judgement = expected and expected.judge(y)",
        *source.wrong_values('judgement and judgement.kind == "wrong"', "judgement.message"),
    ]
    return replace(unchecked, alloc=[*alloc, f"expected = value_checks.expect({arguments})"], verify=verify)


def objection(case: Case) -> str | None:
    """Return why the case's arguments cannot be replayed, or None."""
    try:
        if not all(map(_IDENTIFIER.fullmatch, case.dims)):
            return "a dim's name is letters, digits and underscores"
        _RenderedCall(case, ScriptContext())
    except (UsageError, msgspec.ValidationError) as error:
        return str(error)
    return None


def memory(case: Case) -> int:
    """Return the bytes that the case's inputs take."""
    return _RenderedCall(case, ScriptContext()).memory
