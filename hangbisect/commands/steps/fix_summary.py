"""The progress of `fix`, and its summary as the result's `Fix`."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from hangbisect.commands.steps.program_probe import CallNotMadeAgain
from hangbisect.commands.steps.traced_program import JudgedRun, TracedProgram
from hangbisect.commands.steps.workaround_command import final_case, secrets_for
from hangbisect.diagnosis import frames
from hangbisect.diagnosis.program_verdict import Failure
from hangbisect.model.call import spelled_call
from hangbisect.model.case import Change
from hangbisect.model.outcome import same_failure
from hangbisect.model.results import Fix, FixEvidence, FixState, RunCount
from hangbisect.model.workaround import Workaround
from hangbisect.report import findings, traced
from hangbisect.search.conclusion import RemedyResult
from hangbisect.search.luck import Tally
from hangbisect.under_test.os import shell

_MORE_RUNS = "A larger --max-runs may settle it."
_PIPE = "Its stdin is a pipe, which only the first run could read: redirect it from a file."
_LEFT_BEHIND = "If a run leaves a file that changes the next one, such as a lock or a checkpoint, have it removed."
_TIME_OF_AN_UNTRACED_RUN = "An untraced run gets three times as long as the traced one. --stop-after sets that."
_ANOTHER_WAY = "Every run after the first failed in another way, outside any op"
_SEEN_ONLY_BY_THE_CHECK = ("wrong", "overflow", "nan")


@dataclass(frozen=True)
class AppliedWorkaround:
    workaround: Workaround
    failure: Failure
    remedy: RemedyResult  # the result of the search on the program
    on_replays: Tally
    finding: Hashable  # the key of its replay's finding, if it has one


@dataclass
class FixProgress:
    applied: list[AppliedWorkaround] = field(default_factory=list)
    passing_run: JudgedRun | None = None  # the latest pass with all workarounds, unless a failure came since
    unsolved: RemedyResult | None = None  # the search for the failure that remains
    on_replays: Tally = field(default_factory=Tally)  # the counts for that failure's replays
    no_help: tuple[Change, ...] = ()
    other_failures: Sequence[tuple[Workaround, Failure]] = ()  # those that came in its place, under a remedy
    why_not_tried: str = ""
    not_made_again: CallNotMadeAgain | None = None
    # Any that had passed on a replay when `fix` was stopped.
    untried: list[Workaround] = field(default_factory=list)
    fails_only_untraced: bool = False
    failure_came_back: bool = False  # untraced, under the workaround that had cured it under trace

    @property
    def workarounds(self) -> list[Workaround]:
        return [applied.workaround for applied in self.applied]

    @property
    def workarounds_to_show(self) -> list[Workaround]:
        """The workarounds that were applied, plus any that no run could verify."""
        return [*self.workarounds, *([self.not_made_again.workaround] if self.not_made_again else self.untried)]


def summarise(program: TracedProgram, progress: FixProgress) -> Fix:
    state, workarounds = _state(program, progress), progress.workarounds_to_show
    works = state in ("fixed", "works", "passes")
    tried = [Workaround("", change).description.removeprefix("with ") for change in progress.no_help]
    return Fix(
        works=works,
        command=_command(program, workarounds) if works or workarounds else None,
        runs=program.times_run,
        changes=(*map(_description, progress.applied), *map(_unverified, workarounds[len(progress.applied) :])),
        confirmed=state == "fixed",
        evidence=_evidence(program, progress),
        state=state,
        tried=tuple(dict.fromkeys(tried)),
        speed=_speed(program, progress),
        notes=tuple(_notes(program, progress, state)),
    )


def _state(program: TracedProgram, progress: FixProgress) -> FixState:
    run, unsolved = progress.passing_run, progress.unsolved
    is_confirmed = all(applied.remedy.is_confirmed for applied in progress.applied)
    if progress.not_made_again or progress.untried:
        return "unverified"
    if run and not progress.applied:
        return "passes"
    if run and is_confirmed and run.case == final_case(program, progress.workarounds):
        return "fixed"
    if run:
        return "intermittent" if progress.failure_came_back and not is_confirmed else "works"
    if unsolved and (unsolved.is_intermittent or unsolved.has_gone):
        tally = unsolved.tally
        return "intermittent" if tally.failures_without + tally.failures_with > 1 else "unverified"
    return "fails"


def _command(program: TracedProgram, workarounds: list[Workaround]) -> str:
    env = program.draft.run.settings.env | secrets_for(workarounds)
    return shell.join(final_case(program, workarounds).params["command"], env)


def _description(applied: AppliedWorkaround) -> str:
    call, workaround = applied.failure.call, applied.workaround
    text = f"{workaround.subject}, now {workaround.description}"
    place = call and traced.place(call.module, call.own_line).removeprefix("the op at ")
    return f"{place}: {text}" if place else text


def _unverified(workaround: Workaround) -> str:
    return f"{workaround.subject}, now {workaround.description} (not verified)"


def _evidence(program: TracedProgram, progress: FixProgress) -> FixEvidence:
    """Count the runs of the program and its replays: for the failure that remains, or else for the cured ones."""
    if progress.unsolved:
        tally = progress.on_replays + progress.unsolved.tally
    elif progress.applied and progress.passing_run:
        tally = sum((applied.on_replays + applied.remedy.tally for applied in progress.applied), Tally())
        is_visible = any(applied.failure.verdict not in _SEEN_ONLY_BY_THE_CHECK for applied in progress.applied)
        is_an_extra_run = progress.passing_run.case == final_case(program, progress.workarounds)
        tally += Tally(runs_with=int(is_visible and is_an_extra_run))
    else:
        plain = [run for run in program.runs if not run.case.files]
        others = [run for run in program.runs if run.case.files]
        tally = Tally(len(plain), _failures(plain), len(others), _failures(others))
    return FixEvidence(
        RunCount(tally.runs_without, tally.failures_without), RunCount(tally.runs_with, tally.failures_with)
    )


def _failures(runs: list[JudgedRun]) -> int:
    return sum(run.failure is not None for run in runs)


def _notes(program: TracedProgram, progress: FixProgress, state: FixState) -> Iterator[str]:
    """Yield notes on what was seen and, where the evidence falls short, on what would settle it."""
    if progress.fails_only_untraced:
        yield "The program passed under trace, and failed when it was not traced."
        if state == "fails":
            yield _TIME_OF_AN_UNTRACED_RUN if program.runs[-1].outcome.timed_out else _LEFT_BEHIND
    for applied in progress.applied:
        if (finding := program.draft.finding(applied.finding)) and finding.late:
            yield findings.with_named_sizes(
                " ".join(["Its op was replayed in a loop.", *finding.late.sentences]), finding
            )
    for earlier in progress.applied[: -1 if progress.passing_run else None]:  # the result's trace shows the last
        failure = earlier.failure
        where = frames.at(failure.call.own_line) if failure.call else ""
        yield f"The failure before that was {failure.verdict}: {failure.message}{where}."
    if progress.applied and state == "fails":
        yield "The failure that stands has been seen only with what was applied, which may be its cause."
    if progress.why_not_tried:
        yield progress.why_not_tried
    if progress.untried:
        yield "The remedy has passed on a replay of the op, but the program has not come to that op with it."
        if instead := _error_of_every_later_run(program):
            yield from (f"{_ANOTHER_WAY}: {instead}", _LEFT_BEHIND)
        return
    if missing := progress.not_made_again:
        where = f" at {frames.short(missing.call.own_line)}" if missing.call.own_line else ""
        call = f"{spelled_call(missing.call)}{where}"
        if missing.is_a_test:
            yield f"The program ran to its end, but {missing.call.op} did not pass: it may have been skipped."
            return
        what = (
            "the failing call"
            if program.draft.trace and program.draft.trace.suspect
            else "its last call before the failure"
        )
        yield f"The program ran to its end, but {what} was not made again: {call}."
    elif state == "unverified":
        yield (
            "The failure came once, and did not repeat when the program ran with no change. It is intermittent, or "
            "the first run changed what later ones do. Nothing is known to cure it."
        )
    if state == "unverified":
        yield _PIPE if program.reads_a_pipe else _LEFT_BEHIND
    if state == "intermittent":
        yield "The failure comes and goes, so a pass may be luck. Nothing is known to cure it."
        yield "It takes many runs to tell: try --max-runs 100."
    if (
        state in ("fails", "unverified")
        and not progress.applied
        and (instead := _error_of_every_later_run(program))
    ):
        yield f"{_ANOTHER_WAY}: {instead}"
        yield from [_LEFT_BEHIND] if state == "fails" else []
    elif state == "fails" and progress.other_failures:
        workaround, other = min(progress.other_failures, key=lambda seen: len(seen[0].description))
        yield f"Run {workaround.description}, it failed in another way: {other.message}."
    if state == "fails" and progress.unsolved and program.runs_left < 1:
        yield f"The runs that --max-runs allows are spent. {_MORE_RUNS}"
    if state == "works":
        yield _why_unconfirmed(program, progress)
    if any(not applied.remedy.is_narrowed for applied in progress.applied):
        yield "The workaround was not narrowed down, so part of it may be needless."
    if state == "passes" and progress.passing_run and progress.passing_run.is_traced:
        yield "It ran only under trace, which changes timing and some of torch's paths."


def _error_of_every_later_run(program: TracedProgram) -> str | None:
    """Return the error that kept later runs from the first one's failure, as a stale lock file does."""
    first, *later = (run.failure for run in program.runs)
    last = later[-1] if later else None
    if not (first and last) or same_failure(first, last):
        return None
    return last.message if all(one and not one.call and same_failure(one, last) for one in later) else None


