"""Shrinks a case until the sizes just below it reliably pass, and drops what the failure does not need."""

from hangbisect.model.case import Case, Change, changed, merged, order
from hangbisect.search.dims import shrink_dims
from hangbisect.search.evidence import Answer, Evidence
from hangbisect.search.flakiness import RISK_AT_THE_END, clean_runs_needed
from hangbisect.search.smallest import Smallest
from hangbisect.search.split import least_subset
from hangbisect.search.steps import one_step_fewer

# A fault that shows in half of the runs survives 7 passes once in 128 times. One in five needs 20 for those odds.
_BOUNDARY_RUNS, _QUICK_BOUNDARY_RUNS = 7, 20


def shrink_sizes(smallest: Smallest) -> None:
    shrink_dims(smallest)
    while not boundary_holds(smallest):
        shrink_dims(smallest)


def boundary_holds(smallest: Smallest, *, is_first_look: bool = True) -> bool:
    """Rerun the cases just below the smallest, and return whether it is still the smallest.

    This is where a flaky fault gives itself away, and it costs no hang if the fault is steady.
    """
    prober, case = smallest.prober, smallest.case
    below = [case.resized({dim: case.axes[dim] - 1}) for dim in smallest.raised_dims]
    neighbours = [*one_step_fewer(case), *below]
    repeats = _QUICK_BOUNDARY_RUNS if prober.passes_are_quick else _BOUNDARY_RUNS
    needed = clean_runs_needed(prober.evidence, RISK_AT_THE_END)
    clean_runs = max(repeats if prober.thorough and is_first_look else 2, prober.effort.tries, needed)
    if not smallest.offer_in_turn(neighbours, clean_runs):
        smallest.offer_in_turn(boundary_of(prober.evidence, case), strictness=prober.strictness_of_a_claim)
    return smallest.case == case


def boundary_of(evidence: Evidence, case: Case) -> list[Case]:
    """Return the nearest pass below `case` in each dim, and the passes with one step fewer."""
    nearest = [shorter for shorter in one_step_fewer(case) if evidence.answer_of(shorter) is Answer.PASSES]
    passes = evidence.family(case, Answer.PASSES)
    for dim, size in case.axes.items():
        below = [other for other in passes if other.axes[dim] < size and other.axes | {dim: size} == case.axes]
        nearest += sorted(below, key=order)[-1:]
    return nearest


def drop_extras(smallest: Smallest) -> None:
    """Keep only the flags and choices that the failure needs. Without the others, its dims may shrink more."""
    prober, full = smallest.prober, smallest.case
    extras = [extra for extra in prober.space.extras if changed(full, extra) != full]

    def keeping(kept: list[Change]) -> Case:
        return changed(full, merged(extra for extra in extras if extra not in kept))

    def fails(kept: list[Change]) -> bool:
        return kept == extras or prober.ask(keeping(kept)) is Answer.FAILS

    lean = keeping(least_subset(extras, fails, prober.effort.hang_cost))
    if lean != full:
        smallest.adopt(lean)
