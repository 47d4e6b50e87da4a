"""The passes that shrink dims. Each comes from the passing side, and ends at its first failure."""

import itertools
import math
from collections.abc import Iterator

from hangbisect.case import Case
from hangbisect.search.evidence import Evidence
from hangbisect.search.line import Line

# Ladders are climbed only for so many sets of dims of one size; more get their top corner alone.
_MOST_LADDERS = 3
_MOST_CORNERS = 64
# A product is chased by trial only where that could gain more than this share of it.
_WORTH_A_FAILURE = 0.008
_MOST_TRADES = 256


def shrink_dims(evidence: Evidence) -> None:
    find_support(evidence)
    surveyed: set[tuple[str, ...]] = set()
    before = None
    while evidence.best != before:
        before = evidence.best
        for dims in lines(evidence):
            line = Line(evidence, dims)
            # Dims that came down together mostly belong together: look one step below before a whole scan.
            if any(dims[0] in group and group != dims for group in surveyed) and not line.fails(line.top - 1):
                surveyed.add(dims)
            if evidence.thorough and dims not in surveyed:
                line.visit_landmarks()
            surveyed.add(dims)
            line.descend()
        if evidence.thorough and evidence.best == before:
            trade(evidence)


def raised(evidence: Evidence) -> list[str]:
    """The dims of the best case that are above their floor, smallest first."""
    axes = evidence.best.axes
    return sorted((dim for dim in axes if axes[dim] > evidence.space.floor(dim)), key=axes.__getitem__)


def floor_case(evidence: Evidence) -> Case:
    return evidence.best.resized({dim: evidence.space.floor(dim) for dim in evidence.best.axes})


def find_support(evidence: Evidence) -> None:
    """Find which dims the failure needs: none, then one, then two, with all others at their floor."""
    top, floor, dims = evidence.best.axes, floor_case(evidence), raised(evidence)
    for count in range(len(dims) + 1):
        groups = list(itertools.islice(itertools.combinations(dims, count), _MOST_CORNERS))
        candidates = [floor.resized({dim: top[dim] for dim in group}) for group in groups]
        if count and evidence.thorough and (count == 1 or len(groups) <= _MOST_LADDERS):
            candidates += [
                floor.resized({dim: max(floor.axes[dim], min(rung, top[dim])) for dim in group})
                for group in groups
                for rung in _ladder(max(top[dim] for dim in group), dense=count == 1)
            ]
        if any(map(evidence.shrinks, sorted(candidates, key=lambda case: case.size))):
            return


def _ladder(top: int, *, dense: bool) -> list[int]:
    """Sizes just past a power of two: real limits lie there, and they are aligned to nothing."""
    sparse = (0, 3) if dense else (3,)
    dense_from = 5 if dense else 6
    return [2**bits + 1 for bits in (*sparse, *range(dense_from, top.bit_length())) if 2**bits + 1 < top]


def lines(evidence: Evidence) -> Iterator[tuple[str, ...]]:
    """Each dim alone, and dims of equal size together: first if they were equal from the start, else last."""
    start = evidence.start.axes
    yield from (tied for tied in _ties(evidence) if len({start.get(dim) for dim in tied}) == 1)
    yield from ((dim,) for dim in raised(evidence))
    yield from _ties(evidence)


def _ties(evidence: Evidence) -> list[tuple[str, ...]]:
    groups = itertools.groupby(raised(evidence), evidence.best.axes.__getitem__)
    return [tied for _, group in groups if len(tied := tuple(group)) > 1]


def trade(evidence: Evidence) -> None:
    """Try other shapes of a slightly smaller product, which no move of a single dim can reach."""
    dims, axes, floor = raised(evidence), evidence.best.axes, floor_case(evidence)
    if not dims or evidence.best.steps:
        return
    product = math.prod(axes[dim] for dim in dims)
    if len(dims) == 1:
        others = [dim for dim in axes if dim not in dims and evidence.start.axes[dim] >= product - 1 > 1]
        any(evidence.shrinks(floor.resized({dim: product - 1})) for dim in others)
        return
    largest = axes[dims[-1]]
    passing = product // largest * (largest - 1)
    power = 2 ** (product.bit_length() - 1)
    targets = [target for target in (power, power + 1) if passing < target < product]
    if 1 / largest > _WORTH_A_FAILURE:
        targets = list(range(max(passing + 1, product - _MOST_TRADES), product))
    for target in targets:
        shape = _factored(target, dims, evidence)
        if shape and evidence.shrinks(floor.resized(shape)):
            return


def _factored(product: int, dims: list[str], evidence: Evidence) -> dict[str, int] | None:
    """Sizes for `dims`, between their floors and the start, that multiply to `product`."""
    first, *rest = dims
    low, high = evidence.space.floor(first), evidence.start.axes[first]
    if not rest:
        return {first: product} if low <= product <= high else None
    small = [size for size in range(1, min(math.isqrt(product), 2**16) + 1) if product % size == 0]
    for size in [*reversed(small), *(product // size for size in reversed(small))]:
        if low <= size <= high and (shape := _factored(product // size, rest, evidence)):
            return {first: size, **shape}
    return None
