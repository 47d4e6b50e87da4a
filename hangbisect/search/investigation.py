"""One failure, from its first run to its cures. It can be stopped at any probe and still be read."""

from msgspec.structs import replace

from hangbisect.case import Case, Change, changed, merged, order
from hangbisect.outcome import Outcome, same_failure
from hangbisect.search.cures import CureSearch
from hangbisect.search.dims import raised, shrink_dims
from hangbisect.search.evidence import MOST_RUNS, RISK_AT_THE_END, Evidence
from hangbisect.search.rule import Explanation, explain
from hangbisect.search.space import STRICT, Effort, Probe, Rigor, Space
from hangbisect.search.split import least_subset
from hangbisect.search.steps import one_step_fewer, shrink_steps

_MOST_ROUNDS = 12
_FAILURES_FOR_A_RATE = 4
# A pass this near in size to a timeout, that took this share of the limit, shows a smooth climb.
_NEAR = 1.25
_MOST_OF_THE_LIMIT = 0.7


class _Climbing(Exception):
    """Times climb smoothly into the limit. Each further probe would take that long, and measure noise."""


class Investigation:
    def __init__(self, start: Case, space: Space, probe: Probe, effort: Effort) -> None:
        self.evidence = Evidence(start, space, probe, effort)
        self.cure_search = CureSearch(self.evidence)
        self.explanation = Explanation(None, None)
        self.origin = start  # with only the steps that are needed
        self.subject = start  # and with the least dims, but every flag and choice of the start
        self.slow = False
        self.settled = False

    def reproduce(self) -> Outcome:
        """Run the start until it fails, or has passed as often as was asked."""
        evidence = self.evidence
        while evidence.untested(evidence.start, evidence.effort.tries):
            evidence.run(evidence.start, Rigor(patient=True))
        return evidence.outcomes(evidence.start)[-1]

    def shrink(self) -> None:
        """Repeat the passes until a round learns nothing that would change their course."""
        evidence = self.evidence
        for _ in range(_MOST_ROUNDS):
            was_flaky = evidence.flaky
            self._measure_rate()
            self._shrink_sizes()
            if evidence.target is None or not evidence.failure(evidence.best):
                # The failure was assumed, and nothing smaller has shown it.
                if not self.reproduce().failed:
                    return
                evidence.target = evidence.outcomes(evidence.start)[-1]
            if evidence.flaky != was_flaky or not self._boundary_holds():
                continue
            if self._drop_extras() and self._confirm() and evidence.flaky == was_flaky:
                self.settled = evidence.runs_for(RISK_AT_THE_END) < MOST_RUNS
                return

    def explain(self) -> None:
        if not self.slow:
            self.explanation = explain(self.evidence, self.origin, self.subject)

    def find_cures(self) -> None:
        self.cure_search.run(self.subject)

    @property
    def confirmed(self) -> bool:
        evidence = self.evidence
        return any(
            evidence.is_target(outcome) and STRICT.allows(outcome) and not outcome.fatal
            for outcome in evidence.outcomes(evidence.best)
        )

    def boundary(self) -> list[Case]:
        """The nearest pass below the best case in each dim, and the passes with one step fewer."""
        evidence, best = self.evidence, self.evidence.best
        passes = [case for case in evidence.family(best) if evidence.passed(case)]
        nearest = list(filter(evidence.passed, one_step_fewer(best)))
        for dim in best.axes:
            below = [c for c in passes if c.resized({dim: best.axes[dim]}) == best and order(c) < order(best)]
            nearest += sorted(below, key=order)[-1:]
        return nearest

    def _shrink_sizes(self) -> None:
        evidence = self.evidence
        if not self.slow:
            evidence.after_run = self._notice_climb
            try:
                shrink_steps(evidence)
                if len(evidence.best.steps) < len(self.origin.steps):
                    self.origin = evidence.best
                shrink_dims(evidence)
            except _Climbing:
                self.slow = True
            finally:
                evidence.after_run = lambda: None
        self.subject = min(filter(evidence.failure, evidence.family(self.origin)), key=order, default=self.origin)

    def _notice_climb(self) -> None:
        evidence, limit = self.evidence, self.evidence.effort.time_limit
        failure = evidence.failure(evidence.best)
        if not failure or failure.cut_short or not (failure.timed_out or failure.verdict == "slow"):
            return
        times = [(case.size, outcome.seconds) for case, outcome in evidence.everything() if outcome.passed]
        climbed = any(seconds < _MOST_OF_THE_LIMIT * limit / 2 for _, seconds in times)
        arrived = any(
            size <= evidence.best.size <= max(size * _NEAR, size + 1) and seconds >= _MOST_OF_THE_LIMIT * limit
            for size, seconds in times
        )
        if climbed and arrived:
            raise _Climbing

    def _neighbours(self) -> list[Case]:
        best = self.evidence.best
        below = [best.resized({dim: best.axes[dim] - 1}) for dim in raised(self.evidence)]
        return [] if self.slow else [*one_step_fewer(best), *below]

    def _boundary_holds(self) -> bool:
        """Repeat the nearest passes: this is where a flaky fault gives itself away, at no cost in hangs."""
        evidence = self.evidence
        if any(evidence.shrinks(case, evidence.boundary_runs) for case in self._neighbours()):
            return False
        if any(outcome.forked and evidence.is_target(outcome) for _, outcome in evidence.everything()):
            return True
        # No fork has shown the failure, so perhaps none can, and their passes mean nothing.
        witness = next((c for c in self._neighbours() if any(o.forked for o in evidence.outcomes(c))), None)
        if not witness or not all(outcome.forked for outcome in evidence.outcomes(witness)):
            return True
        blind = evidence.is_target(evidence.run(witness, STRICT))
        if blind:
            self._take_back(Rigor(cold=True, patient=evidence.rigor.patient))
        return not blind

    def _drop_extras(self) -> bool:
        """Keep only the flags and choices that the failure needs. False if the dims can then shrink more."""
        evidence, full = self.evidence, self.evidence.best
        extras = [extra for extra in evidence.space.extras if changed(full, extra) != full]

        def keeping(kept: list[Change]) -> Case:
            return changed(full, merged(extra for extra in extras if extra not in kept))

        def fails(kept: list[Change]) -> bool:
            case = keeping(kept)
            if evidence.effort.confirm and evidence.space.valid(case) and not evidence.outcomes(case):
                evidence.run(case, STRICT)  # a failure here serves as the confirmation too
            return evidence.fails(case)

        lean = keeping(least_subset(extras, lambda kept: kept == extras or fails(kept), evidence.effort.hang_cost))
        if lean == full:
            return True
        evidence.adopt(lean)
        return not any(map(evidence.shrinks, self._neighbours()))

    def _confirm(self) -> bool:
        """Run the best case as the user would. If it passes, take back the shortcut that misled us."""
        evidence, best = self.evidence, self.evidence.best
        failure = evidence.failure(best)
        if not failure or failure.fatal or self.confirmed or not evidence.effort.confirm:
            return True
        for _ in range(evidence.boundary_runs):
            outcome = evidence.run(best, STRICT)
            if evidence.is_target(outcome):
                return True
            if not outcome.passed or (failure.timed_out and outcome.seconds >= failure.seconds / 2):
                break  # it needed more time, so running it again would show nothing new
        if self.slow:
            return True
        self._take_back(Rigor(cold=evidence.rigor.cold or not failure.cut_short, patient=True))
        return False

    def _take_back(self, rigor: Rigor) -> None:
        self.origin = self.evidence.start
        self.evidence.take_back(rigor)

    def _measure_rate(self) -> None:
        evidence = self.evidence
        for _ in range(MOST_RUNS):
            fatal = any(outcome.fatal for outcome in evidence.outcomes(evidence.best))
            if not evidence.flaky or fatal or evidence.rate[0] >= _FAILURES_FOR_A_RATE:
                return
            evidence.run(evidence.best)

    def other_failures(self) -> list[tuple[Case, Outcome]]:
        """One example of each different failure that was met on the way."""
        others: list[tuple[Case, Outcome]] = []
        for case, outcome in self.evidence.everything():
            known = self.evidence.is_target(outcome) or any(same_failure(outcome, o) for _, o in others)
            if outcome.failed and not known:
                others.append((case, replace(outcome, stack="")))
        return others
