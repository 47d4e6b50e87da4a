"""Runs a case until its answer is known, and tracks what probes cost. Every probe of a search is made here."""

import statistics

from hangbisect.model.case import Case
from hangbisect.model.outcome import Outcome
from hangbisect.search.evidence import RECURRENCES, Answer, Evidence, Reliability, Runs
from hangbisect.search.flakiness import RISK_AT_THE_END, RISK_ON_THE_WAY, clean_runs_needed
from hangbisect.search.space import ALONE, ANY_SHORTCUT, FRESH_PROCESS, Effort, Probe, Space, Strictness, is_warm

# Below this hang cost, passes are too expensive to spend on unlikely sizes, and the search is plain bisection.
_THOROUGH_FROM = 4
# At this hang cost, which follows a wedge, no failure is spent on testing a rule.
WEDGE_COST = 500
# What a failure costs, counted in passes that share a process.
_PRICE_IN_SHARED_PASSES = 1500
_RECENT_PASSES = 15
_SLOW_PASS, _SLOW_SHARED_PASS = 0.25, 0.08
_INVALID = Outcome("unsupported")


class Contradiction(Exception):
    """Raised when a case has both passed and failed, which the search's view of the fault does not allow."""

    def __init__(self, case: Case) -> None:
        self.case = case


class OutOfRuns(Exception):
    """Raised when no run is left, or too few to learn anything about a flaky fault."""


class Prober:
    def __init__(self, start: Case, space: Space, probe: Probe, effort: Effort) -> None:
        self.start, self.space, self.effort = start, space, effort
        self.evidence = Evidence()
        self.strictness = ANY_SHORTCUT  # rules out the shortcuts that have misled this search
        self.failure_count = 0  # counts only the failure that is being followed
        self.predicted_to_fail: list[Case] = []  # the cases that a rule predicted to fail, before they ran
        self._probe = probe

    def run_once(self, case: Case, strictness: Strictness = ANY_SHORTCUT) -> Outcome:
        runs = self.evidence.runs_of(case)
        if runs.fatal:
            return runs.outcomes[-1]
        if self.runs_left < clean_runs_needed(self.evidence, RISK_AT_THE_END):
            raise OutOfRuns
        if case == self.start:
            strictness |= ALONE
        outcome = self._probe(case, strictness | self.strictness)
        self.record(case, outcome)
        return outcome

    def record(self, case: Case, outcome: Outcome) -> None:
        self.evidence.add(case, outcome)
        self.failure_count += self.evidence.is_target(outcome)
        if outcome.phase in ("import", "exit") and self.evidence.is_target(outcome):
            self.strictness |= Strictness(cold=True)  # a fork neither imports nor exits as a new Python does

    def run_again(self, case: Case, strictness: Strictness = ANY_SHORTCUT) -> Outcome:
        """Run the case once, and raise `Contradiction` if the outcome goes against its earlier ones."""
        outcome = self.run_once(case, strictness)
        runs, reliability = self.evidence.runs_of(case), self.evidence.reliability
        if runs.mixed and reliability is not Reliability.FLAKY:
            too_many_for_strays = len(runs.failures) >= RECURRENCES and 3 * len(runs.failures) > len(runs.outcomes)
            if reliability is Reliability.STEADY or too_many_for_strays:
                raise Contradiction(case)
        return outcome

    def ask(self, case: Case, clean_runs: int = 1, strictness: Strictness = ANY_SHORTCUT) -> Answer:
        """Run `case` as often as it takes to tell what it does. A pass takes at least `clean_runs` runs."""
        runs = self.evidence.runs_of(case)
        if not runs.outcomes and not self.space.valid(case):
            self.evidence.add(case, _INVALID)
            return Answer.REJECTED
        clean_runs = max(clean_runs, clean_runs_needed(self.evidence, RISK_ON_THE_WAY))
        for _ in range(clean_runs + RECURRENCES):
            if self._has_answered(runs, clean_runs, strictness):
                break
            self.run_again(case, strictness)
            runs = self.evidence.runs_of(case)
        return self.evidence.answer_in(runs)

    def run_provisionally(self, case: Case, strictness: Strictness) -> Outcome:
        """Run a case, and keep the outcome out of the evidence if it ran in a shared process or beside a spare."""
        outcome = self._probe(case, strictness)
        if ALONE.allows(outcome):
            self.record(case, outcome)
        return outcome

    def take_back(self, strictness: Strictness) -> None:
        """Stop using the shortcuts that `strictness` rules out, and forget every run that took one."""
        self.strictness |= strictness
        self.evidence.keep_only(lambda _, outcome: outcome.fatal or self.strictness.allows(outcome))

    def run_apart(self, case: Case, strictness: Strictness) -> Outcome:
        """Run a stand-in for another case, and do not record the outcome. The caller decides whether it counts."""
        return self._probe(case, strictness | self.strictness)

    def _has_answered(self, runs: Runs, clean_runs: int, strictness: Strictness) -> bool:
        if runs.fatal:
            return True
        match self.evidence.answer_in(runs):
            case Answer.FAILS:
                return any(map(strictness.allows, runs.failures))
            case Answer.PASSES:
                return sum(map(strictness.allows, runs.passes)) >= clean_runs
            case Answer.BREAKS:
                # Where several runs were asked for, a second one tells a different fault from a one-off.
                return sum(map(strictness.allows, runs.outcomes)) >= (
                    1 if self.after_a_wedge else min(clean_runs, 2)
                )
            case answer:
                return answer is Answer.REJECTED

    def patience_for(self, case: Case) -> Strictness:
        """Return a strictness that asks for the full timeout if the case is much larger than any pass so far."""
        return Strictness(full_timeout=case.size > 2 * self.evidence.largest_pass)

    @property
    def strictness_of_a_claim(self) -> Strictness:
        """The strictness for a pass that the result will state.

        It must be cold until a fork or a spare has failed.
        """
        return FRESH_PROCESS | Strictness(cold=not any(map(is_warm, self.evidence.failures())))

    @property
    def runs_left(self) -> float:
        return self.effort.runs_left()

    @property
    def machine_went_down(self) -> bool:
        return any(runs.fatal for runs in self.evidence.failing)

    @property
    def thorough(self) -> bool:
        return self.effort.hang_cost() >= _THOROUGH_FROM

    @property
    def after_a_wedge(self) -> bool:
        return self.effort.hang_cost() >= WEDGE_COST

    @property
    def passes_are_shared(self) -> bool:
        """Whether passes share a process, and so cost next to nothing unless the op or its check is slow."""
        if (
            not self.effort.passes_share_a_process
            or not self.thorough
            or self.strictness.fresh
            or self.strictness.cold
        ):
            return False
        walls = [outcome.wall for _, outcome in self.evidence.passes[-_RECENT_PASSES:] if outcome.shared]
        return len(walls) < _RECENT_PASSES / 2 or statistics.median(walls) < _SLOW_SHARED_PASS

    @property
    def failure_price(self) -> float:
        """What a failure costs, in passes."""
        return max(self.effort.hang_cost(), _PRICE_IN_SHARED_PASSES if self.passes_are_shared else 0)

    @property
    def passes_are_quick(self) -> bool:
        recent = [outcome for _, outcome in self.evidence.passes[-_RECENT_PASSES:]]
        if sum(outcome.spare for outcome in recent) > len(recent) / 2:
            return False  # a process is slow to start here, and spares only hide a part of that
        return not recent or statistics.median(outcome.wall for outcome in recent) < _SLOW_PASS
