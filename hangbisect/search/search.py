"""One failure, from its first run to its confirmation. It can be stopped at any probe and still be read."""

from collections.abc import Callable

from hangbisect.model.case import Case, order
from hangbisect.model.outcome import Outcome
from hangbisect.search.conclusion import Conclusion, Progress, conclude
from hangbisect.search.contradictions import (
    Gone,
    fails_again,
    measure_rate,
    misleading_shortcut,
    reliability_shown_by,
)
from hangbisect.search.cures import CureSearch
from hangbisect.search.evidence import Answer, Reliability
from hangbisect.search.explanation import Explanation, explain
from hangbisect.search.flakiness import RISK_AT_THE_END, clean_runs_needed
from hangbisect.search.prober import Contradiction, Prober
from hangbisect.search.rules.points import Points
from hangbisect.search.rules.validator import Validator
from hangbisect.search.shrink import boundary_holds, drop_extras, shrink_sizes
from hangbisect.search.smallest import Climbing, Smallest
from hangbisect.search.space import FULL_TIMEOUT, NO_SHORTCUT, Effort, Probe, Space
from hangbisect.search.steps import shrink_steps

_MOST_ATTEMPTS = 12


class Search:
    def __init__(
        self, start: Case, space: Space, probe: Probe, effort: Effort, publish: Callable[[Conclusion], None]
    ) -> None:
        self._prober = Prober(start, space, probe, effort)
        self._evidence = self._prober.evidence
        self._smallest = Smallest(self._prober, start, self._announce)
        self._progress = Progress()
        self._publish = publish

    def reproduce(self) -> Outcome:
        """Run the start until it does not pass, or has passed as often as was asked."""
        prober = self._prober
        while True:
            outcomes = self._evidence.runs_of(prober.start).outcomes
            if outcomes and (not outcomes[-1].passed or len(outcomes) >= prober.effort.tries):
                return outcomes[-1]
            prober.run_once(prober.start, FULL_TIMEOUT)

    def run(self) -> None:
        """Shrink, find the rule and the cures, and confirm. Without `reproduce`, the start is assumed to fail."""
        self._repeat_until_confirmed(self._shrink_explain_and_cure)

    def find_cures(self) -> None:
        """Find the cures of the start as it is, and confirm. The start may also be `unsupported`."""
        outcome = self.reproduce()
        if outcome.verdict == "unsupported" and self._evidence.target is None:
            self._evidence.follow(outcome)
        self._repeat_until_confirmed(lambda: self._cure(None))

    @property
    def start_outcome(self) -> Outcome | None:
        """What the start itself showed: its first failure, or else its last run."""
        outcomes = self._evidence.runs_of(self._prober.start).outcomes
        return next((outcome for outcome in outcomes if outcome.failed), outcomes[-1] if outcomes else None)

    def conclusion(self) -> Conclusion | None:
        """None until a failure has been seen."""
        return conclude(self._prober, self._smallest.case, self._progress)

    def _announce(self) -> None:
        if conclusion := self.conclusion():
            self._publish(conclusion)

    def _repeat_until_confirmed(self, stages: Callable[[], None]) -> None:
        """Whenever the search learns not to trust some of its runs, it begins again on those that it still does."""
        try:
            for _ in range(_MOST_ATTEMPTS):
                if self._attempt(stages):
                    self._progress.settled = True
                    break
                self._begin_again()
        except Gone:
            self._progress.gone = True
        self._progress.finished = True
        self._announce()

    def _attempt(self, stages: Callable[[], None]) -> bool:
        prober, evidence = self._prober, self._evidence
        if evidence.runs_of(prober.start).mixed:
            evidence.reliability = Reliability.FLAKY
        if evidence.reliability is Reliability.FLAKY and not measure_rate(prober, self._smallest.case):
            return False
        try:
            stages()
            return self._confirm()
        except Contradiction as contradiction:
            self._account_for(contradiction.case)
            return False

    def _account_for(self, case: Case) -> None:
        self._withdraw_claims()
        if strictness := misleading_shortcut(self._prober, case):
            failure = self._evidence.runs_of(case).failures[0]
            if strictness.fresh and failure.shared:
                self._progress.needs_shared_process = (case, failure)
            self._prober.take_back(strictness)
        else:
            self._evidence.reliability = reliability_shown_by(self._prober, case)

    def _withdraw_claims(self) -> None:
        self._progress.explanation, self._progress.cures = Explanation(), None

    def _begin_again(self) -> None:
        start = self._prober.start
        self._withdraw_claims()
        self._progress.slow = False
        self._smallest.adopt(min(self._evidence.family(start, Answer.FAILS), key=order, default=start))

    def _shrink_explain_and_cure(self) -> None:
        smallest = self._smallest
        try:
            shrink_steps(smallest)
            # The rule is about the start's sizes, in the steps that are needed.
            shortened = len(smallest.case.steps) < len(self._prober.start.steps)
            self._shrink_and_explain(smallest.case if shortened else self._prober.start)
            subject = smallest.case
            drop_extras(smallest)
            if smallest.case != subject and not boundary_holds(smallest, is_first_look=False):
                shrink_sizes(smallest)
        except Climbing:
            self._withdraw_claims()
            self._progress.slow = True
            self._cure(None)
            drop_extras(smallest)

    def _shrink_and_explain(self, origin: Case) -> None:
        prober, smallest, subject = self._prober, self._smallest, None
        # Testing a rule can turn up a smaller failure, in a place where shrinking did not look.
        while smallest.case != subject:
            shrink_sizes(smallest)
            subject = smallest.case
            if not self._evidence.runs_of(subject).failures and not self.reproduce().failed:
                return  # the failure was assumed, and nothing has shown it
            validator = (
                Validator(Points(smallest, origin)) if prober.thorough and not prober.after_a_wedge else None
            )
            self._cure(validator)
            self._progress.explanation = explain(smallest, origin, validator)
            self._announce()

    def _cure(self, validator: Validator | None) -> None:
        if self._progress.cures is None and self._evidence.runs_of(self._smallest.case).failures:
            self._progress.cures = CureSearch(self._prober)
            self._announce()
            self._progress.cures.run(self._smallest.case, validator)
            self._announce()

    def _confirm(self) -> bool:
        """Run the smallest case once more, as the user would. Coming last, it shows that the fault remains."""
        prober, evidence, case = self._prober, self._evidence, self._smallest.case
        runs = evidence.runs_of(case)
        if not runs.failures or runs.fatal or not prober.effort.confirm or self.conclusion() is None:
            return True
        # At the boundary of what is only slow, a pass is noise and contradicts nothing.
        run = prober.run_once if self._progress.slow else prober.run_again
        for _ in range(max(2, clean_runs_needed(evidence, RISK_AT_THE_END))):
            outcome = run(case, NO_SHORTCUT)
            if evidence.is_target(outcome):
                self._progress.confirmation = outcome
                return True
        if self._progress.slow or not outcome.passed:
            return True
        if evidence.answer_of(case) is Answer.FAILS and fails_again(prober, case):
            prober.take_back(NO_SHORTCUT)  # it comes and goes, but only with a shortcut
        return False
