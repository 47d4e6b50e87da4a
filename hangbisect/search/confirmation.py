"""Confirms a failure by its short repro, and a remedy by runs with and without it until luck is ruled out.

This is the only place where a remedy is confirmed, on a case or on a program.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from hangbisect.model.case import Case, Change
from hangbisect.model.outcome import Outcome
from hangbisect.search.contradictions import Gone, fails_again
from hangbisect.search.evidence import Answer
from hangbisect.search.flakiness import RISK_AT_THE_END, clean_runs_needed
from hangbisect.search.prober import Prober
from hangbisect.search.shrink import boundary_of
from hangbisect.search.space import FULL_TIMEOUT, Strictness
from hangbisect.search.trials import Trials

# Each round is one more failure, or a batch of passes. With a flaky fault, each round can change what is needed.
_MOST_ROUNDS = 12


def confirm_by_the_short_repro(prober: Prober, case: Case, strictness: Strictness) -> tuple[Case, Outcome] | None:
    """Run the case's short repro. Return it with its outcome if it fails as the case does.

    Its runs then count as the case's. If it does not fail, it lacks something that matters, and they say nothing.
    """
    evidence = prober.evidence
    failure, tries = evidence.runs_of(case).failures[-1], clean_runs_needed(evidence, RISK_AT_THE_END)
    short = prober.space.shortened(case, failure)
    if short is None or prober.runs_left < 2 * tries:
        return None
    # The short repro's check of values is crude, so first make sure that it accepts a correct result.
    for passing in boundary_of(evidence, case)[:1] if failure.verdict == "wrong" else ():
        control = prober.space.shortened(passing, failure)
        if control is None or not prober.run_apart(control, FULL_TIMEOUT).passed:
            return None
    outcomes = [prober.run_apart(short, strictness)]
    while outcomes[-1].passed and len(outcomes) < tries:
        outcomes.append(prober.run_apart(short, strictness))
    has_failed = evidence.is_target(outcomes[-1])
    if has_failed or outcomes[-1].fatal:
        for outcome in outcomes:
            prober.record(case, outcome)
    # The full check says more exactly what is wrong.
    quoted = replace(outcomes[-1], message=failure.message) if failure.verdict == "wrong" else outcomes[-1]
    return (short, quoted) if has_failed else None


def confirm_remedies(trials: Trials, cures: Sequence[Change], subject: Case) -> bool:
    """Return whether luck has been ruled out for remedies that have made the starting case pass.

    `subject` is the case to run if the failure has to be seen again. An outcome that contradicts the earlier ones
    raises `Contradiction`, as anywhere in a search.
    """
    prober = trials.prober
    cheapest = min(cures, key=lambda cure: bool(cure.env))  # a case with other flags cannot be forked
    for _ in range(_MOST_ROUNDS):
        needed = trials.runs_needed(cures)
        if sum(needed) > prober.runs_left:
            return False
        if needed.failures:
            if not repeat_the_failure(prober, subject):
                return False
        elif not all(_passes(trials, cure, prober.effort.clean_runs) for cure in cures):
            return False
        elif passes := trials.runs_needed(cures).passes:
            known = prober.evidence.runs_of(prober.space.apply(prober.start, cheapest)).passes
            if not _passes(trials, cheapest, sum(map(_strictness(prober).allows, known)) + passes):
                return False
        else:
            return True
    return False


def repeat_the_failure(prober: Prober, subject: Case) -> bool:
    """Run a failing case with no remedy until it fails again.

    Return False if another failure is not to be risked.
    """
    if not prober.effort.confirm or prober.machine_went_down:
        return False
    outcome = prober.run_again(subject, FULL_TIMEOUT)
    if prober.evidence.is_target(outcome):
        return True
    if not outcome.passed:
        raise Gone
    return fails_again(prober, subject)


def _passes(trials: Trials, cure: Change, clean_runs: int) -> bool:
    return trials.ask(trials.prober.start, cure, clean_runs, _strictness(trials.prober)) is Answer.PASSES


def _strictness(prober: Prober) -> Strictness:
    return FULL_TIMEOUT | prober.strictness_of_a_claim