def _why_unconfirmed(program: TracedProgram, progress: FixProgress) -> str:
    if any(run.outcome.fatal for run in program.runs) or program.draft.has_met_a_wedge:
        return (
            "The failure took the machine or its GPU down, so it was not provoked again, and luck is not ruled out."
        )
    if program.runs[-1].was_stopped and program.runs[-1].is_traced:
        return "It was stopped by hand after the failing call had passed. Run the command to see it work untraced."
    if not program.draft.run.settings.confirm:
        return "With --no-confirm the failure was not repeated, so luck is not ruled out."
    if all(applied.remedy.is_confirmed for applied in progress.applied):
        return "It has not run untraced. Run the command to settle that."
    return f"These runs are too few to rule out luck. {_MORE_RUNS}"


def _did_all_its_work(run: JudgedRun) -> bool:
    return run.outcome.passed and (run.failure is None or run.failure.verdict in _SEEN_ONLY_BY_THE_CHECK)


def _speed(program: TracedProgram, progress: FixProgress) -> str:
    """Describe the program's speed with and without the workarounds, if both kinds of run finished."""
    whole = [run for run in program.runs if run.is_traced and _did_all_its_work(run)]
    digests = list(final_case(program, progress.workarounds).files.values())
    without = [run.outcome.seconds for run in whole if not run.case.files]
    with_it = [run.outcome.seconds for run in whole if list(run.case.files.values()) == digests]
    if not (progress.applied and progress.passing_run and without and with_it):
        return ""
    return (
        f"The quickest traced run took {min(with_it):.1f} s with it and {min(without):.1f} s without, "
        "start-up and any compiling included."
    )
