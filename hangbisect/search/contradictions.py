"""Explains why a case has both passed and failed: a shortcut, a stray failure, a flaky fault, or one that has gone.

A shortcut is a cheaper way to run a probe: a fork, a spare, a shared process or a short deadline. A stray is a
chance failure that has nothing to do with the case.
"""

from collections.abc import Callable

from hangbisect.model.case import Case
from hangbisect.model.outcome import Outcome
from hangbisect.search.evidence import Reliability, Runs
from hangbisect.search.flakiness import recurrence
from hangbisect.search.prober import Prober
from hangbisect.search.space import (
    ALONE,
    ANY_SHORTCUT,
    FRESH_PROCESS,
    FULL_TIMEOUT,
    NO_SHORTCUT,
    Strictness,
    is_warm,
)

# A case that fails 3 times in 6 more runs is flaky: at 5% strays, chance does that once in 450 times.
_RERUNS = 6
_FAILURES_OF_A_FLAKY_CASE = 3
_FAILURES_OF_A_STEADY_START = 3
_ROUNDS_OF_FORK_AND_COLD = 2
_PASSES_A_ROUND = 3
_FAILURES_FOR_A_RATE = 4
# A fault that shows one time in ten stays away for so many runs twice in a thousand.
RUNS_UNTIL_GONE = 60


class Gone(Exception):
    """Raised when neither the smallest case nor the starting case fails any more."""


def misleading_shortcut(prober: Prober, case: Case) -> Strictness | None:
    """If a shortcut explains why the case both passed and failed, return the strictness that rules it out."""
    runs = prober.evidence.runs_of(case)
    longest_pass = max(outcome.seconds for outcome in runs.passes)
    if all(failure.cut_short and longest_pass >= failure.seconds / 2 for failure in runs.failures):
        return Strictness(full_timeout=True)
    # The shared process died with the failure, so only the runs in fresh processes can be repeated.
    for _ in range(_RERUNS):
        if all(failure.shared for failure in runs.failures):
            prober.run_once(case, FRESH_PROCESS)
    # Passes in a shared process do not clear sharing of blame: the case may fail only after many ops.
    if all(failure.shared for failure in runs.failures) or _differ_by(runs, lambda outcome: outcome.shared):
        return FRESH_PROCESS
    for _ in range(_RERUNS):
        if _fails_only_with_spares(runs):
            prober.run_once(case, ALONE)
    if _fails_only_with_spares(runs):
        return Strictness(alone=True)
    failing_way, passing_way = (
        (ANY_SHORTCUT, NO_SHORTCUT) if is_warm(runs.failures[0]) else (NO_SHORTCUT, ANY_SHORTCUT)
    )
    for strictness in (failing_way, *[passing_way] * _PASSES_A_ROUND) * _ROUNDS_OF_FORK_AND_COLD:
        if _differ_by(runs, is_warm):
            prober.run_once(case, strictness)
    return Strictness(cold=True) if _differ_by(runs, is_warm) else None


def _fails_only_with_spares(runs: Runs) -> bool:
    return not any(failure.alone for failure in runs.failures) and all(outcome.alone for outcome in runs.passes)


def reliability_shown_by(prober: Prober, case: Case) -> Reliability:
    """Tell a flaky fault from a stray failure: it is flaky if `case` keeps failing, or the starting case passes."""
    evidence = prober.evidence
    if evidence.runs_of(prober.start).passes or evidence.runs_of(case).fatal:
        return Reliability.FLAKY
    failures = 0
    for _ in range(_RERUNS):
        failures += evidence.is_target(prober.run_once(case))
        if failures == _FAILURES_OF_A_FLAKY_CASE:
            return Reliability.FLAKY
    for _ in range(_FAILURES_OF_A_STEADY_START):
        if prober.run_once(prober.start, FULL_TIMEOUT).passed:
            return Reliability.FLAKY
    return Reliability.STRAYS


def measure_rate(prober: Prober, case: Case) -> bool:
    """Run a flaky case until its failure rate is known. Return False if it did not fail again."""
    while recurrence(prober.evidence)[0] < _FAILURES_FOR_A_RATE and not prober.evidence.runs_of(case).fatal:
        if not fails_again(prober, case):
            return False
    return True


def fails_again(prober: Prober, case: Case) -> bool:
    """Run the case until it fails again, and return True.

    If only the starting case still fails, forget this case's failures and return False. If neither does, raise
    `Gone`.
    """
    evidence = prober.evidence
    if _fails_soon(prober, case, FRESH_PROCESS):
        return True
    if case == prober.start or not _fails_soon(prober, prober.start, FULL_TIMEOUT):
        raise Gone
    evidence.keep_only(lambda known, outcome: known != case or outcome.passed)
    return False


def _fails_soon(prober: Prober, case: Case, strictness: Strictness) -> bool:
    return any(prober.evidence.is_target(prober.run_once(case, strictness)) for _ in range(RUNS_UNTIL_GONE))


def _differ_by(runs: Runs, shortcut: Callable[[Outcome], bool]) -> bool:
    return set(map(shortcut, runs.failures)).isdisjoint(map(shortcut, runs.passes))
