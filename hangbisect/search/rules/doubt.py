"""Finds the sizes at which a rule that predicts a failure is most likely to be wrong.

A rule can claim too much in a few ways: at some remainder of a size, in a gap between two failures, along a part of
its edge where nothing has failed yet, or where one dim outgrows another. A point (a size for each dim) scores doubt
for each of these that no failure has ruled out yet, so testing the highest score rules out the most.
"""

import bisect
import itertools
import math
import random
from collections.abc import Callable, Sequence

from hangbisect.search.rules.region import SizeRegion
from hangbisect.search.rules.rule import Rule, Sizes

# How often the multiples of each number are an exception, roughly. Tiles are powers of two.
_MODULI = {2: 1.5, 3: 1.0, 4: 1.0, 5: 0.6, 7: 0.5, 8: 1.0, 16: 1.0, 32: 1.0, 64: 1.0, 128: 0.6, 256: 0.6}
_UNITS = (1, 2, 6, 16, 30, 64, 192, 210, 256, 768)
_BITS = range(1, 8)
# The weight of each source of doubt.
_REMAINDER = 0.06
_BIT = 0.16  # a bit that has been the same in every failure
_GAP = 1.0
_EDGE = 1.0
_RATIO = 0.3
_RIVAL = 1.5  # another rule that fits says "passes"
_NEAR_A_PASS = 1.0
_FREE_DIM = 0.35  # the weight of a size's doubt if the rule does not mention its dim
_PEAK = 0.3  # where in a gap between failures passes are likeliest: soon after the lower one
_MANY_PAIRS = 20  # with more pairs of dims, each point takes longer to score, so fewer are tried
_SEEDS, _POINTS = 12, 30


