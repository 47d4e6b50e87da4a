"""Replaying an op of a traced program on an environment of its own, until a replay fails as the program did."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from hangbisect.codegen.kinds import label
from hangbisect.commands.steps.examine import Examination, examine, examine_control
from hangbisect.commands.steps.traced_program import TracedProgram
from hangbisect.diagnosis import recorded_cases
from hangbisect.diagnosis.recording import Recording
from hangbisect.execution.case_runner import CaseRunner, connected, ready_runner
from hangbisect.model.call import Call, device_of
from hangbisect.model.case import Case, sequence
from hangbisect.model.outcome import Verdict
from hangbisect.ops.obstacles import obstacle
from hangbisect.store.journal import read_records
from hangbisect.store.records import Start

_MOST_BAD_STEPS = 20
# One fault is an exception in one process and an abort in another, and a hang that got more time is `slow`.
_ALIKE: tuple[set[Verdict], ...] = ({"error", "crash", "unsupported"}, {"hang", "slow"}, {"wrong"})


class Replays:
    def __init__(
        self, program: TracedProgram, runner: CaseRunner, call: Call, recording: Recording, verdict: Verdict
    ) -> None:
        self.runner = runner
        self.shown_by: Examination | None = None  # the replay that failed as the program did, if it is new
        self._draft, self._call, self._recording, self._verdict = program.draft, call, recording, verdict

    def alone(self, *, shrink: bool) -> bool:
        if self.runner.failed_control:
            examine_control(self._draft, self.runner, self.runner.failed_control, [], shrink=shrink)
            return self._is_alike(self.runner.failed_control.outcome.verdict)
        assume = self._draft.run.settings.assume_hangs
        return any(
            self._fails(label(case), case, shrink=shrink, assume=assume)
            for case in recorded_cases.replays_of(self._call, self._recording)
        )

    def after_earlier_ops(self, *, shrink: bool) -> bool:
        call, recording = self._call, self._recording
        before = [
            case
            for case in recorded_cases.leading_up_to(call, recording)
            if not obstacle(case, self.runner.machine)
        ]
        steps = [*before, recorded_cases.replays_of(call, recording)[0]]
        for _ in range(0 if self.runner.failed_control else _MOST_BAD_STEPS):
            if len(steps) < 2:
                break
            row = self._draft.next_row
            together = recorded_cases.as_in_the_program(sequence(steps), call, recording)
            if self._fails(f"the last {len(steps)} ops", together, shrink=shrink):
                return True
            result = self._draft.row(row)
            if result.verdict != "unsupported" or not result.step or result.step == len(steps):
                break
            # That op does not take made-up inputs.
            steps = [step for step in steps if step != steps[result.step - 1]]
        return False

    def _fails(self, name: str, case: Case, *, shrink: bool, assume: bool = False) -> bool:
        draft, row = self._draft, self._draft.next_row
        case = self._as_it_began(row) or case
        exam = examine(draft, self.runner, row, name, case, shrink=shrink, assume=assume)
        result = draft.row(row)
        if result.finding is None or not self._is_alike(result.verdict):
            return False
        self.shown_by = exam
        return True

    def _as_it_began(self, row: int) -> Case | None:
        """hangbisect 0.1.0 made other cases of a call, and one of them may have taken the machine down."""
        run, place = self._draft.run, (self.runner.connection.index, row)
        if run.journal.history.first_format != 1 or run.settings.assume_hangs:
            return None
        records = (record for record, _ in read_records(run.folder))
        starts = (record for record in records if isinstance(record, Start) and record.script is None)
        return next((start.case for start in starts if (start.environment, start.entry) == place), None)

    def _is_alike(self, verdict: Verdict | None) -> bool:
        return any({verdict, self._verdict} <= alike for alike in _ALIKE)


@contextlib.contextmanager
def replays(program: TracedProgram, call: Call, recording: Recording, verdict: Verdict) -> Iterator[Replays]:
    """`call` has to have a replay. The program's own environment holds the GPU meanwhile."""
    draft, run = program.draft, program.draft.run
    environment = replace(program.environment, python=program.environment.python or recording.program.python)
    first, device = recorded_cases.replays_of(call, recording)[0], run.settings.device or device_of(call)
    index = program.next_replay_environment()
    if run.journal.history.facts(index) is None:
        run.check_budget()  # before its control
    with (
        connected(run, index, environment) as connection,
        ready_runner(connection, first, device, has_met_a_wedge=draft.has_met_a_wedge) as runner,
    ):
        draft.machine = replace(runner.machine, flags=runner.machine.flags | runner.starting(first).env)
        yield Replays(program, runner, call, recording, verdict)
