"""Decides whether an explained failure also covers another case, so that its hangs can be saved."""

from hangbisect.model.case import Case
from hangbisect.model.outcome import Outcome, same_failure
from hangbisect.ops.catalogue import OPS
from hangbisect.ops.naming import op_name
from hangbisect.search.conclusion import Conclusion


def predicts(known: Conclusion, case: Case) -> bool:
    """Return whether `case` can be assumed to hang without running it.

    It must have the choices of a known, non-flaky hang, fit its rule, and be no larger in the dims that matter.
    """
    finding, start = known.finding, known.finding.start
    if finding.verdict != "hang" or known.rule is None or finding.failure_rate is not None:
        return False
    # Predict only between two failures: above the starting case, sizes may pass again.
    between = all(case.axes.get(dim, 0) <= start.axes[dim] for dim in _needed(known))
    return between and case.choices == start.choices and _lies_within(known, case)


def accounts_for(known: Conclusion, case: Case, outcome: Outcome) -> bool:
    """Return whether this failure of `case` is the known one, so that searching it would repeat the work."""
    failure = known.failure
    if not same_failure(failure, outcome) or (failure.count is None) != (outcome.count is None):
        return False
    if outcome.verdict == "unsupported":
        return True
    if not known.finished:
        # Nothing was shrunk. An error's message identifies the fault, but for a hang or a wrong value the op must
        # match.
        return outcome.verdict in ("error", "crash") or op_name(case) == op_name(known.finding.start)
    if outcome.phase == failure.phase == "exit" and not _needed(known):
        return True
    return _lies_within(known, case.steps[outcome.step - 1] if case.steps and outcome.step else case)


def _needed(known: Conclusion) -> list[str]:
    return [dim for dim, size in known.finding.smallest.axes.items() if size > 1]


def _lies_within(known: Conclusion, case: Case) -> bool:
    smallest = known.finding.smallest
    is_same_op = case.op in OPS and case.op == smallest.op and case.params == smallest.params
    by_choices = [cure for cure in known.finding.cures if not cure.env and not cure.switches]
    is_cured = any(cure.choices.items() <= case.choices.items() for cure in by_choices)
    if not known.finished or not is_same_op or case.dims.keys() != smallest.dims.keys() or is_cured:
        return False
    if known.rule:
        return known.rule.holds(case.dims)
    return all(case.dims[dim] >= size for dim, size in smallest.dims.items())
