"""An investigation, at whatever point it has reached, as a finding."""

from hangbisect.outcome import Outcome
from hangbisect.results import Finding, OtherFailure
from hangbisect.search.dims import raised
from hangbisect.search.investigation import Investigation


def finding_of(search: Investigation, *, finished: bool) -> Finding | None:
    """None until the failure has been seen."""
    evidence = search.evidence
    best = evidence.best
    failure = evidence.failure(best)
    if failure is None:
        return None
    if search.confirmed:
        failure = next(o for o in reversed(evidence.outcomes(best)) if evidence.is_target(o) and not o.cut_short)
    seen = [outcome for _, outcome in evidence.everything() if evidence.is_target(outcome)]
    failures, runs = evidence.rate if evidence.flaky else (len(seen), len(seen))
    matters = raised(evidence) if search.settled and not search.slow else []
    irrelevant = [
        dim for dim, size in best.axes.items() if size == evidence.space.floor(dim) < search.origin.axes.get(dim, 0)
    ]
    skipped = {
        "start": not evidence.outcomes(evidence.start),
        "confirmation": not search.confirmed and (failure.fatal or not evidence.effort.confirm),
    }
    logs = [outcome.kernel_log for outcome in (failure, *seen) if outcome.kernel_log]
    return Finding(
        verdict="slow" if search.slow else failure.verdict,
        phase=failure.phase,
        message=failure.message,
        start=evidence.start,
        smallest=best,
        boundary=tuple(search.boundary()),
        cures=tuple(search.cure_search.cures),
        confirmed=search.confirmed,
        complete=finished and search.settled,
        rule=search.explanation.rule.words if search.explanation.rule else None,
        matters=tuple(dim for dim in best.axes if dim in matters),
        does_not_matter=tuple(irrelevant),
        nearest_working=search.explanation.nearest,
        did_not_help=tuple(search.cure_search.useless),
        also_seen=tuple(OtherFailure(o.verdict, o.phase, o.message, case) for case, o in search.other_failures()),
        failure_rate=round(failures / runs, 3) if evidence.flaky else None,
        failures=failures,
        runs=runs,
        skipped=tuple(name for name, was in skipped.items() if was),
        notes=tuple(_notes(search, failure, seen, finished)),
        stack=failure.stack,
        process=failure.survivor or failure.process,
        kernel_log=next((log for log in logs if log.lines), logs[0] if logs else None),
    )


def _notes(search: Investigation, failure: Outcome, seen: list[Outcome], finished: bool) -> list[str]:
    notes = {
        "Its times climb smoothly into the limit, so it is slow, not stuck. The boundary is rough.": search.slow,
        "The evidence stayed mixed: a smaller case may fail too.": finished and not search.settled,
        "It timed out at a short deadline, and was never given the whole timeout.": failure.cut_short,
        "The smallest case took the machine down, so it was not run again.": failure.fatal,
        "A larger case took the machine down.": not failure.fatal and any(o.fatal for o in seen),
        "The device was unusable for a time after a failure.": any(o.wedged for o in seen),
        "A process outlived SIGKILL.": any(o.survivor for o in seen),
    }
    return [note for note, applies in notes.items() if applies]
