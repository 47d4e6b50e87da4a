"""Finds every minimal set of flags, switches and choices that makes the starting case pass."""

from collections.abc import Iterator

from hangbisect.model.case import Case, Change, changed, merged
from hangbisect.search.evidence import Answer
from hangbisect.search.flakiness import RISK_AT_THE_END, clean_runs_needed
from hangbisect.search.rules.validator import Validator
from hangbisect.search.space import FULL_TIMEOUT
from hangbisect.search.trials import Group, Trials, contains

# With more cures than this, it is likelier that the fault has gone.
_CREDIBLE_CURES = 3
# No further group is tried once the device or the machine has gone down this many times.
_MOST_WEDGES = 4
# A group is tried on at most this many of a rule's test cases, since each run with other flags starts a new Python.
_MOST_CHALLENGES = 3


class CureSearch:
    """The search for cures. Its lists grow as it goes, so a search that is stopped keeps what it found."""

    def __init__(self, trials: Trials) -> None:
        self.trials, self.prober = trials, trials.prober
        self.cures: list[Change] = []
        self.partial: list[Change] = []  # these make a smaller case pass, but not the starting case
        self.untried: list[Change] = []

    @property
    def useless(self) -> list[Change]:
        return self.trials.no_help([*self.cures, *self.partial])

    def run(self, subject: Case, validator: Validator | None) -> None:
        """Find the cures on `subject`, a small case with the same failure, and verify each on the starting case."""
        self._cure_with(self._applicable(self.prober.space.remedies), subject, validator)
        if not self.cures and subject != self.prober.start and not self.prober.after_a_wedge:
            self._retry_on_the_start([remedy for remedy in self.useless if remedy in self.prober.space.asked_for])
        for remedy in self._applicable(self.prober.space.last_resorts):
            if not self.cures:
                self._cure_with([remedy], subject, None)

    def _retry_on_the_start(self, remedies: Group) -> None:
        """Try these remedies again on the starting case.

        They may have failed only because the kernel that they select has a fault of its own at the odd sizes tried.
        """
        trials = self.trials
        trials.failed_groups = [[one for one in group if one not in remedies] for group in trials.failed_groups]
        self._cure_with(remedies, self.prober.start, None)

    def _applicable(self, remedies: tuple[Change, ...]) -> Group:
        return [remedy for remedy in remedies if changed(self.prober.start, remedy) != self.prober.start]

    def _cure_with(self, pool: Group, subject: Case, validator: Validator | None) -> None:
        prober, evidence = self.prober, self.prober.evidence
        for cure in self._least_cures(subject, pool, validator):
            clean_runs = max(prober.effort.tries, clean_runs_needed(evidence, RISK_AT_THE_END))
            answer = self.trials.ask(prober.start, cure, clean_runs, FULL_TIMEOUT | prober.strictness_of_a_claim)
            if answer is Answer.PASSES:
                self.cures.append(cure)
                if len(self.cures) == _CREDIBLE_CURES + 1 and not prober.after_a_wedge:
                    prober.run_again(subject, FULL_TIMEOUT)
            elif answer is Answer.FAILS and subject != prober.start:
                # If it failed only under a shortcut, that may be no real failure.
                prober.ask(subject, strictness=FULL_TIMEOUT)
                if evidence.family(changed(subject, cure), Answer.PASSES):
                    self.partial.append(cure)
                # This remedy only moves the boundary. Combined with others, it may still cure the starting case.
                rest = [remedy for remedy in pool if not any(contains(known, remedy) for known in self.cures)]
                self._cure_with(rest, prober.start, None)
                return

    def _least_cures(self, subject: Case, remedies: Group, validator: Validator | None) -> Iterator[Change]:
        trials = self.trials
        pool = [remedy for remedy in remedies if self.prober.space.valid(changed(subject, remedy))]
        while group := one_value_each(pool):
            if trials.failed_groups and self._wedges() >= _MOST_WEDGES:
                self.untried += [remedy for remedy in pool if remedy not in self.useless]
                return
            place, answer, cure = self._try(subject, group, validator)
            if answer is Answer.PASSES:
                yield merged(cure)
                spent = [*cure, *self.useless] if self.cures else cure
            elif answer is Answer.FAILS:
                # A flag with one value stays in, to be tried beside the next value of the others.
                replaced = [a for a in group if any(a != b and _name(a) == _name(b) for b in pool)]
                spent = [a for a in group if a in replaced or trials.may_cause_the_failure(a)] or group
            else:
                spent = [trials.conflicting_remedy(place, group)]
                if answer is Answer.REJECTED and subject != self.prober.start:
                    yield spent[0]  # a fused kernel often cannot run so small a case, but may run the starting case
            pool = [remedy for remedy in pool if remedy not in spent]

    def _try(self, subject: Case, group: Group, validator: Validator | None) -> tuple[Case, Answer, Group]:
        """Try a group of remedies. Return the case used, the answer and, if it passed, the part that is needed.

        It is tried on a case that the rule still has to be tested on, if there is one. A failure there shows both
        that some remedies are no help, and that the rule holds.
        """
        trials = self.trials
        if trials.is_ruled_out(group):
            return subject, Answer.FAILS, []
        for _ in range(0 if self._like_known_cures(group) else _MOST_CHALLENGES):
            challenge = validator.next_challenge() if validator else None
            if not validator or not challenge or trials.ask(challenge, merged(group)) is Answer.REJECTED:
                break
            known = len(trials.failed_groups)
            answer, cure = self._try_on(challenge, group)
            if len(trials.failed_groups) > known:
                validator.count_as_failed(challenge)
            elif answer is Answer.PASSES and not validator.run_challenge(challenge):
                continue  # that case passes without any remedy
            return challenge, answer, cure
        return subject, *self._try_on(subject, group)

    def _like_known_cures(self, group: Group) -> Group:
        """Return the members that are other values of a flag or a choice that has cured."""
        return [member for member in group if any(_name(member) == _name(cure) for cure in self.cures)]

    def _try_on(self, case: Case, group: Group) -> tuple[Answer, Group]:
        answer = self.trials.try_group(case, group)
        if answer is not Answer.PASSES:
            return answer, []
        likely = self._like_known_cures(group)
        cure = self.trials.narrowed(case, self._by_kind(likely if self.trials.passes(case, likely) else group))
        return (Answer.PASSES if cure else Answer.FAILS), cure

    def _by_kind(self, group: Group) -> list[Group]:
        """Split a group by kind, so that all flags can go at once: each probe with other flags starts cold."""
        if self.prober.after_a_wedge:
            return [group]  # splitting may cost one more failure
        long_shots = [member for member in group if member in self.prober.space.long_shots]
        flags = [member for member in group if member.env and member not in long_shots]
        others = [member for member in group if member not in (*flags, *long_shots)]
        return [kind for kind in (others, flags, long_shots) if kind]

    def _wedges(self) -> int:
        return sum(outcome.fatal or outcome.wedged for _, outcome in self.prober.evidence.everything())


def one_value_each(remedies: Group) -> Group:
    """Keep the first of each set of remedies that are alternatives, such as two values of one flag."""
    group: dict[tuple[str, ...], Change] = {}
    for remedy in remedies:
        group.setdefault(_name(remedy), remedy)
    return list(group.values())


def _name(remedy: Change) -> tuple[str, ...]:
    return (*remedy.env, "", *remedy.choices, "", *remedy.switches, "", *(patch.name for patch in remedy.patches))
