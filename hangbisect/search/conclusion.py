"""What a search has found so far, as a frozen value that any thread may read."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from hangbisect.model.case import Case, Change
from hangbisect.model.outcome import Outcome, same_failure
from hangbisect.model.results import Finding, LateFault, OtherFailure
from hangbisect.search.contradictions import RUNS_UNTIL_GONE
from hangbisect.search.cures import CureSearch
from hangbisect.search.evidence import Evidence, Reliability
from hangbisect.search.explanation import Explanation
from hangbisect.search.flakiness import is_too_noisy, recurrence, stray_count
from hangbisect.search.late_fault import late_fault
from hangbisect.search.loops import LoopedProbe
from hangbisect.search.luck import Tally
from hangbisect.search.rules.rule import Rule
from hangbisect.search.shrink import boundary_of
from hangbisect.search.trials import Trials
from hangbisect.search.workarounds import WorkaroundSearch

_MOST_OTHER_FAILURES = 5
_SHARED = "in a process that other cases had used"
_BESIDE_SPARES = "beside spare processes"


@dataclass(frozen=True)
class Conclusion:
    finding: Finding  # complete but for its files, its probe ids and its workaround
    failure: Outcome  # the run that the finding quotes
    rule: Rule | None
    workaround: Change | None
    finished: bool
    short: Case | None = None  # the case of the short repro, if that was seen to fail


@dataclass(frozen=True)
class RemedyResult:
    """What a search for one workaround has shown."""

    change: Change | None  # None unless the starting case passed with it, and nothing suggests luck
    is_confirmed: bool
    is_narrowed: bool
    is_intermittent: bool  # the same case has both failed and passed
    has_gone: bool  # the starting case no longer fails as it did
    tally: Tally  # the counts of this search's own runs
    no_help: tuple[Change, ...]
    late: LateFault | None = None
    short: Case | None = None  # the starting case's short repro, if that has failed


@dataclass
class Stages:
    """The results of the search's stages so far. Only `Search` writes to it."""

    explanation: Explanation = field(default_factory=Explanation)
    cures: CureSearch | None = None
    workarounds: WorkaroundSearch | None = None
    confirmation: Outcome | None = None
    short: Case | None = None  # the short repro, if that was what failed in the confirmation
    luck_is_ruled_out: bool = False  # for the cures and the workaround
    fails_only_with_others: tuple[Case, Outcome] | None = None  # in a shared process, or beside spares
    hidden_by_spares: bool = False
    slow: bool = False
    gone: bool = False
    out_of_runs: bool = False
    settled: bool = False  # the last attempt met no contradiction
    finished: bool = False


def conclude(trials: Trials, smallest: Case, stages: Stages, loops: LoopedProbe | None) -> Conclusion | None:
    prober = trials.prober
    evidence, start = prober.evidence, prober.start
    runs = evidence.runs_of(smallest)
    if not runs.failures:
        return None
    failure = stages.confirmation or runs.failures[-1]
    # Once the fault has gone, no pass proves anything: it may have been run after that.
    explanation = Explanation() if stages.gone else stages.explanation
    cures = stages.cures if stages.cures and not stages.gone else CureSearch(Trials(prober))
    if failure.verdict == "unsupported" and not cures.cures:
        return None
    flaky = evidence.reliability is Reliability.FLAKY and not stages.gone
    seen = evidence.failures()
    failures, total = recurrence(evidence) if flaky else (len(seen), len(seen))
    complete = stages.settled and not is_too_noisy(evidence)
    skipped = {
        "start": not evidence.runs_of(start).outcomes,
        "confirmation": not stages.confirmation and (runs.fatal or not prober.effort.confirm),
    }
    logs = [outcome.kernel_log for outcome in (failure, *seen) if outcome.kernel_log]
    finding = Finding(
        verdict="slow" if stages.slow else failure.verdict,
        phase=failure.phase,
        message=failure.message,
        start=start,
        smallest=smallest,
        boundary=() if stages.gone else tuple(boundary_of(evidence, smallest)),
        cures=tuple(cures.cures),
        confirmed=stages.confirmation is not None,
        cures_confirmed=stages.luck_is_ruled_out and not stages.gone,
        complete=complete,
        rule=explanation.rule.words if explanation.rule else None,
        condition=explanation.rule.expression if explanation.rule else None,
        rule_evidence=explanation.rule_evidence,
        matters=explanation.matters,
        does_not_matter=explanation.does_not_matter,
        nearest_working=explanation.nearest_pass,
        did_not_help=tuple(cures.useless),
        also_seen=_other_failures(evidence, stages),
        failure_rate=round(failures / total, 3) if flaky and failures else None,
        failures=failures,
        runs=total,
        skipped=tuple(name for name, was in skipped.items() if was),
        notes=(*_caveats(evidence, failure, stages, complete), *explanation.notes, *_of_cures(cures, stages)),
        stack=failure.stack,
        process=failure.survivor or failure.process,
        kernel_log=next((log for log in logs if log.lines), logs[0] if logs else None),
    )
    workaround = stages.workarounds.best if stages.workarounds and complete else None
    if loops:
        late = late_fault(loops, trials, smallest, [*finding.cures, *filter(None, [workaround])])
        # A smaller case that did not fail may only fail less often, so none is given as a pass.
        finding = replace(finding, smallest=loops.failing_loop(smallest) or smallest, boundary=(), late=late)
    return Conclusion(finding, failure, explanation.rule, workaround, stages.finished, _short_repro(stages, loops))


