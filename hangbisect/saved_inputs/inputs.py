"""An aten case with saved values for some of its tensors: how to slice it, and how to make it runnable."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from hangbisect.model.case import Case
from hangbisect.ops.definitions.aten import INPUTS_FILE, tensor_tables
from hangbisect.ops.shapes import dim_in, size_of
from hangbisect.ops.spec import DTYPES
from hangbisect.saved_inputs.arrays import Array, file_of

_MOST_VALUES_IN_A_SCRIPT = 256  # per tensor


@dataclass(frozen=True)
class Inputs:
    case: Case  # the case as it is with generated tensors
    arrays: tuple[Array | None, ...]  # one for each of the case's tensors. None means generated values
    anchor: Mapping[str, int] = field(default_factory=dict)  # by dim, the index of a value that slicing must keep

    @property
    def tables(self) -> list[dict[str, Any]]:
        return tensor_tables(self.case)

    def fits_its_case(self) -> bool:
        """Return whether the arrays have the case's shapes and dtypes.

        A second run may have given the op other tensors.
        """

        def fits(table: dict[str, Any], array: Array | None) -> bool:
            shape = [size_of(size, self.case.dims) for size in table["tensor"]]
            stored = tuple(size if axis in table.get("order", [axis]) else 1 for axis, size in enumerate(shape))
            dtype = table.get("dtype", DTYPES[self.case.choices["dtype"]])
            return array is None or (array.dtype == dtype and (array.shape == stored or 0 in shape))

        return len(self.tables) == len(self.arrays) and all(map(fits, self.tables, self.arrays))

    def with_array(self, number: int, array: Array) -> "Inputs":
        return replace(self, arrays=(*self.arrays[:number], array, *self.arrays[number + 1 :]))

    def keeping(self, numbers: list[int]) -> "Inputs":
        return replace(self, arrays=tuple(array if n in numbers else None for n, array in enumerate(self.arrays)))

    def anchored(self, number: int, position: list[int]) -> "Inputs":
        along = zip(map(dim_in, self.tables[number]["tensor"]), position, strict=True)
        return replace(self, anchor={dim: at for dim, at in along if dim})

    def around_anchor(self, widths: Mapping[str, int]) -> "Inputs":
        windows = {}
        for dim, width in widths.items():
            start = max(0, min(self.anchor.get(dim, 0), self.case.dims[dim] - width))
            windows[dim] = range(start, min(start + width, self.case.dims[dim]))
        return self.cut(windows)

    def cut(self, windows: Mapping[str, range]) -> "Inputs":
        case = self.case.resized({dim: len(window) for dim, window in windows.items()})
        arrays = []
        for table, array in zip(self.tables, self.arrays, strict=True):
            for axis, size in enumerate(table["tensor"]):
                window = windows.get(dim_in(size) or "")
                if array and window and array.shape[axis] > 1:
                    array = array.narrowed(axis, range(window.start, window.start + size_of(size, case.dims)))
            arrays.append(array)
        anchor = {dim: at - windows[dim].start if dim in windows else at for dim, at in self.anchor.items()}
        return Inputs(case, tuple(arrays), anchor)

    def as_case(self, attach: Callable[[bytes], str], **params: Any) -> Case:
        case = msgspec.structs.replace(self.case, params=copy.deepcopy(self.case.params) | params)
        in_file = []
        for table, array in zip(tensor_tables(case), self.arrays, strict=True):
            if array is None:
                continue
            table.pop("fill", None)
            if array.count > _MOST_VALUES_IN_A_SCRIPT or (array.is_complex and array.count):
                in_file.append((table, array))
            else:
                table["values"] = [n if math.isfinite(n) else {"float": str(n)} for n in array.numbers()]
        if not in_file:
            return case
        file, starts = file_of(f"aten.{case.params['target']}", [array for _, array in in_file])
        for (table, _), at in zip(in_file, starts, strict=True):
            table["at"] = at
        return msgspec.structs.replace(case, files={INPUTS_FILE: attach(file)})
