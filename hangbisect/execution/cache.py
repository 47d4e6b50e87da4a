"""The probe that a search is given. It answers from the journal, or else runs the case."""

from hangbisect.execution import cost, deadlines
from hangbisect.execution.case_runner import CaseRunner
from hangbisect.execution.deadlines import Pass
from hangbisect.execution.spares import may_be_the_spares_doing
from hangbisect.model.case import Case
from hangbisect.model.errors import Wedged
from hangbisect.model.outcome import Outcome
from hangbisect.ops.obstacles import obstacle
from hangbisect.search.space import ALONE, Strictness

_MOST_LOST_LINKS = 3


class CachedProbe:
    """A probe that answers the n-th request for a case with its n-th run in the journal, running it if need be.

    All of its state follows from the outcomes that it has served, so a resumed search takes the same course.
    """

    def __init__(self, runner: CaseRunner, entry: int | None, *, assume_hangs: bool = False) -> None:
        self.served: dict[int, Outcome] = {}
        self._runner, self._entry = runner, entry
        self._passes: list[Pass] = []
        self._last_failure: Outcome | None = None
        self._has_hung = assume_hangs

    def __call__(self, case: Case, strictness: Strictness) -> Outcome:
        outcome = self._next_run(case, strictness)
        return self._next_run(case, strictness | ALONE) if may_be_the_spares_doing(outcome) else outcome

    def _next_run(self, case: Case, strictness: Strictness) -> Outcome:
        runner = self._runner
        if refusal := obstacle(case, runner.machine):
            return refusal
        for _ in range(_MOST_LOST_LINKS + 1):
            if self.recorded(case, strictness) is None:
                runner.health.require()  # this may find that this very case took the machine down
            if (probe := self.recorded(case, strictness)) is not None:
                return self._serve(case, probe)
            runner.run.check_budget()
            runner.run_case(case, self._entry, self._deadline(case, strictness), strictness)
        raise Wedged("the connection is lost each time that this case runs")

    def recorded(self, case: Case, strictness: Strictness) -> int | None:
        for probe, outcome in self._runner.runs_of(case):
            # What took the machine down is never run again, so its one outcome answers every request.
            if outcome.fatal or (probe not in self.served and strictness.allows(outcome)):
                return probe
        return None

    def _serve(self, case: Case, probe: int) -> Outcome:
        outcome = self.served[probe] = self._runner.run.journal.history.outcome(probe)
        self._runner.learn(case, outcome)
        if outcome.passed:
            self._passes.append(Pass(case.size, case.env, outcome))
        elif outcome.failed:
            self._last_failure = outcome
            self._has_hung |= outcome.verdict == "hang"
        return outcome

    def _deadline(self, case: Case, strictness: Strictness) -> float:
        timeout = self._runner.run.settings.full_timeout
        # A search that follows another failure never confirms a hang, so the first must have had the whole timeout.
        if strictness.full_timeout or not self._has_hung:
            return timeout
        return deadlines.short_deadline(case, self._passes, timeout)

    def hang_cost(self) -> float:
        runner = self._runner
        on_gpu = runner.machine.backend != "cpu"
        price = runner.run.settings.hang_cost or cost.measured_cost(self._passes, self._last_failure, on_gpu=on_gpu)
        return cost.after_a_wedge(price) if runner.has_met_a_wedge else price