def remedy_result(trials: Trials, stages: Stages, loops: LoopedProbe | None) -> RemedyResult:
    is_intermittent = trials.prober.evidence.reliability is Reliability.FLAKY
    found = stages.workarounds
    is_credible = stages.luck_is_ruled_out or not (is_intermittent or stages.gone)
    change = found.best if found and is_credible else None
    cures = [change] if change else []
    return RemedyResult(
        change,
        stages.luck_is_ruled_out,
        found is None or found.is_narrowed,
        is_intermittent,
        stages.gone,
        trials.tally(cures),
        tuple(trials.no_help(cures)),
        late_fault(loops, trials, trials.prober.start, cures) if loops else None,
        _short_repro(stages, loops),
    )


def _short_repro(stages: Stages, loops: LoopedProbe | None) -> Case | None:
    """Return the short repro's case just as it ran, with its loop."""
    return loops.failing_loop(stages.short) if loops and stages.short else stages.short


def _other_failures(evidence: Evidence, stages: Stages) -> tuple[OtherFailure, ...]:
    """Return one example of each other failure that the search met.

    A timeout at a shortened deadline is left out.
    """
    others: list[tuple[Case, Outcome]] = []
    for case, outcome in evidence.everything():
        is_other = outcome.failed and not outcome.cut_short and not evidence.is_target(outcome)
        if is_other and not any(same_failure(outcome, known) for _, known in others):
            others.append((case, outcome))
    others[_MOST_OTHER_FAILURES:] = filter(None, [stages.fails_only_with_others])
    return tuple(OtherFailure(o.verdict, o.phase, _with_its_company(o), case) for case, o in others)


def _with_its_company(failure: Outcome) -> str:
    if failure.alone and not failure.shared:
        return failure.message
    return f"{failure.message} ({where_it_ran(failure)})".strip()


def where_it_ran(outcome: Outcome) -> str:
    """Say how a run that was not alone in a fresh process ran."""
    return _SHARED if outcome.shared else _BESIDE_SPARES


def _caveats(evidence: Evidence, failure: Outcome, stages: Stages, complete: bool) -> list[str]:
    seen = evidence.failures()
    strays = stray_count(evidence)
    with_others = stages.fails_only_with_others[1] if stages.fails_only_with_others else None
    longest = max((outcome.seconds for _, outcome in evidence.passes), default=0)
    notes = {
        f"The fault has gone: the start then passed {RUNS_UNTIL_GONE} times in a row. So no cure and no rule is "
        "claimed, and a smaller case may have failed too.": stages.gone,
        "Its times climb smoothly into the limit, so it is not known to be stuck. The boundary is rough.": (
            stages.slow
        ),
        f"A pass took {longest:.2g} s, over half of the timeout, so a longer one may let this pass too.": (
            not stages.slow and failure.timed_out and not failure.cut_short and 2 * longest > failure.seconds
        ),
        "The time of --soak ran out: a smaller case may fail too, and a cure may have been missed.": (
            stages.out_of_runs
        ),
        "The evidence stayed mixed: a smaller case may fail too.": (
            stages.finished and not (complete or stages.gone or stages.out_of_runs)
        ),
        f"Failures that did not come again were set aside as strays: {strays} in all.": strays,
        f"A case failed only {_SHARED}, so the search went on with a fresh one for each.": (
            with_others and with_others.shared
        ),
        f"A case failed only {_BESIDE_SPARES}, so the search went on without them.": (
            with_others and not with_others.shared
        ),
        f"A case failed alone but passed {_BESIDE_SPARES}, so all such passes were dropped. A second process, or a "
        "start ahead of time, hides this fault.": stages.hidden_by_spares,
        "No case passed, so a device that fails everything would look the same.": (
            stages.finished and not evidence.passes
        ),
        "It timed out at a short deadline, and was never given the whole timeout.": failure.cut_short,
        f"It failed {_SHARED}, and was never run in one of its own.": failure.shared,
        f"It failed {_BESIDE_SPARES}, and was not confirmed alone.": not (failure.alone or failure.shared),
        "The smallest case took the machine down, so it was not run again.": failure.fatal,
        "A larger case took the machine down.": not failure.fatal and any(o.fatal for o in seen),
        "The device was unusable for a time after a failure.": any(o.wedged for o in seen),
        "A process outlived SIGKILL.": any(o.survivor for o in seen),
    }
    return [note for note, applies in notes.items() if applies]


def _of_cures(cures: CureSearch, stages: Stages) -> list[str]:
    def listed(changes: list[Change]) -> str:
        return ", ".join(map(str, changes))

    notes = {
        "Luck has not been ruled out, so the cures are not confirmed.": (
            cures.cures and not stages.luck_is_ruled_out
        ),
        f"A smaller case passes, but the start fails or runs out of time, with: {listed(cures.partial)}.": (
            cures.partial
        ),
        f"Not judged, since even a passing case fails or runs out of time with: {listed(cures.trials.harmful)}.": (
            cures.trials.harmful
        ),
        f"Not tried, to spare the machine: {listed(cures.untried)}.": cures.untried,
    }
    return [note for note, applies in notes.items() if applies]
