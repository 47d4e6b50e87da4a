"""Explains which sizes fail: the rule, the dims that matter or do not, and the nearest pass."""

from dataclasses import dataclass

from hangbisect.model.case import Case
from hangbisect.model.results import RuleEvidence
from hangbisect.search.evidence import Answer, Evidence
from hangbisect.search.rules.region import SizeRegion
from hangbisect.search.rules.rule import Rule
from hangbisect.search.rules.validator import Validator
from hangbisect.search.smallest import Smallest

_RUNGS = 32
_MOST_LISTED = 6


@dataclass(frozen=True)
class Explanation:
    rule: Rule | None = None
    matters: tuple[str, ...] = ()
    does_not_matter: tuple[str, ...] = ()
    nearest_pass: Case | None = None
    notes: tuple[str, ...] = ()
    rule_evidence: RuleEvidence | None = None


def explain(smallest: Smallest, origin: Case, validator: Validator | None) -> Explanation:
    """Return what can be said of the failing sizes. Without a validator, no rule is tested."""
    prober, evidence = smallest.prober, smallest.prober.evidence
    rule = validator.surviving_rule() if validator else None
    if validator and not rule and validator.may_go_on:
        _climb_toward_the_start(smallest, origin, validator.region)
    nearest = _nearest_pass(evidence, origin)
    if nearest:
        prober.ask(nearest, strictness=prober.strictness_of_a_claim)
    matters = _dims_that_matter(evidence, origin)
    tied = _tied_dims(validator.region, smallest) if validator else []
    notes = []
    if tied:
        notes.append(f"Nothing is known of {', '.join(tied)}: the op rejects a change to any of them alone.")
    if not rule and matters:
        notes.append(
            _sizes_seen(evidence, origin, matters, tested=validator is not None and not prober.after_a_wedge)
        )
    idle = validator.idle_dims(rule) if validator and rule else []
    counts = validator.points.evidence_for(rule) if validator and rule else None
    return Explanation(
        rule, tuple(matters), tuple(dim for dim in idle if dim not in tied), nearest, tuple(notes), counts
    )


def _tied_dims(region: SizeRegion, smallest: Smallest) -> list[str]:
    stuck = [dim for dim in smallest.raised_dims if region.low[dim] == region.top[dim]]
    return [dim for dim in region.top if dim in (*stuck, *region.leaders, *region.leaders.values())]


def _dims_that_matter(evidence: Evidence, origin: Case) -> list[str]:
    """Return each dim in which a failing case and a passing one differ, with all their other dims equal."""
    failing, passing = ([case.axes for case in evidence.family(origin, a)] for a in (Answer.FAILS, Answer.PASSES))

    def lines(points: list[dict[str, int]], dim: str) -> set[tuple[int, ...]]:
        return {tuple(size for other, size in point.items() if other != dim) for point in points}

    return [dim for dim in origin.axes if lines(failing, dim) & lines(passing, dim)]


def _nearest_pass(evidence: Evidence, origin: Case) -> Case | None:
    """Return the pass nearest to the starting case among those that differ from it in one dim, or None."""
    start = origin.axes
    passes = evidence.family(origin, Answer.PASSES)
    near = [case for case in passes if sum(size != start[dim] for dim, size in case.axes.items()) == 1]
    return max(near, key=lambda case: case.size, default=None)


def _climb_toward_the_start(smallest: Smallest, origin: Case, region: SizeRegion) -> None:
    """Find the nearest pass when there is no rule, by raising one dim toward its starting size until a case fails.

    That dim is the smallest case's largest.
    """
    dims = [dim for dim in smallest.raised_dims if dim in region.dims]
    if not dims:
        return
    dim, evidence = dims[-1], smallest.prober.evidence
    least, top = smallest.case.axes, origin.axes[dim]
    passes = [case.axes for case in evidence.family(origin, Answer.PASSES)]
    # Begin above every pass below the starting size whose other dims were no smaller than in the smallest case.
    sizes = [p[dim] for p in passes if least[dim] < p[dim] < top and all(p[d] >= least[d] for d in least)]
    low = max(sizes, default=region.low[dim])
    failed_at = 0
    for rung in range(_RUNGS):
        size = round(low * (top / max(low, 1)) ** (rung / _RUNGS))
        case = origin.resized(region.moved(origin.axes, {dim: size}))
        if size < 2 * failed_at or case == origin:
            continue
        smallest.offer(case, strictness=smallest.prober.patience_for(case))
        answer = evidence.answer_of(case)
        if answer in (Answer.FAILS, Answer.BREAKS):
            # A failure far below the starting size may be in a narrow range, with passes above it again.
            if failed_at or answer is Answer.BREAKS or 4 * size > top:
                return
            failed_at = size


def _sizes_seen(evidence: Evidence, origin: Case, dims: list[str], *, tested: bool) -> str:
    """Return a note to show in place of a rule: the sizes that failed, and the most similar sizes that passed."""

    def projected(answer: Answer) -> list[tuple[int, ...]]:
        return sorted({tuple(case.axes[dim] for dim in dims) for case in evidence.family(origin, answer)})

    def listed(points: list[tuple[int, ...]]) -> str:
        words = [" x ".join(map(str, point)) for point in points]
        if len(words) > _MOST_LISTED:
            words[_MOST_LISTED - 1 : -1] = ["..."]
        return ", ".join(words)

    failing, passing = projected(Answer.FAILS), projected(Answer.PASSES)
    beside = {
        min(side, key=lambda point: sum(abs(a - b) / (a + b or 1) for a, b in zip(point, failed, strict=True)))
        for failed in failing
        for side in ([p for p in passing if p < failed], [p for p in passing if p > failed])
        if side
    }
    why = "No rule survived its tests." if tested else "No failure was spent on testing a rule."
    return f"{why} {' x '.join(dims)} failed at {listed(failing)}, and passed at {listed(sorted(beside))}."
