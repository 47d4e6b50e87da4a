"""Replaying an op of a traced program on an environment of its own, until a replay fails as the program did."""

import contextlib
import math
from collections.abc import Iterator

from msgspec.structs import replace

from hangbisect.codegen.kinds import label
from hangbisect.commands.steps.examine import Examination, examine, examine_control
from hangbisect.commands.steps.looping import examine_in_loops, first_loop_of_a_replay
from hangbisect.commands.steps.traced_program import TracedProgram
from hangbisect.diagnosis import recorded_cases
from hangbisect.diagnosis.failure import Failure
from hangbisect.diagnosis.recording import Recording
from hangbisect.execution.case_runner import CaseRunner, connected, ready_runner
from hangbisect.model import messages
from hangbisect.model.call import Call, device_of
from hangbisect.model.case import Case, Loop, sequence
from hangbisect.model.outcome import Judged, Verdict, same_failure
from hangbisect.model.results import CaseResult
from hangbisect.ops.obstacles import obstacle

_MOST_BAD_STEPS = 20
_LONGEST_CYCLE = 64  # the most steps in a looped sequence, whose inputs are all held at once


class Replays:
    def __init__(
        self, program: TracedProgram, runner: CaseRunner, call: Call, recording: Recording, verdict: Verdict
    ) -> None:
        self.runner = runner
        self.shown_by: Examination | None = None  # the replay that failed as the program did, if it is new
        self._draft, self._call, self._recording = program.draft, call, recording
        self._failure = Failure(verdict, call.error or "", call)
        self._passed: list[CaseResult] = []  # the replays that passed, in order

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
            # Drop the step whose op refuses generated inputs.
            steps = [step for step in steps if step != steps[result.step - 1]]
        return False

    def in_any_way(self, *, shrink: bool) -> bool:
        """Replay the op in each way, until one fails as in the program."""
        replays = recorded_cases.replays_of(self._call, self._recording)
        # A sequence that holds the op many times is a loop written out, which is slow to shrink and long to read.
        is_repeated = any(case in replays for case in recorded_cases.leading_up_to(self._call, self._recording))
        later = (
            (self.in_a_loop, self.after_earlier_ops) if is_repeated else (self.after_earlier_ops, self.in_a_loop)
        )
        return any(way(shrink=shrink) for way in (self.alone, *later, self._cycle_in_a_loop))

    def in_a_loop(self, *, shrink: bool) -> bool:
        """Repeat the op, if it has passed alone, and return whether that failed as in the program."""
        alone = [result for result in self._passed if not result.case.steps]
        return bool(alone) and self._fails_in_a_loop(alone[-1], shrink=shrink)

    def _cycle_in_a_loop(self, *, shrink: bool) -> bool:
        sequences = [result for result in self._passed if result.case.steps and self._call.passed_before]
        return bool(sequences) and self._fails_in_a_loop(_last_cycle(sequences[-1]), shrink=shrink)

    def _fails_in_a_loop(self, passed: CaseResult, *, shrink: bool) -> bool:
        failure = self._failure
        may_come_late = failure.verdict in ("hang", "crash") or messages.is_gpu_error(failure.message)
        if not (may_come_late or (self._call.passed_before and failure.verdict == "error")):
            return False
        row, subject = self._draft.next_row, replace(passed, name=f"{passed.name}, in a loop")
        exam = examine_in_loops(self._draft, self.runner, row, subject, self._first_loop(), shrink=shrink)
        return self._shows_the_failure(row, exam)

    def _first_loop(self) -> Loop:
        job, trace = self._draft.run.job, self._draft.trace
        if job.settings.soak:
            return first_loop_of_a_replay(math.inf, math.inf, job.loop_seconds)
        return first_loop_of_a_replay(
            self._call.passed_before or 0, (trace and trace.seconds) or 1, job.loop_seconds
        )

    def _fails(self, name: str, case: Case, *, shrink: bool, assume: bool = False) -> bool:
        draft, row = self._draft, self._draft.next_row
        case = draft.run.journal.case_to_continue(self.runner.connection.index, row) or case
        exam = examine(draft, self.runner, row, name, case, shrink=shrink, assume=assume)
        if draft.row(row).verdict == "pass":
            self._passed.append(draft.row(row))
        return self._shows_the_failure(row, exam)

    def _shows_the_failure(self, row: int, exam: Examination | None) -> bool:
        result = self._draft.row(row)
        if result.finding is None or not self._is_like_the_programs(result):
            return False
        self.shown_by = exam
        return True

    def _is_like_the_programs(self, replayed: Judged) -> bool:
        return same_failure(replayed, self._failure, as_replay=True)


def _last_cycle(passed: CaseResult) -> CaseResult:
    """Return the sequence cut to its last cycle: the steps after the previous occurrence of its final step.

    An occurrence directly before the final step is ignored. At most `_LONGEST_CYCLE` steps are kept.
    """
    *earlier, last = passed.case.steps
    begin = max((index + 1 for index, step in enumerate(earlier[:-1]) if step == last), default=0)
    steps = passed.case.steps[begin:][-_LONGEST_CYCLE:]
    return replace(passed, name=f"the last {len(steps)} ops", case=replace(passed.case, steps=steps))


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
        run.check_budget()  # before running its control
    with (
        connected(run, index, environment) as connection,
        ready_runner(connection, first, device, has_met_a_wedge=draft.has_met_a_wedge) as runner,
    ):
        draft.machine = replace(runner.machine, flags=runner.machine.flags | runner.starting(first).env)
        yield Replays(program, runner, call, recording, verdict)
