"""Shrinks a looped case roughly, since each pass is slow and shows only that the fault is rarer at that size."""

import math
from collections.abc import Callable

from hangbisect.search.dims import find_support
from hangbisect.search.smallest import Smallest
from hangbisect.search.split import first_failing

_STEP = 1.08  # the ratio between the sizes that are tried


def shrink_roughly(smallest: Smallest, may_go_on: Callable[[], bool]) -> None:
    """Bring each dim to within a step of its least failing size, for as long as `may_go_on` allows."""
    if may_go_on():
        find_support(smallest, may_go_on)
    for number, dim in enumerate(reversed(smallest.raised_dims)):
        _shrink(smallest, dim, may_go_on, looks_below_first=number > 0)


def _shrink(smallest: Smallest, dim: str, may_go_on: Callable[[], bool], *, looks_below_first: bool) -> None:
    prober, case = smallest.prober, smallest.case
    top, floor = case.axes[dim], prober.space.floor(dim)
    steps = range(math.ceil(math.log(top / floor, _STEP)) + 1)
    sizes = sorted({max(floor, math.ceil(top / _STEP**step)) for step in steps})

    def fails(index: int) -> bool:
        return may_go_on() and smallest.offer(case.resized({dim: sizes[index]}))

    # If the fault depends on a product of dims, shrinking the first dim has left no slack for the others.
    last = len(sizes) - 1
    if last and (not looks_below_first or fails(last - 1)):
        first_failing(0, last - looks_below_first, fails, lambda _: prober.effort.hang_cost())
