"""The rounding errors of interpolation. Kernels compute source coordinates in fp32, even in half precision."""

from typing import Any, List, Tuple

import torch

# A coordinate's error, as a fraction of its axis: the scale is rounded, and so is its product with the position.
_COORDINATE_ROUNDING = 2**-22


def _axes(name: str, given: Any, got: Any) -> List[Tuple[int, int]]:
    """Return each interpolated axis's size in the source and in the result, as the forward pass has them."""
    source, result = (got, given) if "backward" in name else (given, got)
    return list(zip(source.shape[2:], result.shape[2:]))


def coordinate_error(name: str, given: Any, got: Any) -> float:
    """Return how far the rounding of coordinates can move a value of the result. It grows with the axes' length."""
    if "upsample" not in name or "nearest" in name:
        return 0.0
    shift = _COORDINATE_ROUNDING * sum(source for source, _ in _axes(name, given, got))
    steepest = 2 * float(given.abs().max())
    terms = max(1.0, given.numel() / got.numel()) if "backward" in name else 1.0
    return shift * steepest * terms


def may_take_other_pixels(name: str, given: Any, got: Any) -> bool:
    """Return whether rounding can decide which pixel a nearest-neighbour interpolation takes."""
    for source, size in _axes(name, given, got):
        if max(source, size) % min(source, size):
            return True
        places = torch.arange(size, dtype=torch.float64, device="cpu") + (0.5 if "exact" in name else 0)
        exact = (places * source / size).floor()
        for dtype in (torch.float32, torch.float64):  # in fp32, 41 * (1 / 41) is less than 1
            if ((places.to(dtype) * (source / size)).floor() != exact).any():
                return True
    return False
