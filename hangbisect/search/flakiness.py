"""Estimates how often a flaky fault shows, and how many passes it takes to rule it out."""

import math

from hangbisect.search.evidence import Evidence, Reliability

_MOST_RUNS = 120
_FEW_STRAYS = 8
_MOST_STRAYS = 0.1  # for each pass
# The accepted chance that a flaky case is taken for a pass. A mistake while shrinking is caught at the boundary.
RISK_ON_THE_WAY = 0.15
RISK_AT_THE_END = 0.002


def recurrence(evidence: Evidence) -> tuple[int, int]:
    """Count the failures and the runs of cases that had failed before.

    A first failure was sought, so it is left out.
    """
    failures = sum(len(runs.failures) - 1 for runs in evidence.failing)
    total = sum(len(runs.since_its_first_failure) for runs in evidence.failing)
    return failures, total


def stray_count(evidence: Evidence) -> int:
    if evidence.reliability is not Reliability.STRAYS:
        return 0
    return sum(len(runs.failures) for runs in evidence.failing if runs.mixed)


def is_too_noisy(evidence: Evidence) -> bool:
    """Return whether the fault is too rare to rule out, or stray failures too many to tell from a flaky fault."""
    too_many_strays = stray_count(evidence) > max(_FEW_STRAYS, _MOST_STRAYS * len(evidence.passes))
    return too_many_strays or clean_runs_needed(evidence, RISK_AT_THE_END) == _MOST_RUNS


def clean_runs_needed(evidence: Evidence, risk: float) -> int:
    """Return how many passes in a row it takes to miss a failing case with no more than this chance."""
    if evidence.reliability is not Reliability.FLAKY:
        return 1
    failures, total = recurrence(evidence)
    # A few failures give only a rough rate, and one that is too high leads to a false minimum.
    cautious = 0.7 * min((failures + 1) / (total + 3), 0.6)
    return min(_MOST_RUNS, math.ceil(math.log(risk) / math.log(1 - cautious)))
