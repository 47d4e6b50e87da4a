"""Tests a rule at sizes that it predicts to pass.

Passes are cheap, so there are many. A failure is a "surprise".
"""

import itertools

from hangbisect.search.evidence import Answer
from hangbisect.search.rules.points import Points
from hangbisect.search.rules.rule import Rule, Sizes
from hangbisect.search.space import ANY_SHORTCUT, FRESH_PROCESS, Strictness
from hangbisect.search.split import first_failing

# The number of random points that must pass: as many as fit in the time, within these bounds.
_SECONDS_OF_POINTS = 8
_FEWEST_POINTS, _MOST_POINTS = 16, 200
# This many get a process of their own, since a shared one hides a fault that shows only on a first call.
_FRESH_POINTS = 5
_MOST_OTHER_FAILURES = 2
_MOST_SURPRISES = 5
_MOST_SCANS = 6
_PLAIN_RANK = 3  # rival rules of a higher rank are not tested until there has been a surprise
_WIDEST_BRACKET = 0.01
_LONGEST_PERIOD = 1024


class PassingSide:
    def __init__(self, points: Points) -> None:
        self.points, self.region = points, points.region
        self.surprises: list[Sizes] = []
        self._scans = 0
        self._other_failures: set[tuple[int, ...]] = set()

    @property
    def exhausted(self) -> bool:
        return (
            len(self.surprises) > _MOST_SURPRISES
            or self._scans > _MOST_SCANS
            or len(self._other_failures) > _MOST_OTHER_FAILURES
        )

    def revises(self, rules: list[Rule]) -> bool:
        """Run the points likeliest to fail unexpectedly, and return whether the rules must be fitted again."""
        if self._a_rival_wins(rules) or self._scan_a_bracket(rules[0]):
            return True
        return any(self._ask(point, FRESH_PROCESS) is Answer.FAILS for point in self._corners(rules[0]))

    def bears_out(self, rule: Rule) -> bool:
        """Test the rule at random points outside it and along its edge.

        Return False if one of them fails, or if too few could be tested.
        """
        rng, seconds = self.points.seeded_random(), 0.0
        answers: list[Answer] = []
        for point in itertools.islice(self.region.random_points(rng), _MOST_POINTS):
            if rule.may_hold(point):
                if len(answers) < _FRESH_POINTS and self.points.prober.passes_are_shared:
                    continue  # the edge has already been tested in fresh processes, at its corners
                if not (crossings := self.region.crossings(rule.may_hold, point, rule.dims)):
                    continue
                point = rng.choice(crossings)[0]
            answers.append(self._ask(point, FRESH_PROCESS if len(answers) < _FRESH_POINTS else ANY_SHORTCUT))
            if answers[-1] is Answer.FAILS or self.exhausted:
                return False
            seconds += self.points.seconds_spent_on(point)
            if seconds > _SECONDS_OF_POINTS and len(answers) >= _FEWEST_POINTS:
                break
        return answers.count(Answer.PASSES) >= min(_FEWEST_POINTS, len(answers) / 2)

    def _a_rival_wins(self, rules: list[Rule]) -> bool:
        """Probe where rival rules predict a failure and the best rule does not. Return whether to fit again.

        Points that the fewest rivals claim come first. A wrong rival then costs only a pass, and the first failure
        lies on the edge of the right one.
        """
        leader, *others = rules
        rivals = [rival for rival in others if rival.rank <= _PLAIN_RANK or self.surprises]
        ends = [end for rival in rivals for end in self.region.far_ends(rival, self.points.least)]
        ends = [end for end in ends if not leader.may_hold(end) and self.points.is_new(end)]
        while ends := [end for end in ends if any(rival.holds(end) for rival in rivals)]:
            point = min(ends, key=lambda end: sum(rival.holds(end) for rival in rivals))
            if self._ask(point) is Answer.FAILS or self.exhausted:
                return True
            rivals = [rival for rival in rivals if not rival.holds(point)]
        return False

    def _scan_a_bracket(self, rule: Rule) -> bool:
        """Narrow down one limit of the rule that is only known to lie in a wide range.

        Return whether there was one.
        """
        for point in (*self.points.failing(), *self.region.far_ends(rule, self.points.least)):
            for dim in rule.dims:
                low, high = (self.region.lowered(holds, point, dim) for holds in (rule.may_hold, rule.holds))
                if high[dim] - low[dim] > _WIDEST_BRACKET * high[dim] and self.points.is_new(low):
                    self._scan(point, dim, low[dim], high[dim])
                    return True
        return False

    def _scan(self, point: Sizes, dim: str, low: int, high: int) -> None:
        def fails(size: int) -> bool:
            return self._ask(self.region.moved(point, {dim: size})) in (Answer.FAILS, Answer.BREAKS)

        self._scans += 1
        first_failing(low - 1, high, fails, lambda _: self.points.prober.failure_price)

    def _corners(self, rule: Rule) -> list[Sizes]:
        """Return sizes just outside the rule, which must pass: beside its extremes and the starting case."""
        region, least = self.region, self.points.least
        raised = region.moved(least, {dim: region.top[dim] for dim in region.dims if dim not in rule.dims})
        anchors = [*region.far_ends(rule, least), raised, region.top]
        return [point for anchor in anchors for dim in rule.dims if (point := self._step_out(rule, anchor, dim))]

    def _step_out(self, rule: Rule, inside: Sizes, dim: str) -> Sizes | None:
        """Return a point outside the rule that differs from `inside` only in `dim`, or None.

        From the starting case, it is the nearest such point.
        """
        if inside == self.region.top and rule.is_periodic:
            for size in range(inside[dim], inside[dim] - _LONGEST_PERIOD, -1):
                if not rule.may_hold(point := self.region.moved(inside, {dim: size})):
                    return point
        return next((outside for outside, _ in self.region.crossings(rule.may_hold, inside, [dim])), None)

    def _ask(self, point: Sizes, strictness: Strictness = ANY_SHORTCUT) -> Answer:
        answer = self.points.ask(point, strictness=strictness)
        if answer is Answer.FAILS:
            self.surprises.append(point)
        elif answer is Answer.BREAKS:
            self._other_failures.add(tuple(point.values()))
        return answer
