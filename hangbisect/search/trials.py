"""Trying groups of remedies on a failing case or program, and narrowing a group that works.

A group is tried all at once, so that "nothing helps" costs one failure. Each trial has the whole timeout: one that
was cut short could be a cure that is only slow.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from hangbisect.model.case import Case, Change, changed, merged, order
from hangbisect.search.evidence import Answer
from hangbisect.search.flakiness import RISK_AT_THE_END, RISK_ON_THE_WAY, clean_runs_needed
from hangbisect.search.luck import RunsNeeded, Tally, runs_needed
from hangbisect.search.prober import Prober
from hangbisect.search.rules.doubt import distance
from hangbisect.search.space import FULL_TIMEOUT, Strictness
from hangbisect.search.split import first_failing, least_subset

Group = list[Change]

# Even the first remedy that is tried counts as one of several: had it failed, the next would have been tried.
_LEAST_POSSIBLE_CURES = 4
# After this many failures in a row the group runs again: if it had passed by luck, each member would cost one.
_FAILURES_THAT_RAISE_DOUBT = 3


@dataclass(frozen=True)
class _Trial:
    subject: Case  # the case that is expected to fail without a remedy
    change: Change
    case: Case  # the subject with the change
    failures_before: int  # how many failures the search had seen when this was first tried


class Trials:
    """Every trial of a remedy that one search has made."""

    def __init__(self, prober: Prober) -> None:
        self.prober = prober
        self.failed_groups: list[Group] = []
        self.harmful: list[Change] = []  # remedies that make a passing case fail
        self._trials: dict[bytes, _Trial] = {}
        self._possible_cures = _LEAST_POSSIBLE_CURES  # how many cures the search could have ended with by luck

    def ask(
        self, subject: Case, change: Change, clean_runs: int = 1, strictness: Strictness = FULL_TIMEOUT
    ) -> Answer:
        """Run a case that is expected to fail, with this change."""
        return self.ask_as(self.prober.space.apply(subject, change), subject, change, clean_runs, strictness)

    def ask_as(
        self, case: Case, subject: Case, change: Change, clean_runs: int = 1, strictness: Strictness = FULL_TIMEOUT
    ) -> Answer:
        """Run `case`, and count it as a trial of `change` on `subject`."""
        self._trials.setdefault(case.key, _Trial(subject, change, case, self.prober.failure_count))
        return self.prober.ask(case, clean_runs, strictness)

    def try_group(self, subject: Case, group: Group) -> Answer:
        """Run the whole group. If it makes even a passing case fail, the answer is BREAKS and not FAILS."""
        answer = self.ask(subject, merged(group))
        if answer is Answer.FAILS:
            # A member that is harmful, or slower than the timeout, would hide a cure.
            passing = self._nearest_pass(subject)
            if passing and self._ask_on_a_pass(passing, group) in (Answer.FAILS, Answer.BREAKS):
                return Answer.BREAKS
            self.failed_groups.append(list(group))
        return answer

    def narrowed(self, subject: Case, blocks: Sequence[Group]) -> Group:
        """Return the smallest part of a passing group that still passes, or [] if its pass was luck.

        The group is given in blocks, which are taken out whole before single members are. Members are removed from
        the end, so of two that would each do, the earlier one stays.
        """
        size, possible_before = len(_joined(blocks)), self._possible_cures
        self._possible_cures = max(possible_before, size)
        if not self.can_spare_a_run():  # kept whole, the group is one cure, which fewer runs confirm
            self._possible_cures = possible_before
            return _joined(blocks) if self.passes(subject, _joined(blocks), RISK_AT_THE_END) else []
        # With a flaky fault, a needed member may be dropped by luck. Only then comes the second, far longer round.
        for risk in (RISK_ON_THE_WAY, RISK_AT_THE_END):
            if not self.passes(subject, _joined(blocks), risk):
                break
            cure = self._least_part(subject, blocks, risk)
            if self.passes(subject, cure, RISK_AT_THE_END):
                self._possible_cures = max(self._possible_cures, size ** self._parts_needed(cure))
                return cure
        return []

    def members_shown_needed(self, cure: Group) -> Group:
        """Return the members without which the cure has been seen to fail."""
        return [member for member in cure if self.is_ruled_out([other for other in cure if other != member])]

    def _parts_needed(self, cure: Group) -> int:
        """Count the members that were shown to be needed, plus one if those alone were shown not to be enough."""
        needed = self.members_shown_needed(cure)
        return len(needed) + (needed != cure and self.is_ruled_out(needed))

    def _least_part(self, subject: Case, blocks: Sequence[Group], risk: float) -> Group:
        def cost() -> float:
            return max(1, self.prober.effort.hang_cost() / clean_runs_needed(self.prober.evidence, risk))

        def expect(groups: list[Group]) -> None:
            self.prober.effort.expect([changed(subject, merged(group)) for group in groups])

        passing, failures_before = _joined(blocks), self.prober.failure_count

        def passes(group: Group) -> bool:
            nonlocal passing, failures_before
            if self.prober.failure_count - failures_before >= _FAILURES_THAT_RAISE_DOUBT and self.can_spare_a_run():
                failures_before = self.prober.failure_count
                self._run_again(subject, merged(passing))
            if has_passed := self.passes(subject, group, risk):
                passing, failures_before = group, self.prober.failure_count
            return has_passed

        needed = least_subset(blocks, lambda some: passes(_joined(some)), cost, by_removal=True)
        cure = least_subset(_joined(needed), passes, cost, by_removal=True, expect=expect)
        expect([])
        return cure

    def _run_again(self, subject: Case, change: Change) -> None:
        self.prober.run_again(self.prober.space.apply(subject, change), FULL_TIMEOUT)

    def passes(self, subject: Case, group: Group, risk: float = RISK_ON_THE_WAY) -> bool:
        """Return whether `subject` passes with this group. If no run can be spared, return False without trying."""
        if not group or self.is_ruled_out(group):
            return False
        prober, change = self.prober, merged(group)
        if not self.includes(prober.space.apply(subject, change)) and not self.can_spare_a_run():
            return False
        answer = self.ask(subject, change, clean_runs_needed(prober.evidence, risk))
        if answer is Answer.FAILS:
            self.failed_groups.append(list(group))
        return answer is Answer.PASSES

    def can_spare_a_run(self) -> bool:
        """Return whether enough runs would remain to confirm a remedy after one more trial, however that ends."""
        runs_then = self.prober.runs_left - 1
        if math.isinf(runs_then):
            return True
        passed = [trial.change for trial in self._trials.values() if self._answer(trial) is Answer.PASSES]
        endings = (Tally(runs_with=1), Tally(1, 1, failed_again=True)) if passed else ()
        to_confirm = [sum(self._runs_needed(self.tally(passed) + ending, runs_then)) for ending in endings]
        return runs_then >= max([self.prober.effort.clean_runs - 1, *to_confirm])

    def is_ruled_out(self, group: Group) -> bool:
        """Return whether the group is known not to help, since it is part of a group that failed.

        That does not count if the failed group had other members which may have caused the failure themselves.
        """
        return any(
            all(member in known for member in group)
            and all(member in group for member in known if self.may_cause_the_failure(member))
            for known in self.failed_groups
        )

    def may_cause_the_failure(self, remedy: Change) -> bool:
        target = self.prober.evidence.target
        # Any other choice can be as unsupported as the starting case is.
        follows_unsupported = target is not None and target.verdict == "unsupported"
        return self.prober.space.is_risky(remedy) or (follows_unsupported and not remedy.env)

    def no_help(self, cures: Sequence[Change]) -> Group:
        """Return the remedies that did not help: those of every failed group, except any within `cures`."""
        members = _joined(self.failed_groups)
        unique = [member for n, member in enumerate(members) if member not in members[:n]]
        return [member for member in unique if not any(contains(cure, member) for cure in cures)]

    def conflicting_remedy(self, subject: Case, group: Group) -> Change:
        """Return the member that makes the group fail in a new way. It is sought on a passing case if possible."""
        passing = self._nearest_pass(subject)
        if passing is None or self._ask_on_a_pass(passing, group) is Answer.PASSES:
            sound = (Answer.PASSES, Answer.FAILS)
            count = first_failing(0, len(group), lambda n: self.ask(subject, merged(group[:n])) not in sound, _even)
            return group[count - 1]
        cost = self.prober.effort.hang_cost()
        count = first_failing(
            0, len(group), lambda n: self._ask_on_a_pass(passing, group[:n]) is not Answer.PASSES, lambda _: cost
        )
        if self._ask_on_a_pass(passing, group[:count]) is Answer.FAILS and group[count - 1] not in self.harmful:
            self.harmful.append(group[count - 1])
        return group[count - 1]

    def _ask_on_a_pass(self, passing: Case, group: Group) -> Answer:
        return self.prober.ask(self.prober.space.apply(passing, merged(group)), strictness=FULL_TIMEOUT)

    def _nearest_pass(self, failing: Case) -> Case | None:
        """Return the pass that is most like this case. After a wedge, return the smallest, which is the safest."""
        passes = self.prober.evidence.family(failing, Answer.PASSES)
        if self.prober.after_a_wedge:
            return min(passes, key=order, default=None)
        return min(passes, key=lambda case: distance(case.axes, failing.axes), default=None)

    def includes(self, case: Case) -> bool:
        return case.key in self._trials

    def passing_with(self, change: Change) -> list[Case]:
        """Return the trials that have passed with this change and no other."""
        trials = (trial for trial in self._trials.values() if trial.change == change)
        return [trial.case for trial in trials if self._answer(trial) is Answer.PASSES]

    def still_cures(self, change: Change) -> bool:
        """Return whether no run of the starting case with this change has contradicted that it is a cure."""
        answer = self.prober.evidence.answer_of(self.prober.space.apply(self.prober.start, change))
        return answer in (Answer.PASSES, Answer.UNKNOWN)

    def _answer(self, trial: _Trial) -> Answer:
        return self.prober.evidence.answer_of(trial.case)

    def tally(self, cures: Sequence[Change]) -> Tally:
        """Count the runs and failures with any of these cures, and without.

        With no cure, every trial counts as "with".
        """
        evidence = self.prober.evidence
        tally = Tally(1, 1) if evidence.failing else Tally()
        for runs in evidence.failing:
            if not self.includes(runs.case):  # its first failure was sought, so only its repeats count
                tally += Tally(len(runs.since_its_first_failure), len(runs.failures) - 1)
        for case in self.prober.predicted_to_fail:
            first = evidence.runs_of(case).outcomes[:1]
            tally += Tally(len(first), sum(map(evidence.is_target, first)))
        for trial in self._trials.values():
            if evidence.answer_of(trial.subject) is Answer.PASSES:
                continue  # it did not fail as expected, so it shows nothing
            runs = evidence.runs_of(trial.case)
            failures, total = len(runs.failures), len(runs.failures) + len(runs.passes)
            if not cures:
                tally += Tally(runs_with=total, failures_with=failures)
            elif not any(contains(trial.change, cure) for cure in cures):
                tally += Tally(total, failures)
            elif self._answer(trial) is Answer.PASSES:
                failed_again = self.prober.failure_count > trial.failures_before
                tally += Tally(runs_with=len(runs.passes), failed_again=failed_again)
        return tally

    def runs_needed(self, cures: Sequence[Change]) -> RunsNeeded:
        """Return the runs that it would take to rule out luck for these cures."""
        return self._runs_needed(self.tally(cures), self.prober.runs_left)

    def _runs_needed(self, tally: Tally, runs_left: float) -> RunsNeeded:
        effort = self.prober.effort
        # Narrowing can find a cure to explain almost any luck, so the risk is divided among all that it could find.
        return runs_needed(
            effort.earlier + tally, effort.risk / self._possible_cures, effort.hang_cost(), runs_left
        )


def contains(change: Change, part: Change) -> bool:
    return merged([change, part]) == change


def _joined(blocks: Sequence[Group]) -> Group:
    return list(itertools.chain.from_iterable(blocks))


def _even(_: int) -> float:
    return 1
