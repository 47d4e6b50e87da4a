"""How far a value may be from its reference. Every check of values or gradients uses these tolerances."""

import contextlib
from typing import Any

import torch

# In half precision this is 16 roundings. In fp32 it is the order of summation that matters.
TOLERANCE = {torch.float32: 5e-4, torch.float16: 0.015625, torch.bfloat16: 0.125}


def tolerance_of(*dtypes: Any) -> float:
    """Return the relative tolerance for a value that has passed through all of these dtypes."""
    return max(TOLERANCE.get(dtype, TOLERANCE[torch.float32]) for dtype in dtypes)


def products_dtype(dtype: Any, on_cpu: bool, uses_cudnn: bool = False) -> Any:
    """Return a dtype with the precision that torch's settings give a matrix product. TF32 counts as fp16."""
    # Older releases lack these settings, and some say so with an AssertionError.
    with contextlib.suppress(AttributeError, AssertionError):
        if dtype is torch.float16 and not on_cpu and torch.backends.cuda.matmul.allow_fp16_accumulation:
            return torch.bfloat16
    try:
        precision = (torch.backends.mkldnn if on_cpu else torch.backends.cuda).matmul.fp32_precision
    except (AttributeError, AssertionError):
        precision = torch.get_float32_matmul_precision()
    if precision in ("bf16", "medium"):
        return torch.bfloat16
    return torch.float16 if precision in ("tf32", "high") or (uses_cudnn and not on_cpu) else dtype


def allowed_error(size: Any, typical: Any, tolerance: float, dtype: Any) -> Any:
    """Return how far off a value may be: a fraction of its size and of a typical one, plus the least step."""
    limits = torch.finfo(dtype)
    return tolerance * size + (tolerance * typical + limits.tiny * limits.eps)


def differs(got: Any, want: Any, typical: Any, tolerance: float) -> Any:
    """Return a mask of the values that are further off than is allowed, or are NaN."""
    return ~((got - want).abs() <= allowed_error(want.abs(), typical, tolerance, got.dtype))
