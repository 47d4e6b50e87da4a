"""`fix`: trace the program, have the search work around what fails, and run it again, until it succeeds."""

import functools
from collections.abc import Hashable

from msgspec.structs import replace

from hangbisect.commands import trace
from hangbisect.commands.steps.draft import ResultDraft
from hangbisect.commands.steps.fix_summary import AppliedWorkaround, FixProgress, summarise
from hangbisect.commands.steps.program_probe import CallNotMadeAgain, ProgramProbe
from hangbisect.commands.steps.remedy_search import (
    ReplayResult,
    remedies_for_the_program,
    search_a_replay,
    search_of_the_program,
)
from hangbisect.commands.steps.traced_program import JudgedRun, TracedProgram, traced_program
from hangbisect.commands.steps.workaround_command import final_case, write_result_file
from hangbisect.diagnosis import recorded_cases
from hangbisect.diagnosis.program_verdict import Failure
from hangbisect.model import messages
from hangbisect.model.outcome import same_failure
from hangbisect.model.results import Fix
from hangbisect.model.settings import Environment
from hangbisect.model.workaround import Workaround
from hangbisect.remedies.fast_paths import is_cured_only_in_a_program
from hangbisect.remedies.for_compiled_code import is_compiled_work
from hangbisect.remedies.overflow import overflow_workaround
from hangbisect.search.luck import Tally
from hangbisect.search.workarounds import Candidates

_WHY_NOTHING_IS_TRIED = {
    "oom": "It ran out of memory, which no workaround of ours cures.",
    "slow": "It is not known to be stuck, so nothing was tried. Give it a larger --timeout.",
}
_ITS_OWN_MISTAKE = "That is the program's own mistake, so nothing was tried."


def fix(draft: ResultDraft, index: int, environment: Environment) -> None:
    draft.run.observer.note("fix runs the program more than once, so a file that it writes may be written again.")
    draft.fix = Fix(False, None, 0, ())
    with traced_program(draft, index, environment) as program:
        if program.reads_a_pipe:
            draft.run.observer.note(
                "Its stdin is a pipe, which only the first run can read: use a file if it does."
            )
        progress = FixProgress()
        try:
            _until_it_ends_well(program, progress)
        except CallNotMadeAgain as missing:
            progress.not_made_again = missing
        finally:
            _write_the_workarounds(program, progress)
            draft.fix = summarise(program, progress)


def _until_it_ends_well(program: TracedProgram, progress: FixProgress) -> None:
    first = program.run(program.case(program.draft.run.job.program))
    program.show(first)
    trace.require_a_telling_run(program, first)
    program.end_if_stopped(first)
    run: JudgedRun | None = first
    while run:
        progress.passing_run = None if run.failure else run
        if run.failure:
            run = _work_around(program, progress, run, run.failure)
            continue
        _show_what_was_checked(program, run)
        # The tracer changes timing and some of torch's paths, so the printed command itself is run last, untraced.
        last = final_case(program, progress.workarounds)
        if run.case == last or run.was_stopped or program.runs_left < 1:
            return
        run = program.run(last, "untraced, as you would run it")
        program.end_if_stopped(run)


def _show_what_was_checked(program: TracedProgram, passed: JudgedRun) -> None:
    """Put this run's `--check` coverage in the result, since a run that failed checked nothing past its failure."""
    checked, shown = passed.judged.trace.checked, program.draft.trace
    if checked and shown:
        program.amend(checked=replace(checked, fits=shown.checked.fits if shown.checked else ()))