class Doubt:
    def __init__(
        self,
        rule: Rule,
        rivals: Sequence[Rule],
        region: SizeRegion,
        failing: Sequence[Sizes],
        refuting: Sequence[Sizes],
    ) -> None:
        """Set up the scoring of `rule`.

        `rivals` also fit the evidence, and `refuting` are passes that refuted earlier rules.
        """
        self.rule, self.rivals, self.region, self.failing, self.refuting = rule, rivals, region, failing, refuting
        self._failed_at = {dim: sorted({sizes[dim] for sizes in failing}) for dim in region.dims}
        self._of_size: dict[tuple[str, int], float] = {}
        self._of_point: dict[tuple[int, ...], float] = {}
        pairs = [(a, b) for a, b in itertools.permutations(region.dims, 2) if b in rule.dims]
        self._ratios = {(a, b): max(_log(sizes[a], sizes[b]) for sizes in failing) for a, b in pairs}

    def of(self, point: Sizes) -> float:
        key = tuple(point.values())
        if key not in self._of_point:
            self._of_point[key] = self._weigh(point)
        return self._of_point[key]

    def _weigh(self, point: Sizes) -> float:
        dims = self.rule.dims
        sizes = sum(self.of_size(dim, point[dim]) * (1 if dim in dims else _FREE_DIM) for dim in self.region.dims)
        below = min(sum(max(0, _log(known[dim], point[dim])) for dim in dims) for known in self.failing)
        ratio = max((_log(point[a], point[b]) - seen for (a, b), seen in self._ratios.items()), default=0)
        against = sum(not rival.may_hold(point) for rival in self.rivals)
        return (
            sizes
            + _EDGE * below / (below + 0.3)
            + _RATIO * (1 + 2 * bool(self.rule.rank)) * max(0, ratio) / (abs(ratio) + 0.3)
            + _RIVAL * (bool(against) + against / (len(self.rivals) or 1))
            + _NEAR_A_PASS / (1 + min((distance(point, near) for near in self.refuting), default=math.inf))
        )

    def of_size(self, dim: str, size: int) -> float:
        if (dim, size) not in self._of_size:
            failed = self._failed_at[dim]
            self._of_size[dim, size] = _of_remainders(size, failed) + _GAP * _of_gap(size, failed)
        return self._of_size[dim, size]

    def best_size(self, dim: str, low: int, high: int) -> int:
        """Return the size of `dim`, from `low` to `high`, with the highest doubt."""
        sizes = {self.region.moved(self.region.top, {dim: high - high % unit})[dim] for unit in _UNITS}
        return max((size for size in (high, *sorted(sizes)) if size >= low), key=lambda n: self.of_size(dim, n))

    def worst_point(self, smallest: Sizes, is_new: Callable[[Sizes], bool], rng: random.Random) -> Sizes | None:
        """Return the untested point with the highest doubt among those that the rule predicts to fail, or None."""
        region, rule = self.region, self.rule
        sizes = {dim: self._sizes_to_try(dim, rng) for dim in region.dims}
        points = [*self.failing, *self._edges_beside(region.top), *region.far_ends(rule, smallest)]
        for _ in range(_POINTS):
            point = region.moved(smallest, {dim: rng.choice(sizes[dim]) for dim in region.dims})
            if rule.holds(point):
                points += [point, *self._edges_beside(point)]
        for near in (max(points, key=self.of), *self.refuting[-1:]):
            for dim in region.dims:
                equals = [other for other in rule.dims if near[other] == near[dim] and dim in rule.dims]
                moves = [
                    dict.fromkeys(moving, size)
                    for size in sizes[dim]
                    for moving in dict.fromkeys([(dim,), tuple(equals) or (dim,)])
                ]
                reached = [point for move in moves if rule.holds(point := region.moved(near, move))]
                near = max(reached, key=self.of, default=near)
                points += [*reached, *self._edges_beside(near)]
        return next(filter(is_new, sorted(points, key=self.of, reverse=True)), None)

    def _edges_beside(self, point: Sizes) -> list[Sizes]:
        crossings = self.region.crossings(self.rule.holds, point, self.rule.dims) if self.rule.holds(point) else []
        return [inside for _, inside in crossings]

    def _sizes_to_try(self, dim: str, rng: random.Random) -> list[int]:
        region, failed = self.region, self._failed_at[dim]
        peaks = [round(low * (high / max(low, 1)) ** _PEAK) for low, high in itertools.pairwise(failed)]
        seeds = [*peaks, *(near[dim] for near in self.refuting[-1:])]
        common = math.gcd(*failed) or 1
        sizes = {region.low[dim], region.top[dim], *failed, *(region.log_uniform(rng, dim) for _ in range(_SEEDS))}
        for seed in seeds:
            sizes.update(seed + -seed % unit for unit in _UNITS)
            sizes.update(seed + 2**bit for bit in range(8))
            sizes.update(seed - seed % unit + n * unit for unit in (8, 64) for n in range(-3, 5))
            sizes.update(seed + -seed % common + part for part in range(1, 257) if common % part == 0)
        within = sorted(size for size in sizes if region.low[dim] <= size <= region.top[dim])
        return within[:: 1 + len(region.dims) ** 2 // _MANY_PAIRS]


def _of_remainders(size: int, failed: Sequence[int]) -> float:
    doubt = 0.0
    for modulus, weight in _MODULI.items():
        seen = {known % modulus for known in failed}
        if size % modulus not in seen:
            # The exception may be the multiples, or all but one remainder, or just this one.
            doubt += _REMAINDER * weight * ((size % modulus == 0) + 2 * (len(seen) == 1) + 1 / modulus)
    return doubt + _BIT * sum(all((known ^ size) >> bit & 1 for known in failed) for bit in _BITS)


def _of_gap(size: int, failed: Sequence[int]) -> float:
    index = bisect.bisect_left(failed, size)
    if index in (0, len(failed)) or failed[index] == size:
        return 0
    low, high = failed[index - 1 : index + 1]
    width = _log(high, low)
    place = _log(size, low) / width
    share = width / _log(failed[-1], failed[0])
    return min(place / _PEAK, (1 - place) / (1 - _PEAK)) * share * width / (width + 0.3)


def distance(one: Sizes, other: Sizes) -> float:
    return sum(abs(_log(one[dim], other[dim])) for dim in one)


def _log(size: int, other: int) -> float:
    return math.log((size or 0.5) / (other or 0.5))
