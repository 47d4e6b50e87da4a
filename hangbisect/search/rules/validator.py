"""Trying to refute the plainest rule that fits, from both sides, until one survives or none is left.

Where a rule says "passes" a probe is cheap, so there are many. Where it says "fails" a probe costs a failure if
the rule is right, so there are few: the challenges. Each outcome that surprises is evidence for the next fit.
"""

import itertools
import random

from hangbisect.case import Case
from hangbisect.search.evidence import Answer
from hangbisect.search.flakiness import RISK_AT_THE_END, clean_runs_needed
from hangbisect.search.rules.doubt import Doubt
from hangbisect.search.rules.forms import Seen, fitted_rules
from hangbisect.search.rules.region import region_of
from hangbisect.search.rules.rule import Rule, Sizes
from hangbisect.search.smallest import Smallest
from hangbisect.search.space import FRESH, LAX, Rigor
from hangbisect.search.split import first_failing

# The challenges that a rule must survive, by its rank, unless no point is left in this much doubt.
_CHALLENGES = (2, 2, 3, 3, 4)
_MOST_CHALLENGES = 6
_LEAST_DOUBT = 0.5
# No rule is stated after so many failures where a pass was predicted, or so many challenges that did not fail.
_MOST_SURPRISES = 5
_MOST_SCANS = 6
_MOST_REFUTATIONS = 16
# Random points that must pass: as many as fit in the time, within these bounds.
_SECONDS_OF_POINTS = 8
_FEWEST_POINTS, _MOST_POINTS = 16, 200
_MOST_OTHER_FAILURES = 2
_PLAIN_RANK = 3  # rivals of a higher rank get no probe until something has surprised
_WIDEST_BRACKET = 0.01
_LONGEST_PERIOD = 1024


