"""The probe that one search is given: the journal first, then the machine, at the shortest fair deadline."""

import statistics
from collections.abc import Sequence

from hangbisect.case import Case
from hangbisect.errors import Wedged
from hangbisect.outcome import Outcome
from hangbisect.search.space import Rigor
from hangbisect.workflows.spaces import obstacle
from hangbisect.workflows.station import Station

_PASSES_TO_KNOW_NORMAL = 3
_PASSES_TO_KNOW_COST = 15
_SHORTEST_DEADLINE = 1.5
_TIMES_NORMAL = 8
# Even a failure as quick as a pass is priced high enough to look for islands. A GPU hang may also cost a reset.
_LEAST_COST = 20.0
_LEAST_GPU_HANG_COST = 75.0
_MOST_COST = 150.0
_COST_AFTER_A_WEDGE = 500.0
_MOST_LOST_LINKS = 3


class Bench:
    """All of its state follows from the outcomes that it has served, so a replay takes the same course."""

    def __init__(self, station: Station, entry: int) -> None:
        self.station, self.entry = station, entry
        self.served: dict[int, None] = {}  # the probes, as an ordered set
        self._passes: list[tuple[Case, Outcome]] = []
        self._failure: Outcome | None = None
        self._hangs = station.run.settings.assume_hangs

    def probe(self, case: Case, rigor: Rigor) -> Outcome:
        station, run = self.station, self.station.run
        if refusal := obstacle(case, station.machine):
            return refusal
        for _ in range(_MOST_LOST_LINKS + 1):
            if (probe := self._recorded(case, rigor)) is not None:
                return self.serve(case, probe)
            station.require_health()
            run.check_budget()
            station.probe(case, self.entry, self._deadline(case, rigor), rigor.cold)
        raise Wedged("the connection is lost each time that this case runs")

    def _deadline(self, case: Case, rigor: Rigor) -> float:
        timeout = self.station.run.settings.full_timeout
        # A search that follows another failure never confirms a hang, so the first must have had the whole timeout.
        if rigor.patient or not self._hangs:
            return timeout
        alike = [(known, outcome) for known, outcome in self._passes if known.env == case.env]
        passes = alike if len(alike) >= _PASSES_TO_KNOW_NORMAL else self._passes
        return min(timeout, short_deadline(case.size, [(known.size, outcome) for known, outcome in passes]))

    def serve(self, case: Case, probe: int) -> Outcome:
        run = self.station.run
        outcome = run.journal.history.outcomes[probe]
        self.served[probe] = None
        run.wedged |= outcome.wedged or outcome.fatal
        if outcome.passed:
            self._passes.append((case, outcome))
        elif outcome.failed:
            self._failure = outcome
            self._hangs |= outcome.verdict == "hang"
        return outcome

    def _recorded(self, case: Case, rigor: Rigor) -> int | None:
        history = self.station.run.journal.history
        for probe in history.runs_of(self.station.index, case):
            outcome = history.outcomes[probe]
            # What took the machine down is never run again, so its one outcome answers every request.
            if outcome.fatal or (probe not in self.served and rigor.allows(outcome)):
                return probe
        return None

    def hang_cost(self) -> float:
        run = self.station.run
        cost = run.settings.hang_cost or self._measured_cost()
        return max(_COST_AFTER_A_WEDGE, 3 * cost) if run.wedged else cost

    def _measured_cost(self) -> float:
        failure = self._failure
        gpu_hang = self.station.machine.backend != "cpu" and (failure is None or failure.verdict == "hang")
        least = _LEAST_GPU_HANG_COST if gpu_hang else _LEAST_COST
        if not failure or not self._passes:
            return least
        lately = statistics.median(outcome.seconds for _, outcome in self._passes[-3:])
        if failure.timed_out and lately > failure.seconds / 4 and not failure.cut_short and not gpu_hang:
            return 1.0  # passes now take nearly as long as a timeout, so halving is the quickest way
        typical = statistics.median(outcome.wall for _, outcome in self._passes[:_PASSES_TO_KNOW_COST])
        # In coarse steps: a scan starts over whenever the price changes.
        return max(least, min(_MOST_COST, 25.0 * round(failure.wall / max(typical, 1e-3) / 25)))


def short_deadline(size: int, passes: Sequence[tuple[int, Outcome]]) -> float:
    """Several times what the passes so far say that a case of this size should take."""
    if len(passes) < _PASSES_TO_KNOW_NORMAL:
        return float("inf")
    overhead = min(outcome.seconds for _, outcome in passes)
    smaller = [(known, outcome.seconds) for known, outcome in passes if known <= size]
    expected = max((seconds for _, seconds in smaller), default=overhead)
    known, seconds = max(smaller, default=(size, overhead))
    if seconds > 2 * overhead + 0.05:  # the op's own time shows, so it can be scaled
        expected = max(expected, overhead + (seconds - overhead) * size / known)
    return max(_SHORTEST_DEADLINE, _TIMES_NORMAL * expected)
