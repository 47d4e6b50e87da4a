"""A program under the tracer, for `trace` and `fix`: each of its runs, summed up in the draft."""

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
from hangbisect.execution.program_runner import ProgramRun, ProgramRunner, inherited_streams
from hangbisect.model.case import Case
from hangbisect.model.machine import Machine
from hangbisect.model.outcome import Outcome
from hangbisect.model.results import Stall, Trace, to_json
from hangbisect.model.settings import Environment
from hangbisect.readers import toml_list
from hangbisect.store import folder
from hangbisect.store.trace_records import read_trace
from hangbisect.under_test.common.protocol import Snapshot

_STANDING = "stall.json"


@dataclass(frozen=True)
class Traced:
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


class TracedProgram:
    def __init__(
        self, draft: ResultDraft, environment: Environment, runner: CaseRunner, streams: list[int]
    ) -> None:
        self.draft, self.environment, self.runner = draft, environment, runner
        self._programs = ProgramRunner(runner, streams, draft.path, self._on_standing)
        self._replay_environments = 0

    @property
    def runs(self) -> int:
        return len(self._programs.runs)

    def case(self, command: Sequence[str]) -> Case:
        return self.runner.starting(_program_case(command))

    def next_replay_environment(self) -> int:
        """Replays run under the program's own Python, so the journal has them as another environment."""
        self._replay_environments += 1
        return self.runner.connection.index + self._replay_environments * len(self.draft.run.job.environments)

    def run(self, case: Case, announcement: str = "") -> Traced:
        done = self._programs.run(case, announcement)
        self.draft.count({done.probe: done.outcome})
        recording, outcome = read_trace(done.folder, done.outcome)
        summary = judge_program(self.draft.run.job.program, recording, outcome, _last_standing(done.folder))
        return Traced(case, done, recording, summary)

    def show(self, traced: Traced) -> None:
        """Make this run the draft's trace, with its shape list."""
        entries, shapes = recorded_cases.distinct_entries(traced.recording), self.draft.path / "shapes.toml"
        folder.write(shapes, toml_list.render(entries, "The distinct cases of a traced program."))
        self.draft.trace = replace(traced.judged.trace, shapes=str(shapes), distinct_cases=len(entries))
        self.draft.machine = _as_the_program_has_it(self.draft.machine, traced.recording)
        self.draft.save_progress()

    def amend(self, *notes: str, **fields: object) -> None:
        trace = self.draft.trace
        assert trace is not None
        self.draft.trace = replace(trace, notes=(*trace.notes, *notes), **fields)

    def _on_standing(self, record: Path, snapshot: Snapshot, files: Mapping[str, bytes]) -> None:
        run, recording = self.draft.run, read_files(files)
        stall = diagnose(snapshot, recording)
        folder.write(record / _STANDING, to_json(stall))
        self.draft.trace = Trace(
            program=run.job.program, verdict=None, stall=stall, ranks=rank_table.rows(recording)
        )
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
    """Until an op is replayed, the facts are those of the supervisor's Python, which may have another torch."""
    facts = recording.program.facts
    if facts.get("torch") in (None, machine.torch):
        return machine
    theirs = {name: facts.get(name) for name in ("python", "torch", "torch_git", "rocm", "rocm_release", "cuda")}
    return replace(machine, **theirs, packages={}, rocblas_targets=(), installation=None)


def _program_case(command: Sequence[str]) -> Case:
    return user_code.user_case(user_code.RUN, {}, {}, command=list(command))


def _last_standing(record: Path) -> Stall | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((record / _STANDING).read_bytes(), type=Stall)
    return None


@contextlib.contextmanager
def traced_program(draft: ResultDraft, index: int, environment: Environment) -> Iterator[TracedProgram]:
    run = draft.run
    draft.trace = Trace(program=run.job.program, verdict=None)
    # Outside `versions`, --python is for the replays, and the command says which Python it wants.
    own = environment if run.job.compare or environment.launcher else Environment()
    with (
        inherited_streams(run, environment) as streams,
        connected(run, index, own, streams) as connection,
        run.gpu_locks.hold(connection.placement),
        ready_runner(connection, _program_case(run.job.program), run.settings.device) as runner,
    ):
        draft.machine = runner.machine
        yield TracedProgram(draft, environment, runner, streams)
