"""Shrinks one size: that of one dim, or of several that move together. The rest stay as in the smallest case."""

import itertools
import math

from hangbisect.model.case import Case
from hangbisect.search.evidence import Answer
from hangbisect.search.flakiness import RISK_ON_THE_WAY, clean_runs_needed
from hangbisect.search.rungs import landmarks, looks_finely
from hangbisect.search.smallest import Smallest
from hangbisect.search.split import first_failing

_SMALL_PRIMES = (2, 3, 5, 7)
_SHORT_PERIODS = 2
_SWEEP_RUNGS = 24  # in a sweep, each size is larger than the last by 1/24
_LONGEST_SWEEP = 256
_COMMON_PERIODS = (3, 4, 5, 7, 8, 16, 32, 64, 128, 256)


class Line:
    def __init__(self, smallest: Smallest, dims: tuple[str, ...]) -> None:
        self.smallest, self.prober, self.evidence = smallest, smallest.prober, smallest.prober.evidence
        self.dims = dims
        self.base = smallest.case
        self.floor = max(map(self.prober.space.floor, dims))
        self.top = self.base.axes[dims[0]]

    def at(self, size: int) -> Case:
        return self.base.resized(dict.fromkeys(self.dims, size))

    def offer(self, size: int) -> bool:
        failing = self.smallest.offer(self.at(size))
        if failing:
            self.top = min(self.top, size)
        return failing

    def is_open(self) -> bool:
        """Return whether the op accepts any smaller size here. It accepts none if the dim is tied to another."""
        round_sizes = (8**power for power in range(1, self.top.bit_length() // 3 + 1))
        for size in sorted({self.floor, *round_sizes, self.top // 2, self.top - 1}):
            if self.floor <= size < self.top and (self.offer(size) or not self._is_rejected(size)):
                return True
        return False

    def visit_landmarks(self) -> None:
        """Try round sizes for a failure below the highest pass, where bisection would never look."""
        clear_from = self.floor
        for size in landmarks(self.prober, self.top, self._highest_pass(by_inference=True)):
            if size < clear_from:
                continue
            if self.offer(size):
                return
            if self.evidence.answer_of(self.at(size)) is Answer.BREAKS:
                clear_from = 2 * size  # skip ahead: a different fault is here, and costs as much as ours

    def descend(self) -> None:
        """Shrink the smallest case to the least size of these dims that fails."""
        self._scan(self._highest_pass(by_inference=True), period=1)
        for attempt in itertools.count():
            # The shortest period is the likeliest. Where that has twice been wrong, the longest gains the most.
            is_irregular = attempt >= _SHORT_PERIODS
            if not (period := self._false_boundary(longest_first=is_irregular)):
                return
            self._scan(self._highest_pass(by_inference=False, period=period), period)
            if is_irregular:
                self._sweep()

    def _sweep(self) -> None:
        """Search failures with no single period: go up in growing steps, then try each size near the top."""
        size = self.floor
        while size < self.top and not self.offer(size):
            size += 1 + size // _SWEEP_RUNGS
        for size in range(max(self.floor, self.top - min(self.top // 8, _LONGEST_SWEEP)), self.top):
            if self.offer(size):
                return

    def _scan(self, low: int, period: int) -> None:
        """Search above `low`, among the sizes that are a whole number of periods from the top."""
        phase = self.top % period

        def cost(index: int) -> float:
            # Where a different fault shows, every probe costs as much as a failure, so bisection is cheapest.
            answer = self.evidence.answer_of(self.at(index * period + phase))
            return 1 if answer is Answer.BREAKS else self.prober.failure_price

        first_failing((low - phase) // period, self.top // period, lambda n: self.offer(n * period + phase), cost)

    def _false_boundary(self, *, longest_first: bool) -> int | None:
        """Return a distance below the top at which the case fails again, as when alignment matters, or None."""
        periods = {1}
        if self.prober.thorough:
            sizes = (case.axes[self.dims[0]] for case in self.evidence.family(self.base, Answer.FAILS))
            # The top counts as a failing size even if its failure is only assumed.
            periods |= {2, *_periods_within(math.gcd(self.top, *sizes))}
        if looks_finely(self.prober) and self.evidence.answer_of(self.at(self.top - 1)) is not Answer.BREAKS:
            periods.update(_COMMON_PERIODS)
        top = self.top
        distances = sorted(periods, reverse=longest_first)
        return next((d for d in distances if top - d >= self.floor and self.offer(top - d)), None)

    def _highest_pass(self, *, by_inference: bool, period: int = 1) -> int:
        """Return the largest size below the top that did not fail.

        `by_inference` also trusts passes with larger other dims.
        """
        rest = {dim: size for dim, size in self.base.axes.items() if dim not in self.dims}
        clean_runs = clean_runs_needed(self.evidence, RISK_ON_THE_WAY)
        highest = self.floor - 1 if period > 1 else self.floor
        for case in reversed(self.evidence.family(self.base, Answer.PASSES, Answer.BREAKS, Answer.REJECTED)):
            axes = case.axes
            size = min(axes[dim] for dim in self.dims)
            if not highest < size < self.top or (self.top - size) % period:
                continue
            passes = len(self.evidence.runs_of(case).passes)
            covers = by_inference and passes and all(axes[dim] >= rest[dim] for dim in rest)
            if (covers or case == self.at(size)) and not 0 < passes < clean_runs:
                highest = size
        return highest

    def _is_rejected(self, size: int) -> bool:
        return self.evidence.answer_of(self.at(size)) is Answer.REJECTED


def _periods_within(common: int) -> set[int]:
    """Return the alignments that could explain the failure of sizes with this common divisor."""
    periods = {common}
    for prime in _SMALL_PRIMES:
        periods |= {common // prime**n for n in range(1, common.bit_length()) if common % prime**n == 0}
    return {period for period in periods if period > 2}
