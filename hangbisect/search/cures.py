"""Finding the least sets of flags, switches and choices that make the starting case pass.

Remedies are tried all at once, so that "nothing helps" costs one failure. A group that passes is narrowed by
taking members out, which fails only when a needed one goes. Each of these probes has the whole timeout: one that
was cut short could be a cure that is only slow.
"""

from collections.abc import Iterator

from hangbisect.model.case import Case, Change, changed, merged, order
from hangbisect.search.evidence import Answer
from hangbisect.search.flakiness import RISK_AT_THE_END, clean_runs_needed
from hangbisect.search.prober import Prober
from hangbisect.search.rules.doubt import distance
from hangbisect.search.rules.validator import Validator
from hangbisect.search.space import FULL_TIMEOUT
from hangbisect.search.split import first_failing

Group = list[Change]

# A fault that comes and goes, unnoticed so far, must not make a cure of whatever was tried when it went.
_CLEAN_RUNS = 2
# With more cures than this, it is likelier that the fault has gone.
_CREDIBLE_CURES = 3
# No further group is tried once the device or the machine has gone down so often.
_MOST_WEDGES = 4
# A group is tried at no more challenges than this, since with flags each try starts cold.
_MOST_CHALLENGES = 3


class CureSearch:
    """Its lists grow as it goes, so a search that is stopped keeps what it found."""

    def __init__(self, prober: Prober) -> None:
        self.prober = prober
        self.cures: list[Change] = []
        self.partial: list[Change] = []  # they make a smaller case pass, but not the start
        self.harmful: list[Change] = []  # with them, a case that passes no longer does
        self.untried: list[Change] = []
        self._failing_groups: list[Group] = []

    @property
    def useless(self) -> list[Change]:
        members = [member for group in self._failing_groups for member in group]
        helpers = [*self.cures, *self.partial]
        unique = [member for n, member in enumerate(members) if member not in members[:n]]
        return [member for member in unique if not any(_is_part(member, cure) for cure in helpers)]

    def run(self, subject: Case, validator: Validator | None) -> None:
        """Narrow on `subject`, a small case that fails as the start does, and verify on the start."""
        self._cure_with(self._applicable(self.prober.space.remedies), subject, validator)
        if not self.cures and subject != self.prober.start and not self.prober.after_a_wedge:
            self._retry_on_the_start([remedy for remedy in self.useless if remedy in self.prober.space.asked_for])
        for remedy in self._applicable(self.prober.space.last_resorts):
            if not self.cures:
                self._cure_with([remedy], subject, None)

    def _retry_on_the_start(self, remedies: Group) -> None:
        """Another kernel may have a fault of its own at the odd sizes that were tried, and none at the start's."""
        self._failing_groups = [[one for one in group if one not in remedies] for group in self._failing_groups]
        self._cure_with(remedies, self.prober.start, None)

    def _applicable(self, remedies: tuple[Change, ...]) -> Group:
        return [remedy for remedy in remedies if changed(self.prober.start, remedy) != self.prober.start]

    def _cure_with(self, pool: Group, subject: Case, validator: Validator | None) -> None:
        prober, evidence = self.prober, self.prober.evidence
        for cure in self._least_cures(subject, pool, validator):
            clean_runs = max(_CLEAN_RUNS, prober.effort.tries, clean_runs_needed(evidence, RISK_AT_THE_END))
            answer = prober.ask(
                changed(prober.start, cure), clean_runs, FULL_TIMEOUT | prober.strictness_of_a_claim
            )
            if answer is Answer.PASSES:
                self.cures.append(cure)
                if len(self.cures) == _CREDIBLE_CURES + 1 and not prober.after_a_wedge:
                    prober.run_again(subject, FULL_TIMEOUT)
            elif answer is Answer.FAILS and subject != prober.start:
                prober.ask(subject, strictness=FULL_TIMEOUT)  # if its failure took a shortcut, it may be none
                if evidence.family(changed(subject, cure), Answer.PASSES):
                    self.partial.append(cure)
                # It only moves the boundary. With others it may still reach as far as the start.
                rest = [remedy for remedy in pool if not any(_is_part(remedy, known) for known in self.cures)]
                self._cure_with(rest, prober.start, None)
                return

    def _least_cures(self, subject: Case, remedies: Group, validator: Validator | None) -> Iterator[Change]:
        pool = [remedy for remedy in remedies if self.prober.space.valid(changed(subject, remedy))]
        while group := _one_value_each(pool):
            if self._failing_groups and self._wedges() >= _MOST_WEDGES:
                self.untried += [remedy for remedy in pool if remedy not in self.useless]
                return
            place, answer, cure = self._try(subject, group, validator)
            if answer is Answer.PASSES:
                yield merged(cure)
                spent = [*cure, *self.useless] if self.cures else cure
            elif answer is Answer.FAILS:
                # A flag with one value stays in, to be tried beside the next value of the others.
                replaced = [a for a in group if any(a != b and _name(a) == _name(b) for b in pool)]
                spent = [a for a in group if a in replaced or self._is_double_edged(a)] or group
            else:
                spent = [self._spoiler(place, group)]
                if answer is Answer.REJECTED and subject != self.prober.start:
                    yield spent[0]  # a fused kernel often cannot run on so small a case, but may on the start
            pool = [remedy for remedy in pool if remedy not in spent]

    def _try(self, subject: Case, group: Group, validator: Validator | None) -> tuple[Case, Answer, Group]:
        """Where the group was tried, what it did there, and, if it passed, the part of it that is needed.

        It is tried on a case that the rule still has to be tested on, if there is one. A failure there shows
        both that some remedies are no help, and that the rule holds.
        """
        if self._is_ruled_out(group):
            return subject, Answer.FAILS, []
        for _ in range(0 if self._like_known_cures(group) else _MOST_CHALLENGES):
            challenge = validator.next_challenge() if validator else None
            if not validator or not challenge or self._ask(challenge, group) is Answer.REJECTED:
                break
            known = len(self._failing_groups)
            answer, cure = self._try_on(challenge, group)
            if len(self._failing_groups) > known:
                validator.count_as_failed(challenge)
            elif answer is Answer.PASSES and not validator.run_challenge(challenge):
                continue  # it passes by itself
            return challenge, answer, cure
        return subject, *self._try_on(subject, group)

    def _like_known_cures(self, group: Group) -> Group:
        """Other values of a flag or a choice that has cured."""
        return [member for member in group if any(_name(member) == _name(cure) for cure in self.cures)]

    def _try_on(self, case: Case, group: Group) -> tuple[Answer, Group]:
        answer = self._ask(case, group)
        if answer is Answer.FAILS:
            # A member that is harmful, or slower than the timeout, would hide a cure.
            witness = self._witness(case)
            if witness and self._ask(witness, group) in (Answer.FAILS, Answer.BREAKS):
                return Answer.BREAKS, []
            self._failing_groups.append(group)
        return answer, self._narrowed(case, group) if answer is Answer.PASSES else []

    def _ask(self, case: Case, group: Group) -> Answer:
        return self.prober.ask(changed(case, merged(group)), strictness=FULL_TIMEOUT)

    def _witness(self, failing: Case) -> Case | None:
        """The pass that is most like this case. After a wedge it is the smallest, which is the safest."""
        passes = self.prober.evidence.family(failing, Answer.PASSES)
        if self.prober.after_a_wedge:
            return min(passes, key=order, default=None)
        return min(passes, key=lambda case: distance(case.axes, failing.axes), default=None)

    def _spoiler(self, subject: Case, group: Group) -> Change:
        """The member that breaks things in a new way. It is sought on the witness if it shows there."""
        witness = self._witness(subject)
        on_witness = witness is not None and self._ask(witness, group) is not Answer.PASSES
        case = witness if witness and on_witness else subject
        sound = (Answer.PASSES,) if on_witness else (Answer.PASSES, Answer.FAILS)
        cost = self.prober.effort.hang_cost() if on_witness else 1
        count = first_failing(0, len(group), lambda n: self._ask(case, group[:n]) not in sound, lambda _: cost)
        if self._ask(case, group[:count]) is Answer.FAILS and group[count - 1] not in self.harmful:
            self.harmful.append(group[count - 1])
        return group[count - 1]

    def _narrowed(self, subject: Case, group: Group) -> Group:
        """Take members out of a passing group while it passes."""
        if (likely := self._like_known_cures(group)) and self._passes(subject, likely):
            group = likely
        # A probe with other flags has to start cold, so whole kinds go first, unless no failure may be risked.
        flags = [member for member in group if member.env]
        others = [member for member in group if not member.env]
        long_shots = [member for member in flags if member in self.prober.space.long_shots]
        kinds = [] if self.prober.after_a_wedge else [flags, others + long_shots, others]
        needed: Group = []
        for piece in (*kinds, *([member] for member in reversed(group))):
            rest = [member for member in group if member not in piece]
            if rest == group or self._passes(subject, rest):
                group = rest
            elif piece not in kinds or len(piece) == 1:
                needed = [member for member in group if member in needed or member in piece]
                if self._passes(subject, needed):
                    return needed
        return group

    def _passes(self, subject: Case, group: Group) -> bool:
        if not group or self._is_ruled_out(group):
            return False
        answer = self._ask(subject, group)
        if answer is Answer.FAILS:
            self._failing_groups.append(group)
        return answer is Answer.PASSES

    def _is_ruled_out(self, group: Group) -> bool:
        """Part of a failing group fails too, unless what it lacks may have caused that failure."""
        return any(
            all(member in known for member in group)
            and all(member in group for member in known if self._is_double_edged(member))
            for known in self._failing_groups
        )

    def _is_double_edged(self, remedy: Change) -> bool:
        target = self.prober.evidence.target
        # Any other choice can be as unsupported as the start is.
        follows_unsupported = target is not None and target.verdict == "unsupported"
        return remedy in self.prober.space.double_edged or (follows_unsupported and not remedy.env)

    def _wedges(self) -> int:
        return sum(outcome.fatal or outcome.wedged for _, outcome in self.prober.evidence.everything())


def _one_value_each(pool: Group) -> Group:
    group: dict[tuple[str, ...], Change] = {}
    for remedy in pool:
        group.setdefault(_name(remedy), remedy)
    return list(group.values())


def _name(remedy: Change) -> tuple[str, ...]:
    return (*remedy.env, "", *remedy.choices, "", *remedy.switches)


def _is_part(remedy: Change, cure: Change) -> bool:
    return merged([cure, remedy]) == cure
