"""Reducing a sequence to the fewest steps that still fail."""

from msgspec.structs import replace

from hangbisect.model.case import Case
from hangbisect.search.smallest import Smallest
from hangbisect.search.split import least_subset


def shrink_steps(smallest: Smallest) -> None:
    whole, prober = smallest.case, smallest.prober
    if len(whole.steps) < 2:
        return
    indices = list(range(len(whole.steps)))

    def fails(kept: list[int]) -> bool:
        return bool(kept) and smallest.offer(_with_steps(whole, kept))

    failures = prober.evidence.runs_of(whole).failures
    if failures and failures[-1].step:
        # The steps after the one that failed never ran, and that one is almost surely needed.
        last = failures[-1].step - 1
        kept = least_subset(indices[:last], lambda some: fails([*some, last]), prober.effort.hang_cost)
        fails([*kept, last])
    else:
        fails(least_subset(indices, fails, prober.effort.hang_cost))


def one_step_fewer(case: Case) -> list[Case]:
    indices = range(len(case.steps))
    return [_with_steps(case, [n for n in indices if n != gone]) for gone in indices if len(indices) > 1]


def _with_steps(case: Case, indices: list[int]) -> Case:
    return replace(case, steps=tuple(case.steps[n] for n in indices))
