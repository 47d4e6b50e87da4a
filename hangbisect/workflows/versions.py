"""One job on several stacks, oldest first: which is the first to fail, and what is smallest there."""

import functools
from collections.abc import Iterable

from hangbisect.errors import Status, Stop, Untestable
from hangbisect.outcome import FAILURES
from hangbisect.results import Comparison, Result, Target
from hangbisect.workflows.reporting import write_result
from hangbisect.workflows.run import Run
from hangbisect.workflows.scanning import scan
from hangbisect.workflows.station import Unreachable
from hangbisect.workflows.survey import Survey

# Up to so many stacks, a whole table is worth more than the hang that bisection might spare.
FEW_STACKS = 4


class Versions:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.stacks = run.job.stacks
        self.results: dict[int, Result] = {}
        self._queued: set[int] = set()

    def compare(self) -> None:
        if self.run.job.compare == "all" or len(self.stacks) <= FEW_STACKS:
            self._test(range(len(self.stacks)))
        while between := self._undecided():
            # With launchers that can work at once, cut in three.
            cuts = 2 if len({self.stacks[n].launcher for n in between}) > 1 else 1
            self._test({between[len(between) * (cut + 1) // (cuts + 1)] for cut in range(cuts)})
        if (first := self._first_bad()) is not None and self.run.settings.shrink:
            self.run.observer.note(f"The first bad stack is {self.stacks[first].title}: shrinking there.")
            self._survey(first, shrink=True)

    def _first_bad(self) -> int | None:
        return min((n for n, result in self.results.items() if result.verdict in FAILURES), default=None)

    def _undecided(self) -> list[int]:
        """The untested stacks between the last good one and the first bad one."""
        first = self._first_bad()
        bad = len(self.stacks) if first is None else first
        good = max((n for n, result in self.results.items() if n < bad and result.verdict == "pass"), default=-1)
        return [n for n in range(good + 1, bad) if n not in self.results]

    def _test(self, indices: Iterable[int]) -> None:
        lanes: dict[str | None, list[int]] = {}
        for index in sorted(indices):
            lanes.setdefault(self.stacks[index].launcher, []).append(index)
        self.run.at_once(functools.partial(self._in_turn, lane) for lane in lanes.values())
        if len(lanes) > 1:
            # A scheduler may have held one back for as long as the others ran.
            self._in_turn(sorted(self._queued))
        self._queued.clear()

    def _in_turn(self, indices: list[int]) -> None:
        for index in indices:
            self._survey(index, shrink=False)
            result = self.results[index]
            self.run.observer.note(f"{self.stacks[index].title}: {result.verdict or result.reason}")

    def _survey(self, index: int, *, shrink: bool) -> None:
        survey = self._blank(index, shrink=shrink)
        try:
            scan(survey, [(index, self.stacks[index])])
        except Stop as stop:
            if shrink and not survey.result(stop.status).findings:
                raise  # the verdict that is already known stands
            self.results[index] = survey.save(stop.status, str(stop))
            if isinstance(stop, Unreachable):
                self._queued.add(index)
            if not isinstance(stop, Untestable):
                raise
        else:
            self.results[index] = survey.save("finished")

    def _blank(self, index: int, *, shrink: bool = False) -> Survey:
        return Survey(self.run, self.run.folder / f"stack-{index + 1}", self.run.job.entries, shrink=shrink)

    def save(self, status: Status, reason: str = "") -> Comparison:
        targets = [
            Target(stack.title, self.results.get(n) or self._blank(n).result("finished"), n not in self.results)
            for n, stack in enumerate(self.stacks)
        ]
        first = self._first_bad()
        # Until every earlier stack is known or ruled out, it is only a bad stack, not the first.
        first_bad = None if first is None or self._undecided() else self.stacks[first].title
        comparison = Comparison(
            run=str(self.run.folder), status=status, reason=reason, targets=tuple(targets), first_bad=first_bad
        )
        write_result(self.run.folder, comparison)
        return comparison
