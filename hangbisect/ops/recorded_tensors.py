"""Helpers for an op's `recognisers`, which inspect the tensors of a recorded call.

A call counts as one of our ops only if its tensors have the same memory layout. Any other is replayed as recorded.
"""

from collections.abc import Callable, Sequence
from typing import Any

from hangbisect.model.call import Call
from hangbisect.model.case import Case
from hangbisect.ops.shapes import find_dtype

RecordedTensor = dict[str, Any]  # its shape, stride, dtype and device


def from_arguments(recognise: Callable[..., Case]) -> Callable[[Call], Case]:
    """Wrap a function of the recorded op's own arguments, so that it takes a `Call` as a recogniser does."""
    return lambda call: recognise(*(call.args or ()), **call.kwargs)


def require(same_as_ours: object) -> None:
    """Raise ValueError, which means that the call is not this op, unless the condition holds."""
    if not same_as_ours:
        raise ValueError


def shared_dtype(*tensors: RecordedTensor | None) -> str:
    """Return the tensors' dtype. Raise ValueError unless they all have the same dtype and device."""
    ((dtype, _),) = {(tensor["dtype"], tensor["device"]) for tensor in tensors if tensor}
    return find_dtype(dtype) or dtype


def is_dense(tensor: RecordedTensor, order: Sequence[int] = ()) -> bool:
    """Return whether the tensor's axes lie in memory in this order, outermost first, with no gap or broadcast."""
    extent = 1
    for axis in reversed(order or range(len(tensor["shape"]))):
        if tensor["shape"][axis] > 1 and tensor["stride"][axis] != extent:
            return False
        extent *= tensor["shape"][axis]
    return True


def layout_of(other: str, order: Sequence[int], *tensors: RecordedTensor) -> str:
    """Return `contiguous`, or `other` if the tensors' axes lie in `order`. Raise ValueError if neither holds."""
    if all(map(is_dense, tensors)):
        return "contiguous"
    require(all(is_dense(tensor, order) for tensor in tensors))
    return other


def last_two_swapped(tensor: RecordedTensor) -> list[int]:
    """Return the order of the axes of a transposed matrix, or of a batch of them."""
    *outer, rows, cols = range(len(tensor["shape"]))
    return [*outer, cols, rows]


def is_flipped(matrix: RecordedTensor) -> bool:
    """Return whether the matrix is a transposed view. Raise ValueError if it has gaps."""
    require(is_dense(matrix) or is_dense(matrix, last_two_swapped(matrix)))
    return bool(matrix["stride"][-2] < matrix["stride"][-1])


def has_bias(bias: RecordedTensor | None, size: int) -> bool:
    """Return whether there is a bias. Raise ValueError if it is not a plain vector of this size."""
    require(bias is None or (bias["shape"] == [size] and is_dense(bias)))
    return bias is not None
