"""Reducing a sequence to the fewest steps that still fail."""

from msgspec.structs import replace

from hangbisect.case import Case
from hangbisect.search.evidence import Evidence
from hangbisect.search.split import least_subset


def shrink_steps(evidence: Evidence) -> None:
    whole = evidence.best
    if len(whole.steps) < 2:
        return
    indices = list(range(len(whole.steps)))

    def fails(kept: list[int]) -> bool:
        return bool(kept) and evidence.shrinks(_with_steps(whole, kept))

    failure = evidence.failure(whole)
    if failure and failure.step:
        # The steps after the one that failed never ran, and that one is almost surely needed.
        last = failure.step - 1
        kept = least_subset(indices[:last], lambda some: fails([*some, last]), evidence.effort.hang_cost)
        fails([*kept, last])
    else:
        fails(least_subset(indices, fails, evidence.effort.hang_cost))


def one_step_fewer(case: Case) -> list[Case]:
    indices = range(len(case.steps))
    return [_with_steps(case, [n for n in indices if n != gone]) for gone in indices if len(indices) > 1]


def _with_steps(case: Case, indices: list[int]) -> Case:
    return replace(case, steps=tuple(case.steps[n] for n in indices))
