"""Shrinking along one line: some dims move together, and the rest stay as in the smallest case."""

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
_SWEEP_RUNGS = 24  # each is this share of its size above the last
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
        """Whether the op takes any smaller size here. It takes none of a dim that is tied to another."""
        round_sizes = (8**power for power in range(1, self.top.bit_length() // 3 + 1))
        for size in sorted({self.floor, *round_sizes, self.top // 2, self.top - 1}):
            if self.floor <= size < self.top and (self.offer(size) or not self._is_rejected(size)):
                return True
        return False

    def visit_landmarks(self) -> None:
        """Look for a failure below the highest pass, where bisection would never look."""
        clear_from = self.floor
        for size in landmarks(self.prober, self.top, self._highest_pass(by_inference=True)):
            if size < clear_from:
                continue
            if self.offer(size):
                return
            if self.evidence.answer_of(self.at(size)) is Answer.BREAKS:
                clear_from = 2 * size  # another fault lives here, and it costs as much as ours

    def descend(self) -> None:
        """Move the smallest case down to the least size on this line that fails."""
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
        """Failures follow no one period here. Climb in uneven steps, then try each size just below the top."""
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
            # Inside another fault each probe is as expensive as a failure, so halving is the cheapest way.
            answer = self.evidence.answer_of(self.at(index * period + phase))
            return 1 if answer is Answer.BREAKS else self.prober.failure_price

        first_failing((low - phase) // period, self.top // period, lambda n: self.offer(n * period + phase), cost)

    def _false_boundary(self, *, longest_first: bool) -> int | None:
        """A distance below the top at which the line fails again, as it does when alignment matters."""
        periods = {1}
        if self.prober.thorough:
            sizes = (case.axes[self.dims[0]] for case in self.evidence.family(self.base, Answer.FAILS))
            # The top is one of them even where its failure is only assumed.
            periods |= {2, *_periods_within(math.gcd(self.top, *sizes))}
        if looks_finely(self.prober) and self.evidence.answer_of(self.at(self.top - 1)) is not Answer.BREAKS:
            periods.update(_COMMON_PERIODS)
        top = self.top
        distances = sorted(periods, reverse=longest_first)
        return next((d for d in distances if top - d >= self.floor and self.offer(top - d)), None)

    def _highest_pass(self, *, by_inference: bool, period: int = 1) -> int:
        """The largest size below the top that does not fail. Inference trusts a pass of a larger case."""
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
    """The alignments that sizes with this common divisor may owe their failure to."""
    periods = {common}
    for prime in _SMALL_PRIMES:
        periods |= {common // prime**n for n in range(1, common.bit_length()) if common % prime**n == 0}
    return {period for period in periods if period > 2}
