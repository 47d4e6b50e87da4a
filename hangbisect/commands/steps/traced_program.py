"""The user's program, for `trace` and `fix`: running it, and putting a run's verdict in the draft."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hangbisect.codegen import user_code
from hangbisect.commands.steps.draft import ResultDraft
from hangbisect.diagnosis import rank_table, recorded_cases
from hangbisect.diagnosis.program_verdict import Failure, ProgramVerdict, judge_program
from hangbisect.diagnosis.recording import Recording, read_files
from hangbisect.diagnosis.stall import diagnose
from hangbisect.execution.case_runner import CaseRunner, connected, ready_runner
from hangbisect.execution.program_runner import ProgramRun, ProgramRunner
from hangbisect.model.case import Case
from hangbisect.model.errors import Interrupted
from hangbisect.model.machine import Machine
from hangbisect.model.outcome import Outcome, without_numbers
from hangbisect.model.results import Stall, Trace, to_json
from hangbisect.model.settings import Environment
from hangbisect.readers import toml_list
from hangbisect.report.formatting import counted
from hangbisect.store import folder
from hangbisect.store.records import Void
from hangbisect.store.trace_records import read_trace
from hangbisect.under_test.common.protocol import Snapshot
from hangbisect.under_test.os import starting

_STALL_FILE = "stall.json"
_NOT_TRACED = (
    "No import of torch was seen, so no op was traced. A Python cannot be traced if it is started with -I, -E "
    "or -S, or by a script that replaces PYTHONPATH and does not add to it."
)
_ABOUT_EMBEDDED_PYTHONS = "An embedded one needs `import site` in its ._pth file, and a folder beside the script."


@dataclass(frozen=True)
class JudgedRun:
    """One run of the program, with what it recorded and its verdict."""

    case: Case
    run: ProgramRun
    recording: Recording
    judged: ProgramVerdict

    @property
    def outcome(self) -> Outcome:
        return self.run.outcome

    @property
    def failure(self) -> Failure | None:
        return self.judged.failure

    @property
    def is_traced(self) -> bool:
        return not self.case.params.get("untraced")

    @property
    def was_stopped(self) -> bool:
        """Whether the user ended this run, which is the only way that a server ends."""
        return self.outcome.stopped_for == "user"


class TracedProgram:
    def __init__(
        self, draft: ResultDraft, environment: Environment, runner: CaseRunner, streams: list[int]
    ) -> None:
        self.draft, self.environment, self.runner = draft, environment, runner
        self.runs: list[JudgedRun] = []
        self._programs = ProgramRunner(runner, streams, draft.path, self._on_status)
        self._replay_environments = 0

    @property
    def runs_left(self) -> int:
        return self.draft.run.settings.max_runs - len(self.runs)

    @property
    def times_run(self) -> int:
        return max(len(self.runs), len(self._programs.finished_runs))  # a run that showed nothing is not journalled

    @property
    def reads_a_pipe(self) -> bool:
        return self._programs.reads_a_pipe

    def case(self, command: Sequence[str], **params: object) -> Case:
        return self.runner.starting(_program_case(command, **params))

    def next_replay_environment(self) -> int:
        """Return a new environment number for the journal, since replays run in an environment of their own."""
        self._replay_environments += 1
        return self.runner.connection.index + self._replay_environments * len(self.draft.run.job.environments)

    def run(self, case: Case, purpose: str = "under trace") -> JudgedRun:
        """Run the program and judge it. `purpose` tells the user why it runs."""
        failures = self.draft.run.journal.history.failures
        spent = f" ({counted(failures, 'failure')} so far)" if failures else ""
        done = self._programs.run(case, f"Run {self.times_run + 1} of the program: {purpose}{spent}.")
        recording, outcome = read_trace(done.folder, done.outcome)
        if case.params.get("untraced") and self._has_failed_with(outcome.printed_error):
            outcome = replace(outcome, printed_failure=("error", outcome.printed_error))  # as behind `tee`
        summary = judge_program(self.draft.run.job.program, recording, outcome, _last_stall(done.folder))
        # A run may fail although it exits with 0, as with wrong values.
        verdict = summary.failure.verdict if summary.failure else done.outcome.verdict
        self.draft.count({done.probe: replace(done.outcome, verdict=verdict)})
        self.runs.append(JudgedRun(case, done, recording, summary))
        return self.runs[-1]

    def _has_failed_with(self, error: str) -> bool:
        """Return whether an earlier run has shown that this exception is a failure of the program."""
        failures = (without_numbers(run.failure.message) for run in self.runs if run.failure)
        return bool(error) and any(without_numbers(error) in failure for failure in failures)

    def end_if_stopped(self, run: JudgedRun) -> None:
        """Raise Interrupted if the user asked hangbisect to stop, and did not just end a server that had failed."""
        if run.was_stopped and run.judged.trace.verdict is None:
            if run.judged.in_flight:
                self.show(run)
            self.draft.run.journal.append(Void(run.run.probe, "stopped before it showed anything"))
            raise Interrupted("the program was stopped before it had shown whether it works")
        if run.judged.survived:
            self.draft.run.stop.leave_ctrl_c_to_the_program()
        self.draft.run.stop.check()

    def show(self, traced: JudgedRun) -> None:
        """Make this run the draft's trace, with its shape list."""
        entries, shapes = recorded_cases.distinct_entries(traced.recording), self.draft.path / "shapes.toml"
        folder.write(shapes, toml_list.render(entries, "The distinct cases of a traced program."))
        self.draft.trace = replace(traced.judged.trace, shapes=str(shapes), distinct_cases=len(entries))
        self.draft.machine = _as_the_program_has_it(self.draft.machine, traced.recording)
        self.amend(*self.why_not_traced(traced))
        if traced.is_traced and not traced.case.files:  # a run with files is under a workaround of this `fix`
            self.draft.machine = replace(self.draft.machine, workarounds=traced.recording.program.workarounds)
        self.draft.save_progress()

    def why_not_traced(self, run: JudgedRun) -> list[str]:
        """Return what may have kept the tracer out, if it saw no torch in this run."""
        if not run.is_traced or run.recording.rings or run.recording.program.facts:
            return []
        return [_NOT_TRACED, _ABOUT_EMBEDDED_PYTHONS] if self.draft.machine.is_windows else [_NOT_TRACED]

    def amend(self, *notes: str, **fields: object) -> None:
        trace = self.draft.trace
        assert trace is not None
        self.draft.trace = replace(trace, notes=(*trace.notes, *notes), **fields)

    def _on_status(self, record: Path, snapshot: Snapshot, files: Mapping[str, bytes]) -> None:
        run, recording = self.draft.run, read_files(files)
        stall = diagnose(snapshot, recording)
        folder.write(record / _STALL_FILE, to_json(stall))
        if not self.runs:  # a silence in a later run must not replace the failure that the result is about
            ranks = rank_table.rows(recording)
            self.draft.trace = Trace(program=run.job.program, verdict=None, stall=stall, ranks=ranks)
            self.draft.machine = _as_the_program_has_it(self.draft.machine, recording)
        self.draft.save("running")
        if run.stop.is_set():
            run.observer.note(f"At that moment, {stall.summary}.")
        else:
            ways = "It goes on: Ctrl-C ends it with a diagnosis, as --stall-after would."
            run.note_once(
                f"No op has ended for {stall.silent_for:.0f} s: {stall.summary}.\n{ways}",
                topic=f"silence at {stall.line}",
            )