def _work_around(
    program: TracedProgram, progress: FixProgress, run: JudgedRun, failure: Failure
) -> JudgedRun | None:
    """Find a workaround for this failure. Return the program's run with it, or None if there is none."""
    program.show(run)
    if not run.is_traced:
        progress.fails_only_untraced = True
        progress.failure_came_back = any(
            same_failure(one.failure, failure, as_replay=True) for one in progress.applied
        )
    # A workaround that keeps results in a wider dtype may itself cause a dtype mismatch.
    is_its_own = failure.is_programs_mistake and not progress.applied
    if reason := _ITS_OWN_MISTAKE if is_its_own else _why_nothing_is_tried(failure):
        progress.why_not_tried = reason
        return None
    replayed = _replay(program, progress, run, failure)
    if replayed and replayed.programs_mistake:
        progress.why_not_tried = _ITS_OWN_MISTAKE
        return None
    on_the_replay = replayed.remedy if replayed else None
    if replayed and replayed.workaround and on_the_replay:
        subject, groups = replayed.workaround.subject, [[replayed.workaround.change]]
        probe = ProgramProbe(program, progress.workarounds, run, subject, passes_if_it_gets_further=True)
        if _search(program, progress, probe, lambda _: groups, on_the_replay.tally, replayed.finding):
            return probe.pass_with(replayed.workaround.change)
        if probe.was_cut_short or probe.last is run:  # or no run was left for it
            progress.untried.append(replayed.workaround)
            return None
        if progress.unsolved and (progress.unsolved.is_intermittent or progress.unsolved.has_gone):
            return None
    no_help = on_the_replay.no_help if on_the_replay else ()
    progress.no_help += no_help
    progress.on_replays = on_the_replay.tally if on_the_replay else Tally()
    probe = ProgramProbe(program, progress.workarounds, run, _subject_of(failure), passes_if_it_gets_further=False)
    if _search(
        program, progress, probe, functools.partial(remedies_for_the_program, program, probe, no_help), Tally()
    ):
        return probe.pass_with(progress.workarounds[-1].change)
    if replayed and replayed.workaround and probe.was_cut_short:
        progress.untried.append(replayed.workaround)
    return None


def _why_nothing_is_tried(failure: Failure) -> str | None:
    may_be_cured = messages.a_flag_may_cure(failure.message) or messages.FROM_THE_COMPILER.search(failure.message)
    if failure.verdict == "unsupported" and not may_be_cured:
        return "This environment does not support what the program asks of it."
    if messages.NO_INPUT.search(failure.message):
        return "No remedy bears on its input, so nothing was tried."
    return _WHY_NOTHING_IS_TRIED.get(failure.verdict)


def _replay(program: TracedProgram, progress: FixProgress, run: JudgedRun, failure: Failure) -> ReplayResult | None:
    call = failure.call
    # A replay of what took the machine down would take it down again.
    if call is None or run.outcome.fatal or not trace.worth_replaying(failure.verdict, failure.message):
        return None
    if is_cured_only_in_a_program(call, failure.verdict) or not recorded_cases.replays_of(call, run.recording):
        return None
    trace.announce(program, call)
    replayed = search_a_replay(program, run, call, failure, progress.untried.append)
    program.amend(reproduced=replayed is not None)
    return replayed


def _search(
    program: TracedProgram,
    progress: FixProgress,
    probe: ProgramProbe,
    candidates: Candidates,
    earlier: Tally,
    finding: Hashable = None,
) -> bool:
    """Try the candidates on the program, and return whether one worked.

    What was found is recorded even on an error.
    """
    search = search_of_the_program(program, probe, earlier)
    try:
        search.find_workaround(candidates)
    finally:
        remedy = search.remedy_result()
        progress.no_help += remedy.no_help
        progress.other_failures = probe.other_failures
        progress.unsolved = None if remedy.change else remedy
        if remedy.change:
            workaround = Workaround(probe.subject, remedy.change)
            progress.applied.append(AppliedWorkaround(workaround, probe.failures[0], remedy, earlier, finding))
            run = probe.pass_with(remedy.change)
            progress.passing_run = None if run.failure else run
    return remedy.change is not None


def _subject_of(failure: Failure) -> str:
    if failure.call and failure.verdict == "overflow":
        return overflow_workaround(failure.call).subject
    what = {"wrong": "wrong values", "nan": "a NaN", "error": "an error", "unsupported": "an error"}
    where = failure.call.op if failure.call else "the program"
    if failure.call and failure.call.region and is_compiled_work(failure.call):
        where = f"the compiled {failure.call.region.function}"
    return f"{what.get(failure.verdict, f'a {failure.verdict}')} in {where}"


def _write_the_workarounds(program: TracedProgram, progress: FixProgress) -> None:
    """Write the workarounds that the result reports to workaround.py, in place of the last one that was tested."""
    draft = program.draft
    path = write_result_file(program, progress.workarounds_to_show)
    for applied in progress.applied:
        if finding := draft.finding(applied.finding):
            description = applied.workaround.description
            draft.set_finding(applied.finding, replace(finding, workaround=path, workaround_words=description))
