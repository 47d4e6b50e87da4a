"""The sizes that a rule covers (those that the op accepts, up to the starting case), and ways to pick them."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hangbisect.search.rules.rule import Rule, Sizes

Test = Callable[[Sizes], bool]

_ROUND = (2, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class SizeRegion:
    low: Sizes
    top: Sizes
    step: Sizes  # by dim: the op accepts only multiples of this
    leaders: dict[str, str]  # maps a dim to an earlier one that it must equal

    @property
    def dims(self) -> list[str]:
        """The dims that can vary independently."""
        return [dim for dim in self.top if self.low[dim] < self.top[dim] and dim not in self.leaders]

    def moved(self, sizes: Sizes, changes: Sizes) -> Sizes:
        """Return `sizes` with the changes applied, each adjusted to a size that the region allows."""
        moved = dict(sizes)
        for dim, size in changes.items():
            moved[dim] = max(self.low[dim], min(self.top[dim], size - size % self.step[dim]))
        for dim, leader in self.leaders.items():
            moved[dim] = moved[leader]
        return moved

    def crossings(self, holds: Test, inside: Sizes, dims: Sequence[str]) -> list[tuple[Sizes, Sizes]]:
        """Find where `holds` turns false as each dim goes down or up from `inside`.

        Return (outside, inside) pairs.
        """
        ends = [(dim, self.moved(inside, {dim: end[dim]})) for dim in dims for end in (self.low, self.top)]
        return [self._crossing(holds, end, inside, dim) for dim, end in ends if not holds(end)]

    def lowered(self, holds: Test, inside: Sizes, dim: str) -> Sizes:
        """Return `inside` with `dim` lowered as far as `holds` stays true."""
        lowest = self.moved(inside, {dim: self.low[dim]})
        return lowest if holds(lowest) else self._crossing(holds, lowest, inside, dim)[1]

    def _crossing(self, holds: Test, outside: Sizes, inside: Sizes, dim: str) -> tuple[Sizes, Sizes]:
        while True:
            middle = self.moved(inside, {dim: (outside[dim] + inside[dim]) // 2})
            if not min(outside[dim], inside[dim]) < middle[dim] < max(outside[dim], inside[dim]):
                return outside, inside
            outside, inside = (outside, middle) if holds(middle) else (middle, inside)

    def far_ends(self, rule: Rule, smallest: Sizes) -> list[Sizes]:
        """For each dim of the rule, return the point on the rule's edge at which its other dims are smallest."""
        ends = []
        for dim in rule.dims:
            point = self.moved(smallest, {other: self.top[other] for other in rule.dims})
            if rule.holds(point):
                for other in sorted(rule.dims, key=lambda other: other == dim):
                    point = self.lowered(rule.holds, point, other)
                ends.append(point)
        return ends

    def random_points(self, rng: random.Random) -> Iterator[Sizes]:
        """Yield random points forever: in turn uniform, log-uniform, and a mix of round sizes and extremes."""
        while True:
            yield self.moved(self.top, {dim: rng.randint(self.low[dim], self.top[dim]) for dim in self.dims})
            yield self.moved(self.top, {dim: self.log_uniform(rng, dim) for dim in self.dims})
            yield self.moved(self.top, {dim: self._notable(rng, dim) for dim in self.dims})

    def log_uniform(self, rng: random.Random, dim: str) -> int:
        return int(math.exp(rng.uniform(math.log(max(self.low[dim], 1)), math.log(self.top[dim] + 1))))

    def _notable(self, rng: random.Random, dim: str) -> int:
        size, unit = self.log_uniform(rng, dim), rng.choice(_ROUND)
        return rng.choice((self.low[dim], self.top[dim], size + -size % unit, size + -size % unit))


def region_of(top: Sizes, floors: Sizes, taken: Sequence[Sizes], *, some_were_rejected: bool) -> SizeRegion:
    """Return the sizes over which a rule is tested: from `floors` to `top` in each dim.

    If the op rejected any size, keep to the pattern of the accepted ones (`taken`): their minimum, their common
    divisor, and which dims were always equal.
    """
    if not some_were_rejected:
        return SizeRegion(floors, top, dict.fromkeys(top, 1), {})
    sizes = {dim: [point[dim] for point in (top, *taken)] for dim in top}
    first_alike = {dim: next(other for other in top if sizes[other] == sizes[dim]) for dim in top}
    return SizeRegion(
        low={dim: min(sizes[dim]) for dim in top},
        top=top,
        step={dim: math.gcd(*sizes[dim]) or 1 for dim in top},
        leaders={dim: leader for dim, leader in first_alike.items() if leader != dim and len(set(sizes[dim])) > 1},
    )
