"""`Family`: the aten ops through which programs reach a case's kernel, and how a workaround may change them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from hangbisect.model.case import Case
from hangbisect.ops.shapes import size_of

Sizes = dict[str, int]
Size = str | int  # a number, or an expression in the case's dims
Dims = Mapping[str, tuple[Size, ...]]  # each axis's size is the product of these

ALIGNMENT = 64  # kernels are best tested at multiples of this size
PRODUCTS = ("addmm", "mm")
BATCHED_PRODUCTS = ("bmm", "baddbmm")
CONVOLUTIONS = ("convolution", "convolution_backward")
ATTENTION = ("scaled_dot_product_attention",)

_SIDES = ("width", "height", "depth")


@dataclass(frozen=True)
class Family:
    """The aten calls that a case stands for, and the axes along which a workaround may split or pad them.

    The fields that hold Python source may use any name that can be copied into `workaround.py`.
    """

    ops: tuple[str, ...]
    axes: str  # source for the function in `ops/under_test/` that gives a call's axes
    dims: Dims  # the same axes, in terms of the case's dims
    cuttable: tuple[str, ...]  # the axes that can be split, starting with the one whose splitting costs most
    nouns: Mapping[str, str] = field(default_factory=dict)  # by axis, a plural noun for what its size counts
    condition: str | None = None  # source that says which of the ops' calls belong to the family
    # The axes of the matrix product that it runs as, which can be padded with zeros.
    gemm_axes: tuple[str, ...] = ()
    before_cutting: tuple[str, ...] = ()  # source for the workarounds that must wrap any splitting or padding
    # For each value of the case's `layout` choice: source for the workaround that gives a call's tensors that
    # layout.
    layouts: Mapping[str, str] = field(default_factory=lambda: {"contiguous": "contiguous"})
    can_change_dtype: bool = True
    can_move_to_cpu: bool = True
    # Guessed from an aten op's name, so only torch can tell whether it can be split or decomposed.
    is_guessed: bool = False
    # Given the starting case and a resized one, returns the latter with any arguments that repeat its sizes
    # updated.
    after_resizing: Callable[[Case, Case], Case] = lambda start, case: case

    def sizes(self, case: Case) -> Sizes:
        """Return the case's size along each axis."""
        return {axis: math.prod(size_of(n, case.dims) for n in factors) for axis, factors in self.dims.items()}

    def resized(self, case: Case, sizes: Sizes) -> Case:
        """Return the case with these sizes along its axes."""
        dims: dict[str, int] = {}
        for axis, size in sizes.items() - self.sizes(case).items():
            *others, last = self.dims[axis]
            dims |= dict.fromkeys(map(str, others), 1) | {str(last): size}
        return self.after_resizing(case, case.resized(dims))


def _resizable(dims: Dims) -> tuple[str, ...]:
    """Return the axes that can be resized: those whose last factor is a dim, not a number or an expression."""
    return tuple(axis for axis, factors in dims.items() if str(factors[-1]).isidentifier())


def products(batch: Size, rows: Sequence[Size], inner: Size, columns: Size, *, batched: bool) -> Family:
    """Return the family of a matrix product with these sizes. The number of rows is the product of `rows`."""
    dims = {"inner": (inner,), "rows": tuple(rows), "columns": (columns,), "batch": (batch,)}
    nouns = {"inner": "terms of each sum", "batch": "matrices"}
    ops = BATCHED_PRODUCTS if batched else PRODUCTS
    return Family(ops, "matrix_axes", dims, _resizable(dims), nouns, gemm_axes=("inner", "rows", "columns"))


def convolutions(image: Sequence[Size], filters: Size, groups: int) -> Family:
    """Return the family of a convolution whose input has the shape `image`."""
    dims = {"channels": (image[1],), "filters": (filters,), "batch": (image[0],)}
    dims |= {side: (size,) for side, size in zip(_SIDES, reversed(image[2:]), strict=False)}
    if groups > 1:
        del dims["filters"]
    # A case with fewer channels in each group would not be a piece of this one.
    cuttable = tuple(axis for axis in _resizable(dims) if groups == 1 or axis != "channels")
    nouns = {"channels": "input channels", "filters": "output channels", "batch": "samples"}
    return Family(
        CONVOLUTIONS,
        "conv_axes",
        dims,
        cuttable,
        nouns | {side: f"in {side}" for side in _SIDES},
        gemm_axes=tuple(axis for axis in ("channels", "filters") if axis in cuttable),
        before_cutting=("bias_apart",),  # or each piece would add the bias
        layouts={
            "contiguous": "contiguous",
            "channels-last": "partial(laid_out, innermost={'input': 1, 'weight': 1, 'grad_output': 1})",
        },
    )


def by_shape(ops: tuple[str, ...], axes: str, shape: Sequence[Size], free: Sequence[int]) -> Family:
    """Return the family of ops whose axes are those of one shape. Only the axes numbered in `free` can be cut."""
    names = [f"axis {n} of {len(shape)}" for n in range(len(shape))]
    dims = {name: (size,) for name, size in zip(names, shape, strict=True)}
    nouns = {name: f"along axis {n}" for n, name in enumerate(names)}
    return Family(ops, axes, dims, _resizable({names[n]: dims[names[n]] for n in reversed(free)}), nouns)
