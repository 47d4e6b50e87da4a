"""`Family`: the aten ops by which programs reach a case's kernel, and what a workaround may do to their calls."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from hangbisect.model.case import Case
from hangbisect.ops.shapes import size_of

Sizes = dict[str, int]
Size = str | int  # a number, or an expression in the case's dims
Dims = Mapping[str, tuple[Size, ...]]  # each axis is the product of these

ALIGNMENT = 64  # of the sizes at which kernels are best tried
PRODUCTS = ("addmm", "mm")
BATCHED_PRODUCTS = ("bmm", "baddbmm")
CONVOLUTIONS = ("convolution", "convolution_backward")
ATTENTION = ("scaled_dot_product_attention",)

_SIDES = ("width", "height", "depth")


@dataclass(frozen=True)
class Family:
    """The calls that a case stands for. Its Python text may name whatever `workaround.py` can hold."""

    ops: tuple[str, ...]
    axes: str  # Python for the function in `ops/under_test/` that gives a call's axes
    dims: Dims  # the same axes, by the case's dims
    cuttable: tuple[str, ...]  # the one that it hurts most to cut comes first
    nouns: Mapping[str, str] = field(default_factory=dict)  # what a size along an axis counts
    condition: str | None = None  # Python: which of the ops' calls belong to the family
    gemm_axes: tuple[str, ...] = ()  # the sizes of the matrix product as which it runs. Zeros can pad these
    before_cutting: tuple[str, ...] = ()  # Python for the methods that a call needs before it is cut or padded
    # By a value of the case's `layout` choice: Python for the method that lays a call's tensors out so.
    layouts: Mapping[str, str] = field(default_factory=lambda: {"contiguous": "contiguous"})
    can_change_dtype: bool = True
    can_move_to_cpu: bool = True
    is_guessed: bool = False  # from an aten op's name. Only torch can tell whether it can be cut or decomposed
    # Given the start and a resized case: that case, with the arguments that repeat its sizes made to agree.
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
    """Return the axes whose size is a dim, which a case can be given less of."""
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
    # With fewer channels in each group, a case is no piece of this one.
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
