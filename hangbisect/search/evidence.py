"""Every run that one search has seen, and the smallest failing case among them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangbisect.case import Case, order
from hangbisect.outcome import Outcome, same_failure
from hangbisect.search.space import Effort, Probe, Rigor, Space

# Below this hang cost a pass is too dear to spend on long shots, and the search is plain bisection.
THOROUGH_FROM = 4
# From this one, a guess that will likely fail is not worth the words that it might add to a rule.
TOO_DEAR_TO_GUESS = 500
# A fault that shows half of the time gets past seven runs less than once in a hundred.
BOUNDARY_RUNS = 7
MOST_RUNS = 120
# The chance that a flaky case is taken for a pass. A slip on the way is caught at the boundary.
RISK_ON_THE_WAY = 0.15
RISK_AT_THE_END = 0.002


@dataclass
class Trials:
    case: Case
    outcomes: list[Outcome] = field(default_factory=list)


class Evidence:
    """Passes ask it whether a case fails. It runs the case as often as the fault's rate calls for."""

    def __init__(self, start: Case, space: Space, probe: Probe, effort: Effort) -> None:
        self.start = start
        self.best = start
        self.space = space
        self.effort = effort
        self.rigor = Rigor()
        self.target: Outcome | None = None
        self.after_run: Callable[[], None] = lambda: None
        self.on_best: Callable[[], None] = lambda: None
        self._probe = probe
        self._trials: dict[bytes, Trials] = {}
        self._rate_sample: dict[bytes, Trials] = {}

    @property
    def thorough(self) -> bool:
        return self.effort.hang_cost() >= THOROUGH_FROM

    @property
    def may_guess(self) -> bool:
        return self.effort.hang_cost() < TOO_DEAR_TO_GUESS

    def run(self, case: Case, rigor: Rigor | None = None) -> Outcome:
        """Run `case` once more. The first failure ever seen is the one that the search follows."""
        outcome = self._probe(case, rigor or self.rigor)
        trials = self._trials.setdefault(case.key, Trials(case))
        trials.outcomes.append(outcome)
        if self.target is None and outcome.failed:
            self.target = outcome
        if self.is_target(outcome) and outcome.phase in ("import", "exit"):
            self.rigor = Rigor(cold=True, patient=self.rigor.patient)
        mixed = self.failure(case) and any(past.passed for past in trials.outcomes)
        if mixed or (self.flaky and self.failure(case)):
            self._rate_sample[case.key] = trials
        self.after_run()
        return outcome

    def run_patiently(self, case: Case) -> None:
        """See that `case` has had the whole timeout. A run of it that was cut short no longer counts."""
        outcomes = self.outcomes(case)
        outcomes[:] = [outcome for outcome in outcomes if not outcome.cut_short]
        if not outcomes and self.space.valid(case):
            self.run(case, Rigor(cold=self.rigor.cold, patient=True))

    def fails(self, case: Case, runs: int = 1) -> bool:
        """Whether `case` shows the failure that is being followed, within at least `runs` runs."""
        if not self.space.valid(case):
            return False
        while self.untested(case, max(runs, self.runs_for(RISK_ON_THE_WAY))):
            self.run(case)
        return self.failure(case) is not None

    def passes(self, case: Case, runs: int = 1) -> bool:
        return not self.fails(case, runs) and self.passed(case)

    def shrinks(self, case: Case, runs: int = 1) -> bool:
        """As `fails`, and a failing case becomes the best if it is smaller."""
        if not self.fails(case, runs):
            return False
        if order(case) < order(self.best):
            self.adopt(case)
        return True

    def adopt(self, case: Case) -> None:
        self.best = case
        self.on_best()

    def untested(self, case: Case, runs: int) -> bool:
        outcomes = self.outcomes(case)
        return len(outcomes) < runs and all(outcome.passed for outcome in outcomes)

    def outcomes(self, case: Case) -> list[Outcome]:
        trials = self._trials.get(case.key)
        return trials.outcomes if trials else []

    def is_target(self, outcome: Outcome) -> bool:
        return self.target is not None and same_failure(self.target, outcome)

    def failure(self, case: Case) -> Outcome | None:
        """The latest run of `case` that showed the failure."""
        return next(filter(self.is_target, reversed(self.outcomes(case))), None)

    def passed(self, case: Case) -> bool:
        outcomes = self.outcomes(case)
        return bool(outcomes) and all(outcome.passed for outcome in outcomes)

    def broke(self, case: Case) -> bool:
        """It failed, but in another way."""
        return not self.failure(case) and any(outcome.failed for outcome in self.outcomes(case))

    def everything(self) -> Iterator[tuple[Case, Outcome]]:
        return ((trials.case, outcome) for trials in _now(self._trials) for outcome in trials.outcomes)

    def family(self, case: Case) -> list[Case]:
        """The cases run so far that differ from `case` in dims alone."""
        kind = _without_sizes(case)
        return [trials.case for trials in _now(self._trials) if _without_sizes(trials.case) == kind]

    def take_back(self, rigor: Rigor) -> None:
        """Forget every run that took a shortcut which `rigor` rules out, and all that rested on them."""
        self.rigor = rigor
        for trials in self._trials.values():
            trials.outcomes = list(filter(rigor.allows, trials.outcomes))
        self._trials = {key: trials for key, trials in self._trials.items() if trials.outcomes}
        self._rate_sample = {}
        if not any(outcome.failed for outcome in self.outcomes(self.start)):
            self.target = None  # it was an assumption, adopted from a run that no longer counts
        self.adopt(min(filter(self.failure, self.family(self.start)), key=order, default=self.start))

    @property
    def flaky(self) -> bool:
        return bool(self._rate_sample)

    @property
    def rate(self) -> tuple[int, int]:
        """Failures and runs, over the cases that have failed since the fault was seen to come and go."""
        outcomes = [outcome for trials in _now(self._rate_sample) for outcome in trials.outcomes]
        return sum(map(self.is_target, outcomes)), len(outcomes)

    def runs_for(self, risk: float) -> int:
        """The clean runs after which a failing case is missed with no more than this chance."""
        failures, runs = self.rate
        if not failures:
            return 1
        # Only cases that did fail are in the sample, so it runs high.
        cautious = 0.75 * min(failures / runs, 0.6)
        return min(MOST_RUNS, math.ceil(math.log(risk) / math.log(1 - cautious)))

    @property
    def boundary_runs(self) -> int:
        return max(BOUNDARY_RUNS if self.thorough else 2, self.effort.tries, self.runs_for(RISK_AT_THE_END))


def _now(trials: dict[bytes, Trials]) -> list[Trials]:
    """A copy, because a scan on several launchers saves every search from the thread of any one."""
    return list(trials.values())


def _without_sizes(case: Case) -> Case:
    return replace(case, dims={}, steps=tuple(map(_without_sizes, case.steps)))