class Validator:
    def __init__(self, smallest: Smallest, origin: Case) -> None:
        """`origin` and the smallest case both fail, and differ in dims alone."""
        self.smallest, self.prober, self.origin = smallest, smallest.prober, origin
        self.least = smallest.case.axes
        floors = {dim: min(size, self.prober.space.floor(dim)) for dim, size in origin.axes.items()}
        taken, rejected = self._sizes(Answer.FAILS, Answer.PASSES), self._sizes(Answer.REJECTED)
        self.region = region_of(origin.axes, floors, taken, some_were_rejected=bool(rejected))
        self._failed_with_remedies: list[Sizes] = []
        self._refuting: list[Sizes] = []
        self._surprises: list[Sizes] = []
        self._survived = self._scans = 0
        self._shaken = False
        self._rules: list[Rule] = []
        self._fitted_to: Seen | None = None

    def surviving_rule(self) -> Rule | None:
        while True:
            while challenge := self.next_challenge():
                self.run_challenge(challenge)
            rules = self._fit()
            if not rules:
                break
            surprises = len(self._surprises)
            if self._passes_outside(rules[0]):
                return next(iter(self._fit()), None)  # those passes may have narrowed a bracket
            if len(self._surprises) == surprises:
                break
        if self._surprises and self.may_go_on:
            # It may have been a stray, and then it has cost a true rule.
            self.prober.run_again(self.origin.resized(self._surprises[-1]), FRESH)
        return None

    def next_challenge(self) -> Case | None:
        """The case that would best refute the leading rule by passing. None if it has been challenged enough."""
        # A rule that only arose from the last challenge's pass is suspect, and another pass is the cheap way to undo it.
        if self._shaken and (challenge := self._most_doubtful()):
            return challenge
        while (rules := self._fit()) and self._revise(rules):
            pass
        if not rules:
            return None
        owed = _CHALLENGES[min(rules[0].rank, len(_CHALLENGES) - 1)] - self._survived
        return self._corner(rules[0]) or self._most_doubtful(only_if_contested=owed <= 0)

    def run_challenge(self, challenge: Case) -> bool:
        """Whether it fails, as the rule says."""
        clean_runs = clean_runs_needed(self.prober.evidence, RISK_AT_THE_END)
        failing = self.smallest.offer(challenge, clean_runs, FRESH | self.prober.patience_for(challenge))
        if failing:
            self._survived += 1
        else:
            self._refuting.append(challenge.axes)
        self._shaken = not failing
        return failing

    def count_as_failed(self, challenge: Case) -> None:
        """For a challenge that failed with remedies that leave the nearest pass passing."""
        self._failed_with_remedies.append(challenge.axes)
        self._survived += 1
        self._shaken = False

    def idle_dims(self, rule: Rule) -> list[str]:
        """The dims outside the rule in which the smallest case was raised, and still failed."""
        raised = [sizes for sizes in self._failing() if all(sizes[dim] == self.least[dim] for dim in rule.dims)]
        free = [dim for dim in self.region.dims if dim not in rule.dims]
        return [
            dim
            for dim in free
            if any(sizes[dim] >= max(_high(self.region.top[dim]), self.least[dim] + 1) for sizes in raised)
        ]

    @property
    def may_go_on(self) -> bool:
        """Not after a wedge. Nor once a smaller case has failed, since the bounds come from the smallest."""
        return bool(self.region.dims) and not self.prober.wary and self.smallest.case.axes == self.least

    def _fit(self) -> list[Rule]:
        given_up = (
            len(self._surprises) > _MOST_SURPRISES
            or len(self._refuting) > _MOST_REFUTATIONS
            or self._survived > _MOST_CHALLENGES
            or self._scans > _MOST_SCANS
        )
        if given_up or not self.may_go_on:
            return []
        bounds = {dim: self.least[dim] for dim in self.region.dims if self.least[dim] > self.region.low[dim]}
        seen = Seen(self.region.dims, bounds, self._failing(), self._sizes(Answer.PASSES))
        if seen != self._fitted_to:
            self._rules, self._fitted_to = fitted_rules(seen), seen
        return self._rules

    def _doubt(self) -> Doubt:
        rule, *others = self._fit()
        rivals = [rival for rival in others if rival.rank <= rule.rank + 2]
        return Doubt(rule, rivals, self.region, self._failing(), self._refuting)

    def _most_doubtful(self, *, only_if_contested: bool = False) -> Case | None:
        if not self._fit():
            return None
        doubt = self._doubt()
        if only_if_contested and not doubt.rivals:
            return None
        point = doubt.worst_point(self.least, self._is_new, self._rng())
        if point is None or doubt.of(point) < _LEAST_DOUBT:
            return None
        contested = not all(rival.may_hold(point) for rival in doubt.rivals)
        return self.origin.resized(point) if contested or not only_if_contested else None

    def _corner(self, rule: Rule) -> Case | None:
        """The probe that "does not matter" needs: the smallest case, with those dims nearly at their top."""
        top, free = self.region.top, [dim for dim in self.region.dims if dim not in rule.dims]
        if free == self.idle_dims(rule):
            return None
        doubt = self._doubt()
        corner = self.region.moved(
            self.least, {dim: doubt.best_size(dim, _high(top[dim]), top[dim]) for dim in free}
        )
        return self.origin.resized(corner) if self._is_new(corner) else None

    def _revise(self, rules: list[Rule]) -> bool:
        """Run the likeliest surprises first, so that no challenge is spent on a rule that they undo."""
        if self._outlast_rivals(rules) or self._narrow_bracket(rules[0]):
            return True
        return any(self._fails_by_surprise(point, FRESH) for point in self._edge_points(rules[0]))

    def _outlast_rivals(self, rules: list[Rule]) -> bool:
        """Probe where rivals say "fails" and the leader does not, the boldest first. True if a probe failed.

        A wrong rival then costs a pass, and the first failure lies on the edge of the right one.
        """
        leader, *others = rules
        rivals = [rival for rival in others if rival.rank <= _PLAIN_RANK or self._surprises]
        ends = [end for rival in rivals for end in self.region.far_ends(rival, self.least)]
        points = [end for end in ends if not leader.may_hold(end) and self._is_new(end)]
        while backed := [(sum(r.holds(p) for r in rivals), p) for p in points if any(r.holds(p) for r in rivals)]:
            _, point = min(backed, key=lambda item: item[0])
            if self._fails_by_surprise(point):
                return True
            points = [other for other in points if other != point]
            rivals = [rival for rival in rivals if not rival.holds(point)]
        return False

    def _narrow_bracket(self, rule: Rule) -> bool:
        """Scan across a limit that is only roughly known. True if there was one."""
        for point in (*self._failing(), *self.region.far_ends(rule, self.least)):
            for dim in rule.dims:
                low, high = (self.region.lowered(holds, point, dim)[dim] for holds in (rule.may_hold, rule.holds))
                if high - low > _WIDEST_BRACKET * high and self._is_new(self.region.moved(point, {dim: low})):
                    self._scan(point, dim, low, high)
                    return True
        return False

    def _scan(self, point: Sizes, dim: str, low: int, high: int) -> None:
        def fails(size: int) -> bool:
            return self._fails_by_surprise(self.region.moved(point, {dim: size}))

        self._scans += 1
        first_failing(low - 1, high, fails, lambda _: self.prober.failure_price)

    def _passes_outside(self, rule: Rule) -> bool:
        """Test where the rule says "passes": along its edge, and at random. False unless enough of that passed."""
        region, rng = self.region, self._rng()
        edge = self._edge_points(rule)
        answers = [self.prober.evidence.answer_of(self.origin.resized(point)) for point in edge]
        seconds = 0.0
        for point in itertools.islice(region.random_points(rng), _MOST_POINTS):
            if rule.may_hold(point):
                if not (crossings := region.crossings(rule.may_hold, point, rule.dims)):
                    continue
                point = rng.choice(crossings)[0]
            if self._fails_by_surprise(point):
                return False
            case = self.origin.resized(point)
            answers.append(self.prober.evidence.answer_of(case))
            seconds += sum(outcome.wall for outcome in self.prober.evidence.runs_of(case).outcomes)
            if answers.count(Answer.BREAKS) > _MOST_OTHER_FAILURES:
                return False
            if seconds > _SECONDS_OF_POINTS and len(answers) >= len(edge) + _FEWEST_POINTS:
                break
        return answers.count(Answer.PASSES) >= min(_FEWEST_POINTS, len(answers) / 2)

    def _edge_points(self, rule: Rule) -> list[Sizes]:
        """Just outside the rule, beside the start and at its corners. The result rests on these, so they run fresh."""
        region = self.region
        raised = region.moved(self.least, {dim: region.top[dim] for dim in region.dims if dim not in rule.dims})
        anchors = [*region.far_ends(rule, self.least), raised, region.top]
        return [point for anchor in anchors for dim in rule.dims if (point := self._step_out(rule, anchor, dim))]

    def _step_out(self, rule: Rule, inside: Sizes, dim: str) -> Sizes | None:
        """The nearest point below `inside` in this dim that the rule says passes."""
        if inside == self.region.top and "%" in rule.expression:
            for size in range(inside[dim], inside[dim] - _LONGEST_PERIOD, -1):
                if not rule.may_hold(point := self.region.moved(inside, {dim: size})):
                    return point
        return next((outside for outside, _ in self.region.crossings(rule.may_hold, inside, [dim])), None)

    def _fails_by_surprise(self, point: Sizes, rigor: Rigor = LAX) -> bool:
        case = self.origin.resized(point)
        failing = self.smallest.offer(case, rigor=rigor | self.prober.patience_for(case))
        if failing:
            self._surprises.append(point)
            self._survived = min(self._survived, 1)
        return failing

    def _is_new(self, point: Sizes) -> bool:
        case = self.origin.resized(point)
        unknown = self.prober.evidence.answer_of(case) is Answer.UNKNOWN and case != self.origin
        return unknown and point not in self._failed_with_remedies and self.prober.space.valid(case)

    def _failing(self) -> list[Sizes]:
        return [self.origin.axes, *self._sizes(Answer.FAILS), *self._failed_with_remedies]

    def _sizes(self, *answers: Answer) -> list[Sizes]:
        return [case.axes for case in self.prober.evidence.family(self.origin, *answers)]

    def _rng(self) -> random.Random:
        return random.Random(self.origin.key)


def _high(top: int) -> int:
    return top - top // 4
