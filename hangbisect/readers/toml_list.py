"""Reads and writes hangbisect's own TOML list format. docs/shape-lists.md describes it."""

import functools
import operator
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict, replace

from hangbisect.model import flags
from hangbisect.model.case import ARGUMENT_NAMES, SEQUENCE, Case, sequence
from hangbisect.model.errors import UsageError
from hangbisect.model.settings import Entry
from hangbisect.ops import catalogue, spec
from hangbisect.ops.definitions.aten import OP as ATEN
from hangbisect.ops.shapes import LARGEST_SIZE
from hangbisect.readers.shape_list import ShapeList

VERSION = 1
LARGEST_FILE = 16 * 2**20
_FLAG_VALUE = re.compile(r"[A-Za-z0-9_.,:\[\]>= -]{0,200}")
_Seconds = Annotated[float, msgspec.Meta(gt=0, le=10**6)]


class _Table(msgspec.Struct, tag_field="op", forbid_unknown_fields=True, kw_only=True):
    name: str = ""


class _Aten(_Table, tag=ATEN.name, kw_only=True):
    target: str
    dtype: str | None = None
    dims: dict[str, Annotated[int, msgspec.Meta(ge=1, le=LARGEST_SIZE)]] = {}
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    names: list[Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]{0,63}\Z")]] = []


def _table_of(op: spec.Op) -> type:
    options = [(option.name, str | int | bool | list[int] | None, None) for option in catalogue.options_of(op)]
    fields: list[Any] = [("shape", str | int | list[int]), *options]
    return msgspec.defstruct(op.name, fields, bases=(_Table,), tag=op.name, kw_only=True)


_Step: Any = functools.reduce(operator.or_, map(_table_of, catalogue.COMMANDS), _Aten)


class _Chain(_Table, tag=SEQUENCE, kw_only=True):
    steps: Annotated[list[_Step], msgspec.Meta(min_length=1)]
    dtype: str | None = None
    feed: bool = False


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    description: str = ""
    timeout: _Seconds | None = None
    slow_after: _Seconds | None = None
    dtype: str | None = None
    env: dict[str, str | int] = {}
    case: list[_Step | _Chain] = []


def read(path: Path) -> ShapeList:
    if path.stat().st_size > LARGEST_FILE:
        raise UsageError("over the limit of 16 MiB for a TOML list")
    try:
        text = path.read_text("utf-8-sig")
        tables = msgspec.toml.decode(text)
        if tables.get("version") != VERSION:
            found = f"has version {tables['version']!r}" if "version" in tables else "has no version"
            raise UsageError(f"it {found}, and this hangbisect reads `version = {VERSION}`, without quotes")
        listed = msgspec.convert(tables, _File)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"line {line} is not UTF-8: save the file as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(_in_context(str(error), text)) from None
    if listed.slow_after and listed.timeout and listed.slow_after >= listed.timeout:
        raise UsageError("slow_after must be less than timeout")
    env = _flags(listed.env)
    shapes = ShapeList(timeout=listed.timeout, slow_after=listed.slow_after)
    for number, table in enumerate(listed.case, 1):
        try:
            shapes.append(Entry(table.name, replace(_case(table, listed.dtype), env=env)))
        except (UsageError, RecursionError) as error:
            raise UsageError(f"case {number}{f' ({table.name!a:.60})' if table.name else ''}: {error}") from None
    return shapes


def _in_context(message: str, text: str) -> str:
    """Return a parser's error message with the line that it refers to, or the case's number from one."""
    if line := re.search(r"at line (\d+)", message):
        quoted = text.split("\n")[int(line[1]) - 1]
        return f"not valid TOML: {message}: {quoted!a:.80}"
    if message.endswith(".op`"):
        message += f". The ops are {', '.join([*catalogue.OPS, SEQUENCE])}"
    index = re.search(r"`\$\.case\[(\d+)\]", message)
    return f"case {int(index[1]) + 1}: {message}" if index else message


def _flags(env: Mapping[str, str | int]) -> dict[str, str]:
    for name, value in env.items():
        if name not in flags.NAMES:
            raise UsageError(f"env: {name!a} is not a catalogued flag. If you trust it, give it with --env")
        if not _FLAG_VALUE.fullmatch(str(value)):
            raise UsageError(f"env: {value!a:.60} is not a value that {name} takes")
    return {name: str(value) for name, value in env.items()}


def _case(table: Any, dtype: str | None) -> Case:
    dtype = table.dtype if table.dtype is not None else dtype
    if isinstance(table, _Chain):
        return sequence((_case(step, dtype) for step in table.steps), **({"feed": True} if table.feed else {}))
    if isinstance(table, _Aten):
        choices = {"dtype": catalogue.pick(spec.DTYPE, dtype or "fp32"), "inputs": "device"}
        params = {"target": table.target, "args": table.args, "kwargs": table.kwargs}
        case = Case(
            ATEN.name, table.dims, choices, {}, params | ({ARGUMENT_NAMES: table.names} if table.names else {})
        )
        if objection := ATEN.objection(case):
            raise UsageError(objection)
        return case
    options = {name: value for name, value in asdict(table).items() if name not in ("name", "shape")}
    return catalogue.build(type(table).__name__, table.shape, options | {"dtype": dtype})


def render(entries: Iterable[Entry], description: str) -> str:
    """Return the TOML of a list of single cases, cut short if it would be too large to read back."""
    parts = [f"version = {VERSION}\ndescription = {_inline(description)}\n"]
    room = LARGEST_FILE - 2**12
    for entry in entries:
        case = entry.case
        if case.op == ATEN.name:
            own = {
                name: case.params[name]
                for name in ("target", "args", "kwargs", ARGUMENT_NAMES)
                if name in case.params
            }
            table = {"dtype": case.choices["dtype"], "dims": case.dims, **own}
        else:
            shape, options = catalogue.spelled(case)
            table = {"shape": shape, **options}
        rows = {"name": entry.name, "op": case.op, **table}
        text = "\n[[case]]\n" + "".join(f"{key} = {_inline(value)}\n" for key, value in rows.items())
        room -= len(text.encode())
        if room < 0:
            break
        parts.append(text)
    return "".join(parts)


def _inline(value: Any) -> str:
    """Write a value as TOML on one line. A library's writer would give each argument of an op its own table."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return msgspec.toml.encode({"v": value}).decode().removeprefix("v = ").strip()
