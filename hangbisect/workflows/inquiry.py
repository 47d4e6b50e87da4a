"""One starting case on one stack: its verdict and, if it fails, the search and the finding."""

from collections.abc import Callable

from msgspec.structs import replace

from hangbisect.case import Case
from hangbisect.ops.catalogue import OPS
from hangbisect.outcome import Outcome, same_failure
from hangbisect.results import Finding
from hangbisect.scripts.kinds import script_of
from hangbisect.search.investigation import Investigation
from hangbisect.search.space import Effort, Rigor
from hangbisect.workflows.bench import Bench
from hangbisect.workflows.findings import finding_of
from hangbisect.workflows.spaces import space_of
from hangbisect.workflows.station import Station


class Inquiry:
    def __init__(self, station: Station, entry: int, start: Case, *, assume: bool = False) -> None:
        settings = station.run.settings
        self.station, self.start = station, start
        self.bench = Bench(station, entry)
        self.finished = False
        limit = min(settings.full_timeout, settings.slow_after or float("inf"))
        effort = Effort(self.bench.hang_cost, limit, settings.tries, confirm=settings.confirm)
        space = space_of(start, station.machine, settings, choices_matter=station.baseline is None)
        self.search = Investigation(start, space, self._probe, effort)
        self._assume = assume and station.baseline is None

    def _probe(self, case: Case, rigor: Rigor) -> Outcome:
        baseline = self.station.baseline
        if baseline is not None and case == self.start and not self.bench.served:
            # The control failed in lines that this case begins with, so running it would only hang again.
            return self.bench.serve(case, baseline)
        return self.bench.probe(case, rigor)

    def reproduce(self) -> bool:
        """Whether there is a failure to follow."""
        return self._assume or self.search.reproduce().failed

    def follow(self, on_progress: Callable[[], None]) -> None:
        search = self.search
        search.evidence.on_best = on_progress
        search.shrink()
        if search.evidence.failure(search.evidence.best):
            on_progress()
            search.explain()
            search.find_cures()
        self.finished = True

    @property
    def outcome(self) -> Outcome | None:
        """What the starting case itself showed."""
        outcomes = self.search.evidence.outcomes(self.start)
        return next((outcome for outcome in outcomes if outcome.failed), outcomes[-1] if outcomes else None)

    def finding(self) -> Finding | None:
        finding = finding_of(self.search, finished=self.finished)
        if finding is None:
            return None
        return replace(finding, script=self.script(finding.smallest), probe_ids=tuple(self.bench.served))

    def script(self, case: Case) -> str:
        return script_of(case, self.station.scene).text

    def predicts(self, case: Case) -> bool:
        """Whether `case` is so like the hangs seen here that running it would only cost another."""
        search, start = self.search, self.start
        if not (search.evidence.target and search.evidence.target.verdict == "hang" and search.explanation.rule):
            return False
        # Between two failures only: past the start, a window may have closed again.
        between = all(case.axes.get(dim, 0) <= start.axes[dim] for dim in self._needed())
        return between and case.choices == start.choices and not search.evidence.flaky and self._covers(case)

    def accounts_for(self, case: Case, outcome: Outcome) -> bool:
        """Whether this failure of `case` is the one found here, so that shrinking it would repeat the work."""
        target = self.search.evidence.target
        if target is None or not same_failure(target, outcome):
            return False
        if outcome.phase == target.phase == "exit" and not self._needed():
            return True
        return self._covers(case.steps[outcome.step - 1] if case.steps and outcome.step else case)

    def _needed(self) -> list[str]:
        return [dim for dim, size in self.search.evidence.best.axes.items() if size > 1]

    def _covers(self, case: Case) -> bool:
        search, best = self.search, self.search.evidence.best
        same_kind = (
            case.op == best.op in OPS and case.dims.keys() == best.dims.keys() and case.params == best.params
        )
        cured = any(not c.env and c.choices.items() <= case.choices.items() for c in search.cure_search.cures)
        if not self.finished or not same_kind or cured:
            return False
        rule = search.explanation.rule
        return rule.holds(case.dims) if rule else all(case.dims[dim] >= best.dims[dim] for dim in best.dims)
