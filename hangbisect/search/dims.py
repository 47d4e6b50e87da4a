"""The ways to shrink dims. Each comes from the passing side, and ends at its first failure."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator

from hangbisect.model.case import Case
from hangbisect.search.evidence import Answer
from hangbisect.search.line import Line
from hangbisect.search.prober import Prober
from hangbisect.search.rungs import ladder
from hangbisect.search.smallest import Smallest

# Ladders are climbed only for so many sets of dims of one size; more get their top corner alone.
_MOST_LADDERS = 3
_MOST_CORNERS = 64
_MOST_REJECTED_RUNGS = 2
# A product is chased by trial only where that could gain more than this share of it.
_WORTH_A_FAILURE = 0.008
_MOST_TRADES = 256
_MOST_FACTORS = 3


def shrink_dims(smallest: Smallest) -> None:
    find_support(smallest)
    thorough = smallest.prober.thorough
    surveyed: set[tuple[str, ...]] = set()
    before = None
    while smallest.case != before:
        before = smallest.case
        for dims in _lines(smallest):
            line = Line(smallest, dims)
            # Dims that came down together mostly belong together: look one step below before a whole scan.
            if any(dims[0] in group and group != dims for group in surveyed) and not line.offer(line.top - 1):
                surveyed.add(dims)
            if not line.is_open():
                continue
            if thorough and dims not in surveyed:
                line.visit_landmarks()
            surveyed.add(dims)
            line.descend()
        if thorough and smallest.case == before:
            _trade(smallest)


def _floor_case(smallest: Smallest) -> Case:
    return smallest.case.resized({dim: smallest.prober.space.floor(dim) for dim in smallest.case.axes})


def find_support(smallest: Smallest, may_go_on: Callable[[], bool] = lambda: True) -> None:
    """Find which dims the failure needs: none, then one, then two, with all others at their floor."""
    prober, top, floor, dims = smallest.prober, smallest.case.axes, _floor_case(smallest), smallest.raised_dims
    for count in range(len(dims) + 1):
        groups = list(itertools.islice(itertools.combinations(dims, count), _MOST_CORNERS))
        rungs = []
        for group in groups:
            highest = max((top[dim] for dim in group), default=0)
            climbed = count and prober.thorough and (count == 1 or len(groups) <= _MOST_LADDERS)
            for size in (*(ladder(prober, highest, for_one_dim=count == 1) if climbed else ()), highest):
                case = floor.resized({dim: max(floor.axes[dim], min(size, top[dim])) for dim in group})
                rungs.append((case, group, size == highest))
        rejections: Counter[tuple[str, ...]] = Counter()
        clear_from: Counter[tuple[str, ...]] = Counter()
        for case, group, is_corner in sorted(rungs, key=lambda rung: rung[0].size):
            if not is_corner and (rejections[group] == _MOST_REJECTED_RUNGS or case.size < clear_from[group]):
                continue
            if not may_go_on() or smallest.offer(case):
                return
            answer = prober.evidence.answer_of(case)
            if answer is Answer.BREAKS:
                clear_from[group] = 2 * case.size  # another fault lives here, and it costs as much as ours
            elif answer is Answer.REJECTED and prober.space.valid(case):
                rejections[group] += 1


def _lines(smallest: Smallest) -> Iterator[tuple[str, ...]]:
    """Each dim alone, and dims of equal size together: first if they were equal from the start, else last."""
    start = smallest.prober.start.axes
    yield from (equals for equals in _equal_dims(smallest) if len({start.get(dim) for dim in equals}) == 1)
    yield from ((dim,) for dim in smallest.raised_dims)
    yield from _equal_dims(smallest)


def _equal_dims(smallest: Smallest) -> list[tuple[str, ...]]:
    groups = itertools.groupby(smallest.raised_dims, smallest.case.axes.__getitem__)
    return [equals for _, group in groups if len(equals := tuple(group)) > 1]


def _trade(smallest: Smallest) -> None:
    """Try other shapes of a slightly smaller product, which no move of a single dim can reach."""
    prober, case, floor = smallest.prober, smallest.case, _floor_case(smallest)
    dims, axes = smallest.raised_dims, case.axes
    if not dims or len(dims) > _MOST_FACTORS or case.steps:
        return
    product = math.prod(axes[dim] for dim in dims)
    if len(dims) == 1:
        others = [dim for dim in axes if dim not in dims and axes[dim] < product - 1 <= prober.start.axes[dim]]
        smallest.offer_in_turn([floor.resized({dim: product - 1}) for dim in others])
        return
    largest = axes[dims[-1]]
    passing = product // largest * (largest - 1)
    power = 2 ** (product.bit_length() - 1)
    targets = [target for target in (power - 1, power, power + 1) if passing < target < product]
    if 1 / largest > _WORTH_A_FAILURE:
        targets = list(range(max(passing + 1, product - _MOST_TRADES), product))
    for target in targets:
        if shape := _factored(target, dims, prober):
            traded = floor.resized(shape)
            if smallest.offer(traded) or prober.evidence.answer_of(traded) is Answer.REJECTED:
                return


def _factored(product: int, dims: list[str], prober: Prober) -> dict[str, int] | None:
    """Sizes for `dims`, between their floors and the start, that multiply to `product`."""
    first, *rest = dims
    low, high = prober.space.floor(first), prober.start.axes[first]
    if not rest:
        return {first: product} if low <= product <= high else None
    if product > math.prod(prober.start.axes[dim] for dim in dims):
        return None
    small = [size for size in range(1, min(math.isqrt(product), 2**16) + 1) if product % size == 0]
    for size in [*reversed(small), *(product // size for size in reversed(small))]:
        if low <= size <= high and (shape := _factored(product // size, rest, prober)):
            return {first: size, **shape}
    return None