def _as_the_program_has_it(machine: Machine, recording: Recording) -> Machine:
    """Return the machine with the program's own Python, torch, ROCm and CUDA versions, if its torch differs."""
    facts = recording.program.facts
    if facts.get("torch") in (None, machine.torch):
        return machine
    theirs = {name: facts.get(name) for name in ("python", "torch", "torch_git", "rocm", "rocm_release", "cuda")}
    return replace(machine, **theirs, packages={}, rocblas_targets=(), installation=None)


def _program_case(command: Sequence[str], **params: object) -> Case:
    return user_code.user_case(user_code.RUN, {}, {}, command=list(command), **params)


def _last_stall(record: Path) -> Stall | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((record / _STALL_FILE).read_bytes(), type=Stall)
    return None


@contextlib.contextmanager
def traced_program(draft: ResultDraft, index: int, environment: Environment) -> Iterator[TracedProgram]:
    run = draft.run
    draft.trace = Trace(program=run.job.program, verdict=None)
    # Outside `versions`, --python is for the replays, and the command says which Python it wants.
    own = environment if run.job.compare or environment.launcher else Environment()
    with (
        starting.shared_streams(() if environment.launcher else (0, run.observer.program_stdout)) as streams,
        connected(run, index, own, streams) as connection,
        run.gpu_locks.hold(connection.placement),
        ready_runner(connection, _program_case(run.job.program), run.settings.device) as runner,
    ):
        draft.machine = runner.machine
        yield TracedProgram(draft, environment, runner, streams)
