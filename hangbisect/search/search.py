"""The search of one failure, from its first run to its confirmation.

It can be stopped at any probe and still be read.
"""

from collections.abc import Callable

from msgspec.structs import replace

from hangbisect.model.case import Case, order
from hangbisect.model.outcome import Outcome
from hangbisect.search.conclusion import Conclusion, RemedyResult, Stages, conclude, remedy_result
from hangbisect.search.confirmation import confirm_by_the_short_repro, confirm_remedies, repeat_the_failure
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
from hangbisect.search.loops import LoopedProbe
from hangbisect.search.prober import Contradiction, OutOfRuns, Prober
from hangbisect.search.rough_sizes import shrink_roughly
from hangbisect.search.rules.points import Points
from hangbisect.search.rules.validator import Validator
from hangbisect.search.shrink import boundary_holds, drop_extras, shrink_sizes
from hangbisect.search.smallest import Climbing, Smallest
from hangbisect.search.space import ALONE, FULL_TIMEOUT, NO_SHORTCUT, Effort, Probe, Space, Strictness
from hangbisect.search.steps import shrink_steps
from hangbisect.search.trials import Trials
from hangbisect.search.workarounds import Candidates, WorkaroundSearch

_MOST_ATTEMPTS = 12
# For a looped case: how many failures give a rate, and the most to spend on its pattern and on its size.
_FAILURES_FOR_A_RATE, _FAILURES_FOR_A_PATTERN, _FAILURES_FOR_A_SIZE = 3, 4, 16


