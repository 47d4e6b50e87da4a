"""The ways to shrink dims. Each works upward from sizes that pass, and stops at its first failure."""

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

# A set of dims is tried at a series of growing sizes only if there are at most this many such sets. Otherwise each
# is tried at its full size alone.
_MOST_LADDERS = 3
_MOST_CORNERS = 64
_MOST_REJECTED_RUNGS = 2
# Every slightly smaller product is tried only if that could reduce the size by more than this fraction.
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
            # Dims that shrank together mostly belong together: try one size below before searching the whole range.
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
    """Find the fewest dims that must be large for the failure.

    Try none, then each one, each pair and so on, with all other dims at their minimum.
    """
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
                # Skip ahead: a different fault is here, and costs as much as ours.
                clear_from[group] = 2 * case.size
            elif answer is Answer.REJECTED and prober.space.valid(case):
                rejections[group] += 1


def _lines(smallest: Smallest) -> Iterator[tuple[str, ...]]:
    """Yield the sets of dims to shrink: each dim alone, and dims of equal size together.

    Equal dims come first if they were equal in the starting case, and last otherwise.
    """
    start = smallest.prober.start.axes
    yield from (equals for equals in _equal_dims(smallest) if len({start.get(dim) for dim in equals}) == 1)
    yield from ((dim,) for dim in smallest.raised_dims)
    yield from _equal_dims(smallest)


def _equal_dims(smallest: Smallest) -> list[tuple[str, ...]]:
    groups = itertools.groupby(smallest.raised_dims, smallest.case.axes.__getitem__)
    return [equals for _, group in groups if len(equals := tuple(group)) > 1]


def _trade(smallest: Smallest) -> None:
    """Try other shapes with a slightly smaller product, which no change to a single dim can reach."""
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
    """Return sizes for `dims` that multiply to `product`, each from its minimum to its starting size, or None."""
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
