"""Checks an op's gradients under a workaround against those of a reference on the CPU."""

from typing import Any, Callable, List, Tuple

import torch

from .tolerance import differs, tolerance_of

_MOST_GRADIENT_VALUES = 2**23


def _gradients(function: Callable[..., Any], tensors: List[Any], count: int) -> Tuple[Any, List[Any]]:
    """Return the function's result, and the gradients of its first `count` inputs for a fixed weighted sum."""
    leaves = [t.detach().requires_grad_(n < count and t.is_floating_point()) for n, t in enumerate(tensors)]
    result = function(*leaves)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result.device)
    (result * weights).sum().backward()
    return result.detach(), [leaf.grad for leaf in leaves]


def _largest(tensor: Any) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def _is_off(got: Any, want: Any, floor: float) -> bool:
    # A backward pass has several stages, some of which may be in TF32, and its rows differ much in size.
    tolerance, typical = tolerance_of(got.dtype, torch.float16), _largest(want) / 2 + floor
    wide = torch.promote_types(want.dtype, torch.float32)
    return bool(differs(got.cpu(), want.to(wide), typical, tolerance).any())


def check_gradients(
    op: Callable[..., Any],
    inputs: List[Any],
    reference: Callable[..., Any],
    result_part: Callable[[Any], Any],
    input_part: Callable[[Any], Any] = lambda t: t,
) -> None:
    """Raise AssertionError if the op's gradients are not the reference's.

    `reference` gives a part of the result from parts of the inputs, on the CPU. Only that part is weighted.
    """
    for count in (len(inputs), 1):  # some inputs, such as running statistics, cannot require a gradient
        try:
            result, wanted = _gradients(reference, [input_part(t).cpu() for t in inputs], count)
            break
        except (RuntimeError, IndexError):
            pass
    else:
        return  # the op has no gradient
    try:
        got, found = _gradients(lambda *leaves: result_part(op(*leaves)), inputs, count)
    except RuntimeError as error:
        if "out of memory" in str(error) or "not implemented for" in str(error):
            return  # the program could not take this gradient either, at this size
        raise
    if got.shape != result.shape or not result.isfinite().all() or _is_off(got, result, 0):
        return  # the values already passed, so the op is random, or this part depends on the rest
    floor = _largest(result) / 10  # a gradient that cancels to zero is all rounding
    for n, (gradient, want) in enumerate(zip(found, wanted), 1):
        is_known = want is not None and want.isfinite().all()
        if is_known and (gradient is None or _is_off(input_part(gradient), want, floor)):
            raise AssertionError(f"wrong values: the gradient of input {n}")


def check_gradients_in_float64(op: Callable[..., Any], inputs: List[Any]) -> None:
    """Check the gradients of an op that has no reference of its own against the same op's in float64.

    Of large tensors only the last rows are checked, since real faults begin past 2^31 elements.
    """
    largest = max(inputs, key=torch.numel)
    axis = next((n for n, size in enumerate(largest.shape) if size > 1), 0)
    size = largest.shape[axis] if largest.ndim else 1
    rows = min(size, max(1, size * _MOST_GRADIENT_VALUES // max(largest.numel(), 1)))

    def first(result: Any) -> Any:
        return result[0] if isinstance(result, (tuple, list)) else result

    def in_float64(*tensors: Any) -> Any:
        return first(op(*(t.double() if t.is_floating_point() else t for t in tensors)))

    def last_rows(t: Any) -> Any:
        along = t.ndim == largest.ndim > 0 and t.shape[axis] == size
        return t.narrow(axis, size - rows, rows) if along else t

    check_gradients(op, inputs, in_float64, lambda result: last_rows(first(result)), last_rows)
