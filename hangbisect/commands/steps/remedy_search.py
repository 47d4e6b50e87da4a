"""Handing a program's failure to the search: on a replay of its op, or on the program itself."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from hangbisect.commands.steps.examine import space_on
from hangbisect.commands.steps.op_workarounds import workaround_for
from hangbisect.commands.steps.program_probe import ProgramProbe
from hangbisect.commands.steps.replay import replays
from hangbisect.commands.steps.saved_data import replay_on_saved_inputs
from hangbisect.commands.steps.traced_program import JudgedRun, TracedProgram
from hangbisect.diagnosis.program_verdict import Failure
from hangbisect.execution.cache import CachedProbe
from hangbisect.model import messages
from hangbisect.model.call import Call, device_of
from hangbisect.model.case import Change
from hangbisect.model.machine import Machine
from hangbisect.model.workaround import Workaround
from hangbisect.remedies.for_a_program import Symptoms, groups_for, is_risky
from hangbisect.remedies.for_an_op import case_to_work_on, for_a_replay
from hangbisect.remedies.methods import SIMPLER_OPS
from hangbisect.remedies.overflow import overflow_workaround
from hangbisect.search.conclusion import RemedyResult
from hangbisect.search.cures import one_value_each
from hangbisect.search.luck import Tally
from hangbisect.search.search import Search
from hangbisect.search.space import Effort, Space, effort_for_a_program
from hangbisect.search.trials import Group
from hangbisect.search.workarounds import WorkaroundSearch


@dataclass(frozen=True)
class ReplayResult:
    """The result of searching a replay that failed as the program did."""

    programs_mistake: bool = False  # such as an index out of range
    workaround: Workaround | None = None
    remedy: RemedyResult | None = None
    finding: Hashable = None  # its key in the draft


def search_a_replay(
    program: TracedProgram, run: JudgedRun, call: Call, failure: Failure, keep_untried: Callable[[Workaround], None]
) -> ReplayResult | None:
    """Replay the call, and find a workaround for it. Return None if no replay fails. Nothing is shrunk.

    If the search is stopped, `keep_untried` gets the workaround that had passed by then.
    """
    draft, settings = program.draft, program.draft.run.settings
    with replays(program, call, run.recording, failure.verdict) as replay:
        if replay.alone(shrink=False) or replay.in_a_loop(shrink=False):
            if replay.runner.failed_control:
                return None
            failing = draft.row(draft.next_row - 1).case
        elif (
            settings.save_inputs
            and program.runs_left > 1
            and (saved := replay_on_saved_inputs(program, run, replay.runner))
        ):
            if saved.programs_mistake:
                return ReplayResult(programs_mistake=True)
            failing = saved.start
        else:
            return None
        machine, start = replay.runner.machine, case_to_work_on(replace(failing, loop=None))
        replay.runner.expect_workarounds(start)
        probe, space = CachedProbe(replay.runner, None), space_on(replay.runner, draft, start)
        effort = Effort(
            probe.hang_cost, tries=settings.tries, confirm=settings.confirm, loop_seconds=draft.run.job.loop_seconds
        )
        remedies, on_gpu = space.remedies + space.last_resorts, machine.backend != "cpu"

        def candidates(search: WorkaroundSearch) -> Iterator[Group]:
            groups = for_a_replay(start, remedies, on_gpu, search, is_wrong=failure.verdict == "wrong")
            return (_that_hide_nothing(group, failure) for group in groups)

        search = Search(replace(start, loop=failing.loop), space, probe, effort, enter_stage=draft.run.meter.enter)
        try:
            remedy = search.find_workaround(candidates)
        except BaseException:
            if change := search.remedy_result().change:
                keep_untried(workaround_for(start, change))
            raise
        finally:
            draft.count(probe.served)
    key = replay.shown_by and replay.shown_by.key
    if remedy.late and (finding := draft.finding(key)):
        draft.set_finding(key, replace(finding, late=remedy.late))
    if remedy.short and (finding := draft.finding(key)) and replace(finding.smallest, loop=None) == start:
        short_script = replay.runner.script(remedy.short).short
        draft.set_finding(key, replace(finding, short_script=short_script, confirmed=True, skipped=()))
    workaround = workaround_for(start, remedy.change) if remedy.change else None
    return ReplayResult(False, workaround, remedy, key)


def _that_hide_nothing(group: Group, failure: Failure) -> Group:
    """Return the group without simpler ops, if the error may be a check of the op's inputs: they would skip it."""
    if failure.verdict != "error" or not messages.may_be_a_check_of_inputs(failure.message):
        return group
    return [change for change in group if all(patch.name != SIMPLER_OPS for patch in change.patches)]


def search_of_the_program(program: TracedProgram, probe: ProgramProbe, earlier: Tally) -> Search:
    """Return a search for remedies that starts from the program's failed run.

    `earlier` counts its replayed op's runs.
    """
    settings = program.draft.run.settings
    space = Space(apply=probe.apply, is_risky=is_risky)
    effort = effort_for_a_program(probe.runs_left, confirm=settings.confirm, earlier=earlier)
    if _does_no_harm(probe.failures[0]):  # so a group is halved, instead of losing one remedy per run
        effort = dataclasses.replace(effort, hang_cost=lambda: 1)
    return Search(probe.last.case, space, probe, effort)


def _does_no_harm(failure: Failure) -> bool:
    """Whether a run that fails in this way costs no more than one that passes."""
    is_an_exception = failure.verdict == "error" and not messages.is_gpu_error(failure.message)
    return is_an_exception or failure.verdict in ("wrong", "nan", "overflow")


def remedies_for_the_program(
    program: TracedProgram, probe: ProgramProbe, no_help: Sequence[Change], search: WorkaroundSearch
) -> Iterator[Group]:
    """Yield the groups to try.

    A group that gets the program as far as a later failure is kept in all that follow, which leave its
    flags and switches alone.
    """
    kept: Group = []
    went_down = probe.last.outcome.fatal
    while True:
        failure = probe.failures[-1]
        groups = _groups(program, probe.last, failure)
        if went_down:  # each group that does not help may take the machine down again
            groups[:3] = [one_value_each(list(itertools.chain(*groups[:3])))]
        for group in groups:
            held = {name for remedy in kept for name in (*remedy.env, *remedy.switches)}
            untried = (remedy for remedy in group if remedy not in (*kept, *no_help))
            if new := [remedy for remedy in untried if held.isdisjoint((*remedy.env, *remedy.switches))]:
                yield [*kept, *new]
                if probe.failures[-1] is not failure:
                    kept += new
                    break
        else:
            return


def _groups(program: TracedProgram, run: JudgedRun, failure: Failure) -> list[Group]:
    recording, settings = run.recording, program.draft.run.settings
    flags = recording.program.flags or run.case.env
    machine, hangs = _machine_of(program, run), failure.verdict == "hang"
    groups = groups_for(Symptoms(failure.call, recording.cases, flags, machine, hangs), settings)
    if failure.call and failure.verdict == "overflow":
        return [[overflow_workaround(failure.call).change], *groups]
    return [_that_hide_nothing(group, failure) for group in groups]


def _machine_of(program: TracedProgram, run: JudgedRun) -> Machine:
    """Return the machine's facts, with the device that the program used."""
    if program.draft.machine.gpu:
        return program.draft.machine
    devices = {device_of(call) for call in run.recording.cases}
    used = "cuda:0" if any(device.startswith("cuda") for device in devices) else "cpu"
    machine = program.runner.machine
    return replace(machine, device=program.draft.run.settings.device or (used if devices else machine.device))
