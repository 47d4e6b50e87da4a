"""The smallest failing case so far."""

from collections.abc import Callable

from hangbisect.model.case import Case, order
from hangbisect.search.evidence import Answer
from hangbisect.search.prober import Prober
from hangbisect.search.space import ANY_SHORTCUT, Strictness

# A pass this close in size to a timeout, which took this fraction of the limit, shows that the case is just slow.
_NEAR = 1.25
_MOST_OF_THE_LIMIT = 0.7


class Climbing(Exception):
    """Raised when times rise smoothly up to the limit.

    Each further probe would take that long, and measure noise.
    """


class Smallest:
    def __init__(self, prober: Prober, case: Case, on_change: Callable[[], None]) -> None:
        self.prober, self.case = prober, case
        self._on_change = on_change

    def offer(self, case: Case, clean_runs: int = 1, strictness: Strictness = ANY_SHORTCUT) -> bool:
        """Run `case`, and return whether it fails. If it does and is smaller, it becomes the smallest case."""
        failing = self.prober.ask(case, clean_runs, strictness) is Answer.FAILS
        if failing and order(case) < order(self.case):
            self.adopt(case)
        if (failing or self._last_pass_was_long()) and self._times_climb():
            raise Climbing
        return failing

    def offer_in_turn(self, cases: list[Case], clean_runs: int = 1, strictness: Strictness = ANY_SHORTCUT) -> bool:
        """Offer these cases in order until one fails, and return whether one did."""
        return any(self.offer(case, clean_runs, strictness) for case in cases)

    def adopt(self, case: Case) -> None:
        self.case = case
        self._on_change()

    @property
    def raised_dims(self) -> list[str]:
        """The dims that are above their minimum, smallest first."""
        axes = self.case.axes
        return sorted((dim for dim in axes if axes[dim] > self.prober.space.floor(dim)), key=axes.__getitem__)

    def _last_pass_was_long(self) -> bool:
        long = _MOST_OF_THE_LIMIT * self.prober.effort.time_limit
        return any(outcome.seconds >= long for _, outcome in self.prober.evidence.passes[-1:])

    def _times_climb(self) -> bool:
        evidence, long = self.prober.evidence, _MOST_OF_THE_LIMIT * self.prober.effort.time_limit
        failures = evidence.runs_of(self.case).failures
        whole = (failure for failure in failures if not failure.cut_short)
        if not any(failure.timed_out or failure.verdict == "slow" for failure in whole):
            return False
        # Another dtype may be slow where this one hangs.
        passes = [evidence.runs_of(case) for case in evidence.family(self.case, Answer.PASSES)]
        times = [(runs.case, outcome.seconds) for runs in passes for outcome in runs.passes]
        climbed = any(seconds < long / 2 for _, seconds in times)
        return climbed and any(seconds >= long and self._is_just_above(case) for case, seconds in times)

    def _is_just_above(self, case: Case) -> bool:
        steps = sum(abs(size - case.axes[dim]) for dim, size in self.case.axes.items())
        return case.size <= self.case.size and (steps == 1 or self.case.size <= case.size * _NEAR)
