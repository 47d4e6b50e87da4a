"""The cases that a rule covers, as points: they differ from one failing case only in sizes that the op accepts."""

import random

from hangbisect.model.case import Case
from hangbisect.model.results import RuleEvidence
from hangbisect.search.evidence import Answer
from hangbisect.search.rules.region import region_of
from hangbisect.search.rules.rule import Rule, Sizes
from hangbisect.search.smallest import Smallest
from hangbisect.search.space import ANY_SHORTCUT, Strictness


class Points:
    def __init__(self, smallest: Smallest, origin: Case) -> None:
        """Set up the points around `origin`, a failing case that differs from the smallest only in size."""
        self.smallest, self.prober, self.origin = smallest, smallest.prober, origin
        self.least = smallest.case.axes
        self.failed_with_remedies: list[Sizes] = []
        floors = {dim: min(size, self.prober.space.floor(dim)) for dim, size in origin.axes.items()}
        taken = self.that_gave(Answer.FAILS, Answer.PASSES)
        # A program rejects a size by an error of its own, which reads as another failure.
        rejected = self.that_gave(Answer.REJECTED, Answer.BREAKS)
        self.region = region_of(origin.axes, floors, taken, some_were_rejected=bool(rejected))

    def ask(self, point: Sizes, clean_runs: int = 1, strictness: Strictness = ANY_SHORTCUT) -> Answer:
        """Run the case of these sizes and return its answer. If it fails, it may become the new smallest case."""
        case = self.origin.resized(point)
        self.smallest.offer(case, clean_runs, strictness | self.prober.patience_for(case))
        return self.prober.evidence.answer_of(case)

    def is_new(self, point: Sizes) -> bool:
        case = self.origin.resized(point)
        unknown = self.prober.evidence.answer_of(case) is Answer.UNKNOWN and case != self.origin
        return unknown and point not in self.failed_with_remedies and self.prober.space.valid(case)

    def failing(self) -> list[Sizes]:
        return [self.origin.axes, *self.that_gave(Answer.FAILS), *self.failed_with_remedies]

    def that_gave(self, *answers: Answer) -> list[Sizes]:
        return [case.axes for case in self.prober.evidence.family(self.origin, *answers)]

    def evidence_for(self, rule: Rule) -> RuleEvidence:
        """Count the sizes that ran on each side of the rule.

        A starting case that was only assumed to fail is left out.
        """
        failing = {tuple(sizes.items()) for sizes in (*self.that_gave(Answer.FAILS), *self.failed_with_remedies)}
        failed_at = {dim: tuple(sorted({dict(sizes)[dim] for sizes in failing})) for dim in rule.dims}
        return RuleEvidence(len(failing), len(self.that_gave(Answer.PASSES)), failed_at)

    def seconds_spent_on(self, point: Sizes) -> float:
        return sum(outcome.wall for outcome in self.prober.evidence.runs_of(self.origin.resized(point)).outcomes)

    def seeded_random(self) -> random.Random:
        """Return a generator with a fixed seed, so that a later rule is tested on points already run."""
        return random.Random(self.origin.key)
