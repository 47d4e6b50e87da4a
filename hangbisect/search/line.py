"""Shrinking along one line: some dims move together, and the rest stay as in the best case."""

import math
from collections.abc import Iterator

from hangbisect.case import Case
from hangbisect.search.evidence import RISK_ON_THE_WAY, Evidence
from hangbisect.search.split import first_failing

# Up to here landmarks lie closer than the rungs of a scan would.
_SMALL = 256
_DENSE_FROM = 64
_SMALL_PRIMES = (2, 3, 5, 7)


def landmarks() -> Iterator[int]:
    """Four round sizes an octave, and eight where tiles and batches mostly lie.

    Kernels switch at such sizes, so islands and aligned faults show there.
    """
    size = 1
    while True:
        yield size
        size += max(1, 2 ** size.bit_length() // (16 if _DENSE_FROM <= size < _SMALL else 8))


class Line:
    def __init__(self, evidence: Evidence, dims: tuple[str, ...]) -> None:
        self.evidence = evidence
        self.dims = dims
        self.base = evidence.best
        self.floor = max(map(evidence.space.floor, dims))
        self.top = self.base.axes[dims[0]]

    def at(self, size: int) -> Case:
        return self.base.resized(dict.fromkeys(self.dims, size))

    def fails(self, size: int) -> bool:
        failing = self.evidence.shrinks(self.at(size))
        if failing:
            self.top = min(self.top, size)
        return failing

    def visit_landmarks(self) -> None:
        """Look for a failure below the highest pass, where bisection would never look."""
        limit = min(self.top, max(self._highest_pass(by_inference=True), _SMALL))
        clear_from = 0
        for size in landmarks():
            if size >= limit:
                return
            if size < max(self.floor, clear_from):
                continue
            if self.fails(size):
                return
            if self.evidence.broke(self.at(size)):
                clear_from = 2 * size  # another fault lives here, and it costs as much as ours

    def descend(self) -> None:
        """Move the best case down to the least size on this line that fails."""
        if self.top > self.floor and not self.fails(self.floor):
            self._scan(self._highest_pass(by_inference=True), period=1)
            while period := self._false_boundary():
                self._scan(self._highest_pass(by_inference=False, period=period), period)

    def _scan(self, low: int, period: int) -> None:
        """Search above `low`, among the sizes that are a whole number of periods from the top."""
        phase = self.top % period

        def cost(index: int) -> float:
            in_another_fault = self.evidence.broke(self.at(index * period + phase))
            return 1 if in_another_fault else self.evidence.effort.hang_cost()

        first_failing((low - phase) // period, self.top // period, lambda n: self.fails(n * period + phase), cost)

    def _false_boundary(self) -> int | None:
        """A distance below the top at which the line fails again, as it does when alignment matters."""
        periods = {1}
        if self.evidence.thorough:
            sizes = (case.axes[self.dims[0]] for case in self._family() if self.evidence.failure(case))
            # The top is one of them even where its failure is only assumed.
            periods |= {2, *_periods_within(math.gcd(self.top, *sizes))}
        top = self.top
        return next((d for d in sorted(periods) if top - d >= self.floor and self.fails(top - d)), None)

    def _highest_pass(self, *, by_inference: bool, period: int = 1) -> int:
        """The largest size below the top that does not fail. Inference trusts a pass of a larger case."""
        rest = {dim: size for dim, size in self.base.axes.items() if dim not in self.dims}
        runs = self.evidence.runs_for(RISK_ON_THE_WAY)
        sizes = [self.floor - 1 if period > 1 else self.floor]
        for case in self._family():
            size = min(case.axes[dim] for dim in self.dims)
            if size >= self.top or (self.top - size) % period:
                continue
            if self.evidence.failure(case) or self.evidence.untested(case, runs):
                continue
            covers = all(case.axes[dim] >= rest[dim] for dim in rest) and self.evidence.passed(case)
            if case == self.at(size) or (by_inference and covers):
                sizes.append(size)
        return max(sizes)

    def _family(self) -> list[Case]:
        return self.evidence.family(self.base)


def _periods_within(common: int) -> set[int]:
    """The alignments that sizes with this common divisor may owe their failure to."""
    periods = {common}
    for prime in _SMALL_PRIMES:
        power = 1
        while common % (power * prime) == 0:
            power *= prime
        periods |= {common // prime**n for n in range(1, 8) if power % prime**n == 0}
    return {period for period in periods if period > 2}
