"""The constraints of some aten ops on their arguments, so that a replay runs, even at other sizes."""

import re
from typing import Any

from hangbisect.ops.shapes import size_of

Size = int | str

# The tensors, by position, for which an op refuses random values, or a GPU fails an assert on them.
_FILLS = {
    r"bernoulli\.(default|out)|multinomial\..*|poisson\..*": {0: "unit"},
    r"bernoulli_?\.Tensor|normal\.\w+_Tensor|(nan)?quantile\..*": {1: "unit"},
    r"binary_cross_entropy\..*": {0: "unit", 1: "unit"},
    r"binary_cross_entropy_backward\..*": {1: "unit", 2: "unit"},
    r"(linalg_)?cholesky\..*": {0: "eye"},
    r"(linalg_(lu|ldl)_solve|lu_unpack)\..*": {1: "ones"},
    r"lu_solve\..*": {2: "ones"},
    r"multilabel_margin_loss_backward\..*": {4: "ones"},
    r"masked_scatter_?\..*": {1: "zeros"},
}


def choose_fills(target: str, args: list[Any]) -> None:
    """Give a `fill` to each tensor in `args` for which the op would refuse random values."""
    for targets, fills in _FILLS.items():
        for value, fill in zip(args, map(fills.get, range(len(args))), strict=True):
            if fill and re.fullmatch(targets, target) and isinstance(value, dict) and "tensor" in value:
                value["fill"] = fill


def tie_sizes(target: str, args: list[Any], dims: dict[str, int]) -> None:
    """Rewrite in place each size that depends on other sizes, as an expression in them or else as a fixed number.

    As a dim of its own it could never be shrunk, since changing it alone makes the call invalid.
    """
    name = target.partition(".")[0]
    shapes = [value["tensor"] for value in args if isinstance(value, dict) and "tensor" in value]
    if re.fullmatch(r"(reflection|replication)_pad\dd_backward", name):
        gradient, unpadded = shapes
        gradient[:] = unpadded
        for axis, sides in _paddings(args[2]):
            gradient[axis] = _plus(unpadded[axis], sum(sides))
    elif name in ("native_group_norm", "native_group_norm_backward"):
        batch, channels, *plane = shapes[0]
        first = 5 if name.endswith("backward") else 3
        area = "*".join(size for size in plane if isinstance(size, str)) or args[first + 2]
        args[first : first + 3] = map(_as_argument, (batch, channels, area))
    elif re.fullmatch(r"_?upsample_\w+_backward", name) and isinstance(args[1], list):
        args[1][:], args[2][:2] = map(_as_argument, shapes[0][2:]), map(_as_argument, shapes[0][:2])
    elif name in ("slice_backward", "select_backward"):
        axis, sizes = args[2] % len(args[1]), list(shapes[0])
        if name == "slice_backward":
            shapes[0][axis] = size_of(sizes.pop(axis), dims)
        args[1][:] = map(_as_argument, [*sizes[:axis], args[1][axis], *sizes[axis:]])
    elif (pool := re.fullmatch(r"(?:max|avg)_pool(\d)d\w*_backward", name)) and shapes[0] != shapes[1]:
        for shape in shapes:
            shape[-int(pool[1]) :] = [size_of(size, dims) for size in shape[-int(pool[1]) :]]


def floors_of(target: str, args: list[Any]) -> dict[str, int]:
    """Return the minimum size of each dim: reflection padding needs more values than it adds on a side."""
    if not re.match(r"reflection_pad\dd", target):
        return {}
    unpadded, padding = args[1:3] if "backward" in target else args[:2]
    least = {unpadded["tensor"][axis]: max(sides) + 1 for axis, sides in _paddings(padding)}
    return {dim: floor for dim, floor in least.items() if isinstance(dim, str) and floor > 1}


def _paddings(padding: list[int]) -> list[tuple[int, list[int]]]:
    """Return each padded axis, counted from the end, with its padding before and after."""
    return [(-1 - n, padding[2 * n : 2 * n + 2]) for n in range(len(padding) // 2)]


def _plus(size: Size, more: int) -> Size:
    return size + more if isinstance(size, int) else f"{size}{more:+}" if more else size


def _as_argument(size: Size) -> Any:
    return {"dim": size} if isinstance(size, str) else size
