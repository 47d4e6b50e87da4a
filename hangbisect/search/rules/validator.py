"""Tries to refute the simplest rule that fits, from both sides, until one survives or none is left.

A challenge is a probe at sizes that the rule predicts to fail. It costs a failure if the rule is right, so there
are few. Each outcome that a rule did not predict is evidence for the next fit.
"""

from hangbisect.model.case import Case
from hangbisect.search.evidence import Answer
from hangbisect.search.flakiness import RISK_AT_THE_END, clean_runs_needed
from hangbisect.search.rules.doubt import Doubt
from hangbisect.search.rules.fitting import Seen, fitted_rules
from hangbisect.search.rules.passing_side import PassingSide
from hangbisect.search.rules.points import Points
from hangbisect.search.rules.rule import Rule, Sizes
from hangbisect.search.space import FRESH_PROCESS

# How many challenges a rule must survive, by its rank, unless no point has `_LEAST_DOUBT` left.
_CHALLENGES = (2, 2, 3, 3, 4)
_LEAST_DOUBT = 0.5
# No rule is stated once more challenges than this have given the same answer.
_MOST_CHALLENGES = {Answer.FAILS: 9, Answer.PASSES: 16, Answer.REJECTED: 8, Answer.BREAKS: 2, Answer.UNKNOWN: 2}
_RIVAL_RANKS = 2  # a rule whose rank exceeds the best rule's by more than this is not treated as a rival


class Validator:
    def __init__(self, points: Points) -> None:
        self.points, self.prober, self.region = points, points.prober, points.region
        self._passing_side = PassingSide(points)
        self._challenges: list[tuple[Sizes, Answer]] = []
        self._survived = 0  # how many challenges the best rule has survived
        self._fitted: tuple[Seen, list[Rule]] | None = None

    def surviving_rule(self) -> Rule | None:
        surprises = self._passing_side.surprises
        while True:
            while challenge := self.next_challenge():
                self.run_challenge(challenge)
            rules, known = self._fit(), len(surprises)
            if rules and self._passing_side.bears_out(rules[0]):
                return next(iter(self._fit()), None)  # those passes may have narrowed the range of a limit
            if len(surprises) == known:
                break
            self._survived = min(self._survived, 1)
        if surprises and self.may_go_on:
            # Run the last surprise again: if it was a stray failure, it has ruled out a true rule.
            self.prober.run_again(self.points.origin.resized(surprises[-1]), FRESH_PROCESS)
        return None

    def next_challenge(self) -> Case | None:
        """Return the case most likely to refute the best rule by passing, or None if it is tested enough."""
        self._repeat_lucky_passes()
        # A rule that arose from the last challenge's pass is suspect, and another pass would undo it cheaply.
        shaken = self._challenges and self._challenges[-1][1] is Answer.PASSES
        point = self._most_doubtful() if shaken else None
        if point is None:
            while (rules := self._fit()) and self._passing_side.revises(rules):
                self._survived = min(self._survived, 1)
            if rules:
                owed = _CHALLENGES[min(rules[0].rank, len(_CHALLENGES) - 1)] - self._survived
                point = self._raised_corner(rules[0]) or self._most_doubtful(only_if_contested=owed <= 0)
        return self.points.origin.resized(point) if point else None

    def run_challenge(self, challenge: Case) -> bool:
        """Run the challenge, and return whether it fails, as the rule says."""
        if self.points.is_new(challenge.axes):
            self.prober.predicted_to_fail.append(challenge)
        answer = self.points.ask(
            challenge.axes, clean_runs_needed(self.prober.evidence, RISK_AT_THE_END), FRESH_PROCESS
        )
        self._challenges.append((challenge.axes, answer))
        self._survived += answer is Answer.FAILS
        return answer is Answer.FAILS

    def count_as_failed(self, challenge: Case) -> None:
        """Count a challenge as having failed, as predicted, when it failed under remedies that do no harm."""
        self.points.failed_with_remedies.append(challenge.axes)
        self._challenges.append((challenge.axes, Answer.FAILS))
        self._survived += 1

    def idle_dims(self, rule: Rule) -> list[str]:
        """Return the dims that do not matter: outside the rule, and seen to fail near their maximum too."""
        least, top = self.points.least, self.region.top
        alike = [sizes for sizes in self.points.failing() if all(sizes[dim] == least[dim] for dim in rule.dims)]
        raised = {dim for sizes in alike for dim in sizes if sizes[dim] >= max(_high(top[dim]), least[dim] + 1)}
        return [dim for dim in self.region.dims if dim in raised]

    @property
    def may_go_on(self) -> bool:
        """Whether testing may continue: not after a wedge, nor once a smaller failure has moved the bounds."""
        unmoved = self.points.smallest.case.axes == self.points.least
        return bool(self.region.dims) and unmoved and not self.prober.after_a_wedge

    def _fit(self) -> list[Rule]:
        answers, least = [answer for _, answer in self._challenges], self.points.least
        exhausted = any(answers.count(answer) > most for answer, most in _MOST_CHALLENGES.items())
        if exhausted or self._passing_side.exhausted or not self.may_go_on:
            return []
        bounds = {dim: least[dim] for dim in self.region.dims if least[dim] > self.region.low[dim]}
        seen = Seen(self.region.dims, bounds, self.points.failing(), self.points.that_gave(Answer.PASSES))
        if self._fitted is None or self._fitted[0] != seen:
            self._fitted = seen, fitted_rules(seen)
        return self._fitted[1]

    def _repeat_lucky_passes(self) -> None:
        """Rerun the passes above the smallest case if the fault is flaky: a lucky one would refute a rule."""
        clean_runs = clean_runs_needed(self.prober.evidence, RISK_AT_THE_END)
        for point in self.points.that_gave(Answer.PASSES) if clean_runs > 1 else ():
            if all(point[dim] >= size for dim, size in self.points.least.items()):
                self.points.ask(point, clean_runs)

    def _doubt(self, rules: list[Rule]) -> Doubt:
        rule, *others = rules
        rivals = [rival for rival in others if rival.rank <= rule.rank + _RIVAL_RANKS]
        refuting = [point for point, answer in self._challenges if answer is Answer.PASSES]
        return Doubt(rule, rivals, self.region, self.points.failing(), refuting)

    def _most_doubtful(self, *, only_if_contested: bool = False) -> Sizes | None:
        doubt = self._doubt(rules) if (rules := self._fit()) else None
        if doubt is None or (only_if_contested and not doubt.rivals):
            return None
        point = doubt.worst_point(self.points.least, self.points.is_new, self.points.seeded_random())
        if point is None or doubt.of(point) < _LEAST_DOUBT:
            return None
        contested = not all(rival.may_hold(point) for rival in doubt.rivals)
        return point if contested or not only_if_contested else None

    def _raised_corner(self, rule: Rule) -> Sizes | None:
        """Return the smallest case's sizes with the dims outside the rule near their maximum, if not yet tested.

        If that fails, those dims can be reported as not mattering.
        """
        top, free = self.region.top, [dim for dim in self.region.dims if dim not in rule.dims]
        if free == self.idle_dims(rule):
            return None
        doubt = self._doubt([rule])
        sizes = {dim: doubt.best_size(dim, _high(top[dim]), top[dim]) for dim in free}
        corner = self.region.moved(self.points.least, sizes)
        return corner if self.points.is_new(corner) else None


def _high(top: int) -> int:
    return top - top // 4
