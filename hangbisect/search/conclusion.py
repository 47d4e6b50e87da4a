"""A search, at whatever point it has reached, as a frozen value that any thread may read."""

from dataclasses import dataclass, field

from hangbisect.model.case import Case, Change
from hangbisect.model.outcome import Outcome, same_failure
from hangbisect.model.results import Finding, OtherFailure
from hangbisect.search.contradictions import RUNS_UNTIL_GONE
from hangbisect.search.cures import CureSearch
from hangbisect.search.evidence import Answer, Evidence, Reliability
from hangbisect.search.explanation import Explanation
from hangbisect.search.flakiness import is_too_noisy, recurrence, stray_count
from hangbisect.search.prober import Prober
from hangbisect.search.rules.rule import Rule
from hangbisect.search.shrink import boundary_of

_MOST_OTHER_FAILURES = 5
_SHARED = "in a process that other cases had used"


@dataclass(frozen=True)
class Conclusion:
    finding: Finding  # all but its files, its probes in the journal and its workaround
    failure: Outcome  # the run that the finding quotes
    rule: Rule | None
    passed: tuple[Case, ...]  # they differ from the start in dims alone, and only ever passed
    finished: bool


@dataclass
class Progress:
    """What the stages have reached. Only `Search` writes it."""

    explanation: Explanation = field(default_factory=Explanation)
    cures: CureSearch | None = None
    confirmation: Outcome | None = None
    needs_shared_process: tuple[Case, Outcome] | None = None
    slow: bool = False
    gone: bool = False
    settled: bool = False  # the last attempt met no contradiction
    finished: bool = False


def conclude(prober: Prober, smallest: Case, progress: Progress) -> Conclusion | None:
    evidence, start = prober.evidence, prober.start
    runs = evidence.runs_of(smallest)
    if not runs.failures:
        return None
    failure = progress.confirmation or runs.failures[-1]
    # Once the fault has gone, no pass proves anything: it may have come after.
    explanation = Explanation() if progress.gone else progress.explanation
    cures = progress.cures if progress.cures and not progress.gone else CureSearch(prober)
    if failure.verdict == "unsupported" and not cures.cures:
        return None
    flaky = evidence.reliability is Reliability.FLAKY and not progress.gone
    seen = evidence.failures()
    failures, total = recurrence(evidence) if flaky else (len(seen), len(seen))
    complete = progress.settled and not is_too_noisy(evidence)
    skipped = {
        "start": not evidence.runs_of(start).outcomes,
        "confirmation": not progress.confirmation and (runs.fatal or not prober.effort.confirm),
    }
    logs = [outcome.kernel_log for outcome in (failure, *seen) if outcome.kernel_log]
    finding = Finding(
        verdict="slow" if progress.slow else failure.verdict,
        phase=failure.phase,
        message=failure.message,
        start=start,
        smallest=smallest,
        boundary=() if progress.gone else tuple(boundary_of(evidence, smallest)),
        cures=tuple(cures.cures),
        confirmed=progress.confirmation is not None,
        complete=complete,
        rule=explanation.rule.words if explanation.rule else None,
        condition=explanation.rule.expression if explanation.rule else None,
        matters=explanation.matters,
        does_not_matter=explanation.does_not_matter,
        nearest_working=explanation.nearest_pass,
        did_not_help=tuple(cures.useless),
        also_seen=_other_failures(evidence, progress),
        failure_rate=round(failures / total, 3) if flaky and failures else None,
        failures=failures,
        runs=total,
        skipped=tuple(name for name, was in skipped.items() if was),
        notes=(*_caveats(evidence, failure, progress, complete), *explanation.notes, *_of_cures(cures, progress)),
        stack=failure.stack,
        process=failure.survivor or failure.process,
        kernel_log=next((log for log in logs if log.lines), logs[0] if logs else None),
    )
    passed = tuple(case for case in evidence.family(start, Answer.PASSES) if not evidence.runs_of(case).failures)
    return Conclusion(finding, failure, explanation.rule, passed, progress.finished)


def _other_failures(evidence: Evidence, progress: Progress) -> tuple[OtherFailure, ...]:
    """One example of each different failure that was met on the way. A run that was cut short shows none."""
    others: list[tuple[Case, Outcome]] = []
    for case, outcome in evidence.everything():
        is_other = outcome.failed and not outcome.cut_short and not evidence.is_target(outcome)
        if is_other and not any(same_failure(outcome, known) for _, known in others):
            others.append((case, outcome))
    others[_MOST_OTHER_FAILURES:] = filter(None, [progress.needs_shared_process])
    return tuple(
        OtherFailure(o.verdict, o.phase, f"{o.message} ({_SHARED})".strip() if o.shared else o.message, case)
        for case, o in others
    )


def _caveats(evidence: Evidence, failure: Outcome, progress: Progress, complete: bool) -> list[str]:
    seen = evidence.failures()
    strays = stray_count(evidence)
    longest = max((outcome.seconds for _, outcome in evidence.passes), default=0)
    notes = {
        f"The fault has gone: the start then passed {RUNS_UNTIL_GONE} times in a row. So no cure and no rule is "
        "claimed, and a smaller case may have failed too.": progress.gone,
        "Its times climb smoothly into the limit, so it is not known to be stuck. The boundary is rough.": (
            progress.slow
        ),
        f"A pass took {longest:.2g} s, over half of the timeout, so a longer one may let this pass too.": (
            not progress.slow and failure.timed_out and not failure.cut_short and 2 * longest > failure.seconds
        ),
        "The evidence stayed mixed: a smaller case may fail too.": (
            progress.finished and not complete and not progress.gone
        ),
        f"Failures that did not come again were set aside as strays: {strays} in all.": strays,
        f"A case failed only {_SHARED}, so the search went on with a fresh one for each.": (
            progress.needs_shared_process is not None
        ),
        "No case passed, so a device that fails everything would look the same.": (
            progress.finished and not evidence.passes
        ),
        "It timed out at a short deadline, and was never given the whole timeout.": failure.cut_short,
        f"It failed {_SHARED}, and was never run in one of its own.": failure.shared,
        "The smallest case took the machine down, so it was not run again.": failure.fatal,
        "A larger case took the machine down.": not failure.fatal and any(o.fatal for o in seen),
        "The device was unusable for a time after a failure.": any(o.wedged for o in seen),
        "A process outlived SIGKILL.": any(o.survivor for o in seen),
    }
    return [note for note, applies in notes.items() if applies]


def _of_cures(cures: CureSearch, progress: Progress) -> list[str]:
    def listed(changes: list[Change]) -> str:
        return ", ".join(map(str, changes))

    notes = {
        "The failure was not confirmed after the cures passed, so the fault may simply have gone.": (
            cures.cures and not progress.confirmation
        ),
        f"A smaller case passes, but the start fails or runs out of time, with: {listed(cures.partial)}.": (
            cures.partial
        ),
        f"Not judged, since even a passing case fails or runs out of time with: {listed(cures.harmful)}.": (
            cures.harmful
        ),
        f"Not tried, to spare the machine: {listed(cures.untried)}.": cures.untried,
    }
    return [note for note, applies in notes.items() if applies]
