"""Replaying an op of a traced program on an environment of its own, until a replay fails as the program did."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from hangbisect.codegen.kinds import label
from hangbisect.commands.steps.examine import Examination, examine, examine_control
from hangbisect.commands.steps.traced_program import TracedProgram
from hangbisect.diagnosis import recorded_cases
from hangbisect.diagnosis.failure import Failure
from hangbisect.diagnosis.recording import Recording
from hangbisect.execution.case_runner import CaseRunner, connected, ready_runner
from hangbisect.model.call import Call, device_of
from hangbisect.model.case import Case, sequence
from hangbisect.model.outcome import Judged, Verdict, same_failure
from hangbisect.ops.obstacles import obstacle

_MOST_BAD_STEPS = 20


class Replays:
    def __init__(
        self, program: TracedProgram, runner: CaseRunner, call: Call, recording: Recording, verdict: Verdict
    ) -> None:
        self.runner = runner
        self.shown_by: Examination | None = None  # the replay that failed as the program did, if it is new
        self._draft, self._call, self._recording = program.draft, call, recording
        self._failure = Failure(verdict, call.error or "", call)

    def alone(self, *, shrink: bool) -> bool:
        """Replay the op by itself, and return whether it failed as in the program."""
        if self.runner.failed_control:
            examine_control(self._draft, self.runner, self.runner.failed_control, [], shrink=shrink)
            return self._is_like_the_programs(self.runner.failed_control.outcome)
        assume = self._draft.run.settings.assume_hangs
        return any(
            self._fails(label(case), case, shrink=shrink, assume=assume)
            for case in recorded_cases.replays_of(self._call, self._recording)
        )

    def after_earlier_ops(self, *, shrink: bool) -> bool:
        """Replay the op after those that came before it, and return whether it failed as in the program."""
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
        case = draft.run.journal.case_to_continue(self.runner.connection.index, row) or case
        exam = examine(draft, self.runner, row, name, case, shrink=shrink, assume=assume)
        result = draft.row(row)
        if result.finding is None or not self._is_like_the_programs(result):
            return False
        self.shown_by = exam
        return True

    def _is_like_the_programs(self, replayed: Judged) -> bool:
        return same_failure(replayed, self._failure, as_replay=True)


@contextlib.contextmanager
def replays(program: TracedProgram, call: Call, recording: Recording, verdict: Verdict) -> Iterator[Replays]:
    """Connect to the program's own Python, to replay `call`, which must have a replay.

    No GPU lock is taken, since the program's environment still holds it.
    """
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