class Search:
    def __init__(
        self,
        start: Case,
        space: Space,
        probe: Probe,
        effort: Effort,
        publish: Callable[[Conclusion], None] = lambda conclusion: None,
        enter_stage: Callable[[str], None] = lambda stage: None,
    ) -> None:
        """Set up the search of `start`. If that has a loop, every probe loops, all within `effort.loop_seconds`."""
        self._loops = LoopedProbe(probe, start.loop, effort.loop_seconds) if start.loop else None
        if self._loops:
            start, probe, effort = replace(start, loop=None), self._loops, self._loops.effort_like(effort)
        self._prober = Prober(start, space, probe, effort)
        self._evidence = self._prober.evidence
        self._smallest = Smallest(self._prober, start, self._announce)
        self._trials = Trials(self._prober)
        self._stages = Stages()
        self._publish, self._enter = publish, enter_stage

    def reproduce(self) -> Outcome:
        """Run the starting case until it does not pass, or has passed as often as was asked.

        Return the last outcome.
        """
        prober = self._prober
        self._enter("looping" if self._loops else "first run")
        while True:
            outcomes = self._evidence.runs_of(prober.start).outcomes
            if outcomes and (not outcomes[-1].passed or len(outcomes) >= prober.effort.tries):
                return outcomes[-1]
            prober.run_once(prober.start, FULL_TIMEOUT)

    def try_in_a_shared_process(self) -> Outcome:
        """Like `reproduce`, but in a process that cases share.

        A failure there proves nothing, and is not recorded.
        """
        prober = self._prober
        for _ in range(prober.effort.tries):
            outcome = prober.run_provisionally(prober.start, Strictness(full_timeout=True))
            if not outcome.passed:
                break
        return outcome

    def run(self, workarounds: Candidates | None = None) -> None:
        """Shrink, find the rule, the cures and the best of `workarounds`, and confirm all of it.

        If `reproduce` was not called first, the starting case is assumed to fail.
        """

        def attempt() -> bool:
            if self._loops:
                self._cure_and_shrink_roughly()
            else:
                self._shrink_explain_and_cure()
            if workarounds and self._stages.cures:
                self._enter("trying workarounds")
                self._stages.workarounds = WorkaroundSearch(self._trials, self._stages.cures.cures)
                self._stages.workarounds.compare(workarounds)
            return self._confirm_the_failure() and self._confirm_the_remedies()

        self._repeat_until_settled(attempt)

    def find_cures(self) -> None:
        """Find and confirm every cure of the starting case, without shrinking it. It may also be `unsupported`."""

        def attempt() -> bool:
            self._cure(None)
            return self._confirm_the_failure() and self._confirm_the_remedies()

        self._follow_the_start()
        self._repeat_until_settled(attempt)

    def find_workaround(self, candidates: Candidates) -> RemedyResult:
        """Find and confirm one remedy for the starting case, unshrunk, in as few failures as possible."""

        def attempt() -> bool:
            self._measure_the_recurrence()
            self._enter("trying workarounds")
            self._stages.workarounds = WorkaroundSearch(self._trials)
            self._stages.workarounds.find_first(candidates)
            self._repeat_by_the_short_repro()
            return self._confirm_the_remedies()

        self._follow_the_start()
        if self._evidence.target:  # if it never failed, any remedy would pass
            self._repeat_until_settled(attempt)
        return self.remedy_result()

    def _repeat_by_the_short_repro(self) -> None:
        """If ruling out luck takes another failure anyway, spend it on the short repro.

        Not for wrong values: at the starting sizes, its crude check has no passing case to be tried on.
        """
        prober, stages, target = self._prober, self._stages, self._evidence.target
        best = stages.workarounds and stages.workarounds.best
        may_fail_again = prober.effort.confirm and not prober.machine_went_down
        if best and may_fail_again and target and target.verdict != "wrong" and not stages.short:
            is_needed = self._trials.runs_needed([best]).failures
            # In a fork if it can be: until one has shown the failure, every pass has to start a new Python.
            if is_needed and (confirmed := confirm_by_the_short_repro(prober, prober.start, FULL_TIMEOUT)):
                stages.short = confirmed[0]

    def remedy_result(self) -> RemedyResult:
        """Return what `find_workaround` has shown so far."""
        return remedy_result(self._trials, self._stages, self._loops)

    def _follow_the_start(self) -> None:
        outcome = self.reproduce()
        if outcome.verdict == "unsupported" and self._evidence.target is None:
            self._evidence.follow(outcome)
            self._prober.failure_count += 1

    @property
    def start_outcome(self) -> Outcome | None:
        """The starting case's own outcome: its first failure, or else its last run."""
        outcomes = self._evidence.runs_of(self._prober.start).outcomes
        return next((outcome for outcome in outcomes if outcome.failed), outcomes[-1] if outcomes else None)

    def conclusion(self) -> Conclusion | None:
        """Return what has been found so far, or None until a failure has been seen."""
        return conclude(self._trials, self._smallest.case, self._stages, self._loops)

    def _announce(self) -> None:
        if conclusion := self.conclusion():
            self._publish(conclusion)

    def _repeat_until_settled(self, attempt: Callable[[], bool]) -> None:
        """Call `attempt`, and call it again whenever the search has learnt not to trust some of its runs."""
        try:
            for _ in range(_MOST_ATTEMPTS):
                if self._is_settled_by(attempt):
                    self._stages.settled = True
                    break
                self._begin_again()
        except Gone:
            self._stages.gone = True
        except OutOfRuns:
            self._stages.out_of_runs = True
        self._stages.finished = True
        self._announce()

    def _is_settled_by(self, attempt: Callable[[], bool]) -> bool:
        prober, evidence = self._prober, self._evidence
        if evidence.runs_of(prober.start).mixed:
            evidence.reliability = Reliability.FLAKY
        if evidence.reliability is Reliability.FLAKY and not measure_rate(prober, self._smallest.case):
            return False
        try:
            return attempt()
        except Contradiction as contradiction:
            self._account_for(contradiction.case)
            return False

    def _account_for(self, case: Case) -> None:
        self._withdraw_claims()
        runs = self._evidence.runs_of(case)
        if any(map(ALONE.allows, runs.passes)) and not any(map(ALONE.allows, runs.failures)):
            self._fall_back_on_a_failure_alone()
        if strictness := misleading_shortcut(self._prober, case):
            failure = runs.failures[0]
            if (strictness.fresh and failure.shared) or (strictness.alone and not failure.alone):
                self._stages.fails_only_with_others = (case, failure)
            if strictness.cold and failure.alone and not any(outcome.alone for outcome in runs.passes):
                self._stages.hidden_by_spares = True
            self._prober.take_back(strictness)
        elif self._trials.includes(case):  # a failure under a remedy is never excused as a stray
            self._evidence.reliability = Reliability.FLAKY
        else:
            self._evidence.reliability = reliability_shown_by(self._prober, case)

    def _fall_back_on_a_failure_alone(self) -> None:
        """Give up the smallest case for one that has failed alone, since the search may be stopped at any probe."""
        evidence, start = self._evidence, self._prober.start
        failing = evidence.family(start, Answer.FAILS)
        alone = [case for case in failing if any(map(ALONE.allows, evidence.runs_of(case).failures))]
        self._smallest.adopt(min(alone, key=order, default=start))

    def _withdraw_claims(self) -> None:
        stages = self._stages
        stages.explanation, stages.cures, stages.workarounds = Explanation(), None, None
        self._trials.failed_groups, self._trials.harmful = [], []

    def _begin_again(self) -> None:
        start = self._prober.start
        self._withdraw_claims()
        self._stages.slow, self._stages.short = False, None
        self._smallest.adopt(min(self._evidence.family(start, Answer.FAILS), key=order, default=start))

    def _shrink_explain_and_cure(self) -> None:
        smallest = self._smallest
        self._enter("shrinking")
        try:
            shrink_steps(smallest)
            # The rule covers the starting case's sizes, in only those steps that are needed.
            shortened = len(smallest.case.steps) < len(self._prober.start.steps)
            self._shrink_and_explain(smallest.case if shortened else self._prober.start)
            subject = smallest.case
            drop_extras(smallest)
            if smallest.case != subject and not boundary_holds(smallest, is_first_look=False):
                shrink_sizes(smallest)
        except Climbing:
            self._withdraw_claims()
            self._stages.slow = True
            self._cure(None)
            drop_extras(smallest)

    def _measure_the_recurrence(self) -> None:
        """Rerun a looped starting case until it shows a fixed count or a rate, which sizes all later loops."""
        prober = self._prober
        self._enter("counting failures")
        while self._loops and not prober.after_a_wedge:
            seen = self._loops.recurrence_of(prober.start)
            needed = {"count": 0, "chance": _FAILURES_FOR_A_RATE, "unknown": _FAILURES_FOR_A_PATTERN}[seen.pattern]
            if len(seen.failed_at) >= needed or not repeat_the_failure(prober, prober.start):
                return
            self._announce()

    def _cure_and_shrink_roughly(self) -> None:
        """Search a looped case. The cures come first, since the time may not be enough for both."""
        prober = self._prober

        def may_go_on() -> bool:
            is_cheap = prober.failure_count < _FAILURES_FOR_A_SIZE and not prober.after_a_wedge
            return is_cheap and self._trials.can_spare_a_run()

        self._measure_the_recurrence()
        if may_go_on():
            shrink_steps(self._smallest)
        self._cure(None)
        self._enter("shrinking")
        shrink_roughly(self._smallest, may_go_on)

    def _shrink_and_explain(self, origin: Case) -> None:
        prober, smallest, subject = self._prober, self._smallest, None
        # Testing a rule can turn up a smaller failure, in a place where shrinking did not look.
        while smallest.case != subject:
            shrink_sizes(smallest)
            subject = smallest.case
            if not self._evidence.runs_of(subject).failures and not self.reproduce().failed:
                return  # the failure was assumed, and nothing has shown it
            if len(subject.steps) < len(origin.steps):  # at the smallest sizes, one more step was needless
                origin = max(self._evidence.family(subject, Answer.FAILS), key=order, default=subject)
            validator = (
                Validator(Points(smallest, origin)) if prober.thorough and not prober.after_a_wedge else None
            )
            self._cure(validator)
            self._enter("testing a rule")
            self._stages.explanation = explain(smallest, origin, validator)
            self._announce()

    def _cure(self, validator: Validator | None) -> None:
        if self._stages.cures is None and self._evidence.runs_of(self._smallest.case).failures:
            self._enter("trying cures")
            self._stages.cures = CureSearch(self._trials)
            self._announce()
            self._stages.cures.run(self._smallest.case, validator)
            self._announce()

    def _confirm_the_remedies(self) -> bool:
        """Rule out luck for the cures and the workaround. Return False if the search has to begin again."""
        stages = self._stages
        workaround = stages.workarounds and stages.workarounds.best
        remedies = [*(stages.cures.cures if stages.cures else ()), *([workaround] if workaround else ())]
        if not remedies or stages.slow:  # a slow case passes at its boundary by nature, so luck does not apply
            stages.luck_is_ruled_out = bool(remedies) and stages.confirmation is not None
            return True
        self._enter("ruling out luck")
        stages.luck_is_ruled_out = confirm_remedies(self._trials, remedies, self._smallest.case)
        return all(map(self._trials.still_cures, remedies))

    def _confirm_the_failure(self) -> bool:
        """Run the smallest case once more, as the user would. Return False if the search has to begin again."""
        prober, evidence, case = self._prober, self._evidence, self._smallest.case
        runs = evidence.runs_of(case)
        if not runs.failures or runs.fatal or not prober.effort.confirm or self.conclusion() is None:
            return True
        self._enter("confirming")
        self._stages.short = None
        if not self._stages.slow and (confirmed := confirm_by_the_short_repro(prober, case, NO_SHORTCUT)):
            self._stages.short, self._stages.confirmation = confirmed
            return True
        if evidence.runs_of(case).fatal:
            return True
        # At the boundary of a case that is merely slow, a pass is noise and contradicts nothing.
        run = prober.run_once if self._stages.slow else prober.run_again
        for _ in range(max(2, clean_runs_needed(evidence, RISK_AT_THE_END))):
            outcome = run(case, NO_SHORTCUT)
            if evidence.is_target(outcome):
                self._stages.confirmation = outcome
                return True
        if self._stages.slow or not outcome.passed:
            return True
        if evidence.answer_of(case) is Answer.FAILS and fails_again(prober, case):
            prober.take_back(NO_SHORTCUT)  # it fails intermittently, and only under a shortcut
        return False
