"""Describes in words the saved values that remain after shrinking."""

import math

from hangbisect.saved_inputs.arrays import Array
from hangbisect.saved_inputs.inputs import Inputs

_MOST_TENSORS_DESCRIBED = 3


def described(inputs: Inputs) -> str:
    arrays = [array for array in inputs.arrays if array and array.count]
    if len(arrays) > _MOST_TENSORS_DESCRIBED:
        return f"the values of {len(arrays)} tensors"
    return "; and ".join(map(_described, arrays)) or "no saved value: made-up ones fail too"


def _described(array: Array) -> str:
    values = _values(array)
    return values if array.count == 1 else f"{values}, in a tensor of {'x'.join(map(str, array.shape))}"


def _values(array: Array) -> str:
    if not all(map(math.isfinite, array.numbers())):
        nans, infinities = (sum(map(test, array.numbers())) for test in (math.isnan, math.isinf))
        counted = _counted(nans, "NaN", "NaNs"), _counted(infinities, "infinity", "infinities")
        return " and ".join(filter(None, counted))
    low, high = min(array.numbers()), max(array.numbers())
    if array.is_complex:
        return f"complex values with parts from {low:g} to {high:g}"
    if low == high:
        return f"{'a value of' if array.count == 1 else 'every value'} {low:g}"
    for odd, common in ((high, low), (low, high)):
        if common in (0, 1) and sum(number != common for number in array.numbers()) == 1:
            return f"one value of {odd:g} among {'ones' if common else 'zeros'}"
    return f"values from {low:g} to {high:g}"


def _counted(count: int, one: str, many: str) -> str:
    return "" if count == 0 else f"one {one}" if count == 1 else f"{count} {many}"
