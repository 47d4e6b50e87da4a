"""Finds an index or a label that is out of range in the saved inputs, which is the program's own mistake."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from hangbisect.ops.definitions.aten import tensor_tables
from hangbisect.ops.shapes import size_of
from hangbisect.saved_inputs.arrays import Array
from hangbisect.saved_inputs.inputs import Inputs

Table = dict[str, Any]

_TAKES_ROWS = re.compile(r"_?embedding(_bag(_forward_only)?|_renorm)?")
_TAKES_A_DIM = re.compile(r"gather|scatter(_add|_reduce)?|index_(select|add|copy|reduce|fill)")
_TAKES_LABELS = re.compile(r"nll_loss(2d|_nd)?(_forward)?|cross_entropy_loss|multi_margin_loss")
_TAKES_A_LIST = re.compile(r"index|_?index_put(_impl)?")
_IGNORED_LABEL = -100


@dataclass(frozen=True)
class _Lookup:
    indices: Table
    # The tensor and axis that are indexed, then any others that must have the same size.
    sized: list[tuple[Table, int]]
    from_the_end: bool = False  # negative indices are allowed
    ignored_label: int | None = None


@dataclass(frozen=True)
class BadIndex:
    description: str
    alone: Inputs  # inputs with only that index, into a table of the program's size. Every other size is 1
    corrected: Inputs  # the same inputs with an index of 0


def bad_index(inputs: Inputs) -> BadIndex | None:
    tables = inputs.tables
    for lookup in _lookups(inputs):
        array = inputs.arrays[_number(lookup.indices, tables)]
        table, axis = lookup.sized[0]
        if array is None or "int" not in array.dtype or not table["tensor"]:
            continue
        size = size_of(table["tensor"][axis], inputs.case.dims)
        allowed = range(-size if lookup.from_the_end else 0, size)
        for value in array.numbers():
            if value not in allowed and value != lookup.ignored_label:
                one = Array(array.dtype, (1,) * len(array.shape), b"")
                alone, corrected = (_alone(inputs, lookup, size, one.holding([n])) for n in (value, 0))
                return BadIndex(_description(lookup, int(value), size), alone, corrected)
    return None


def _lookups(inputs: Inputs) -> Iterator[_Lookup]:
    name = inputs.case.params["target"].partition(".")[0].removesuffix("_")
    match inputs.case.params["args"]:
        case [{"tensor": _} as table, {"tensor": _} as indices, *_] if _TAKES_ROWS.fullmatch(name):
            yield _Lookup(indices, [(table, 0)])
        case [{"tensor": _} as table, int(axis), {"tensor": _} as indices, *_] if _TAKES_A_DIM.fullmatch(name):
            yield _Lookup(indices, [(table, axis)], from_the_end=name == "index_fill")
        case [{"tensor": [_]} as table, {"tensor": _} as indices, *_] if name in ("take", "put"):
            yield _Lookup(indices, [(table, 0)], from_the_end=True)
        case [{"tensor": sizes} as scores, {"tensor": _} as labels, *rest] if _TAKES_LABELS.fullmatch(name):
            weights = [(value, 0) for value in rest if isinstance(value, dict) and "tensor" in value]
            ignored = rest[2] if len(rest) > 2 and "margin" not in name else _IGNORED_LABEL
            yield _Lookup(labels, [(scores, min(1, len(sizes) - 1)), *weights], ignored_label=ignored)
        case [{"tensor": _} as table, list(listed), *_] if _TAKES_A_LIST.fullmatch(name):
            axis = 0
            for indices in listed:
                is_mask = indices.get("dtype") in ("bool", "uint8")
                if "tensor" in indices and not is_mask:
                    yield _Lookup(indices, [(table, axis)], from_the_end=True)
                axis += len(indices["tensor"]) if is_mask else 1


def _number(table: Table, tables: list[Table]) -> int:
    return next(number for number, other in enumerate(tables) if other is table)


def _alone(inputs: Inputs, lookup: _Lookup, size: int, index: Array) -> Inputs:
    case = replace(inputs.case, params=copy.deepcopy(inputs.case.params))
    tables, dim = tensor_tables(case), "rows" if lookup.ignored_label is None else "classes"
    for table, axis in lookup.sized:
        tables[_number(table, inputs.tables)]["tensor"][axis] = dim
    dims = {name: 1 for table in tables for name in table["tensor"] if name in case.dims} | {dim: size}
    made_up = Inputs(replace(case, dims=dims), (None,) * len(tables))
    return made_up.with_array(_number(lookup.indices, inputs.tables), index)


def _description(lookup: _Lookup, value: int, size: int) -> str:
    table, axis = lookup.sized[0]
    if lookup.ignored_label is not None:
        return f"a label of {value}, with {size} classes"
    if axis % len(table["tensor"]) == 0:
        return f"an index of {value}, in a table of {size} rows"
    return f"an index of {value}, along an axis of size {size}"
