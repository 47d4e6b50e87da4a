"""Small helpers that inspect a tensor's kind and its values."""

import math
from typing import Any, Callable, List, Tuple

import torch

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
FLOATS = {*DTYPE_NAMES, torch.complex64, torch.complex128}
_SEED_DTYPE = getattr(torch, "uint64", torch.int64)  # the dtype of attention's random seed
_DTYPES = {*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, _SEED_DTYPE}


def leaves(value: Any) -> List[Any]:
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, (list, tuple)) else [value]


def tensors_in(value: Any) -> List[Any]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def is_plain(tensor: Any) -> bool:
    """Return whether this is an ordinary dense tensor, whose values can be read."""
    dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return dense and tensor.dtype in _DTYPES and not (tensor.is_nested or tensor.is_meta or tensor._is_zerotensor())


def storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage().untyped()


def extremes(value: Any) -> Tuple[float, float]:
    """Return the least and the greatest value of a number or a tensor, without a copy.

    Both are NaN if it has a NaN.
    """
    if not isinstance(value, torch.Tensor):
        return (value, value) if isinstance(value, float) else (0, 0)
    if value.dtype not in FLOATS or not value.numel():
        return 0, 0
    real = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    return real.amin().item(), real.amax().item()


def is_finite(value: Any) -> bool:
    if isinstance(value, torch.Tensor) and value.dtype in DTYPE_NAMES:  # a sum is quicker, but it may overflow
        total = value.sum(dtype=torch.float32) if value.is_cuda and value.dtype is torch.float16 else value.sum()
        if math.isfinite(total.item()):
            return True
    return all(map(math.isfinite, extremes(value)))


def passes_on(inputs: List[Any], result: Any) -> bool:
    """Return whether a NaN or an infinity in the result comes from the inputs: from one there, or a mask."""
    masked = False
    for value in inputs:
        low, high = extremes(value)
        if not high < math.inf:
            return True
        dtype = value.dtype if isinstance(value, torch.Tensor) else result.dtype
        masked |= low < 0 and low <= 0.99 * torch.finfo(dtype).min
    return masked and extremes(result)[1] < math.inf


def with_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return the value with `change` applied to each tensor in it."""
    if isinstance(value, (list, tuple)):
        return [with_tensors(item, change) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value
