"""Running a program, traced or not, in one environment, on the user's own terminal."""

import contextlib
import os
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hangbisect.execution.case_runner import CaseRunner
from hangbisect.execution.case_verdict import Expectation, judge
from hangbisect.execution.connection import CHUNK_BYTES, Attempt
from hangbisect.execution.link import LinkLost
from hangbisect.execution.script_runner import more_time
from hangbisect.model import switches
from hangbisect.model.case import Case
from hangbisect.model.errors import Untestable, Wedged
from hangbisect.model.outcome import Outcome
from hangbisect.store import folder
from hangbisect.under_test.common import protocol

_GRACE_AFTER_TERMINATION = 10.0
_TIMES_A_TRACED_RUN = 3

# Gets the recording's folder, a snapshot, and the files.
OnStatus = Callable[[Path, protocol.Snapshot, Mapping[str, bytes]], None]


@dataclass(frozen=True)
class ProgramRun:
    probe: int
    outcome: Outcome
    folder: Path  # where the tracer recorded it


def input_bytes() -> int:
    """Return the size of our stdin if it is a file, and otherwise 0."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := os.fstat(0)).st_mode):
            return status.st_size
    return 0


class ProgramRunner:
    """Runs a program, unless the journal has a run of it that has not been returned yet."""

    def __init__(self, runner: CaseRunner, streams: list[int], path: Path, on_status: OnStatus) -> None:
        self._runner, self._run, self._connection = runner, runner.run, runner.connection
        self._streams, self._path, self._on_status = streams, path, on_status
        self._served: list[ProgramRun] = []
        stdin_mode = os.fstat(0).st_mode if streams else 0
        self.reads_a_pipe = stat.S_ISFIFO(stdin_mode)
        self._input_starts_at = os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(stdin_mode) else None

    def run(self, case: Case, announcement: str = "") -> ProgramRun:
        """Return a run of the case. Its params may have `save`, `watched` and `untraced`, for the tracer."""
        if self._recorded(case) is None:
            self._runner.health.require()  # this may find that the program took the machine down
        if self._recorded(case) is None:
            self._run.check_budget()
            self._require_the_input()
            record = self._folder_of(self._run.journal.history.next_id)
            if record.exists():
                announcement = "The program's last run was cut short and showed nothing, so it runs again."
            if announcement:
                self._run.observer.note(announcement)
            self._launch(case, record)
        found = self._recorded(case)
        if found is None:
            self._runner.health.require()
            raise Wedged("the supervisor was lost while the program ran")
        probe, outcome = found
        self._runner.has_met_a_wedge |= outcome.fatal or outcome.wedged
        self._served.append(ProgramRun(probe, outcome, self._folder_of(probe)))
        self._fetch(self._served[-1].folder)
        return self._served[-1]

    @property
    def finished_runs(self) -> list[int]:
        """The probe of each run so far, also of one that a resumed `fix` has had no use for."""
        ended = (known for known, _ in self._run.journal.history.finished() if known.role == "program")
        return [known.id for known in ended if known.environment == self._connection.index]

    def _folder_of(self, probe: int) -> Path:
        """Return the folder of this probe's recording: the n-th folder for the n-th finished run of the program."""
        earlier = sum(finished < probe for finished in self.finished_runs)
        return self._path / (f"trace-{earlier + 1}" if earlier else "trace")

    def _recorded(self, case: Case) -> tuple[int, Outcome] | None:
        served = {done.probe for done in self._served}
        runs = self._run.journal.history.runs_of(self._connection.index, case)
        return next(
            ((probe.id, outcome) for probe, outcome in runs if outcome.fatal or probe.id not in served), None
        )

    def _require_the_input(self) -> None:
        """Stop a resumed run whose program would get no input, where its earlier runs had a file."""
        if (size := self._run.job.input_bytes) and self._streams and not input_bytes():
            raise Untestable(f"the program's stdin was a file of {size} bytes. Resume with it again, by `< FILE`")

    def _untraced_limit(self) -> float:
        """Return how long an untraced run may take. None of its ops is seen, so the traced runs are the guide."""
        traced = next(done.outcome for done in reversed(self._served) if done.outcome.passed)
        return _TIMES_A_TRACED_RUN * traced.seconds + self._run.settings.full_timeout

    def _launch(self, case: Case, record: Path) -> None:
        run, settings, is_untraced = self._run, self._run.settings, case.params.get("untraced")
        if self._input_starts_at is not None:
            os.lseek(0, self._input_starts_at, os.SEEK_SET)
        request = protocol.RunProgram(
            list(case.params["command"]),
            self._connection.variables_for(case.env),
            self._remote_folder(record),
            self._tracer_config(case),
            settings.full_timeout,
            settings.startup_allowance,
            None if is_untraced else settings.stall_after,
            settings.stop_after or (self._untraced_limit() if is_untraced else None),
            self._streams or None,
            files=case.files,
            under_own_python=bool(self._connection.environment.python),
        )
        expected = Expectation(settings.full_timeout, judged_by_exit_code=True)
        attempt = Attempt(case, "program", None, None, settings.full_timeout)
        try:
            run.meter.count_probe()
            _, seen = self._connection.run_probe(
                attempt, request, self._listener(record), lambda seen: judge(seen, expected)
            )
            if not seen.survivor:
                return
        except LinkLost as lost:
            run.observer.note(f"Lost {self._connection.environment.title}: {lost}")
        self._runner.health.check()

    def _tracer_config(self, case: Case) -> dict[str, Any]:
        setup = self._run.job.setup
        if case.params.get("untraced"):
            return {} if setup is None else {"only_setup": True, "setup": setup, "flags": [], "switches": []}
        return {
            "flags": sorted(self._connection.flag_names),
            "switches": [
                (s.name, s.read, s.default, s.bears_on, s.name in switches.TOGGLED) for s in switches.CATALOGUE
            ],
            "setup": setup,
            "check": self._run.settings.check,
            "save": case.params.get("save"),
            "watched": case.params.get("watched", []),
        }

    def _listener(self, record: Path) -> Callable[[object], None]:
        run, passed_on = self._run, 0

        def listen(notice: object) -> None:
            nonlocal passed_on
            match notice:
                case protocol.Output():
                    _write(run.observer.program_stdout if notice.stream == 1 else 2, protocol.unpack(notice.packed))
                case protocol.StatusReport():
                    files = {name: protocol.unpack(packed) for name, packed in notice.files.items()}
                    self._on_status(record, notice.snapshot, files)
                case protocol.MoreTime():
                    run.note_once(more_time("an op", notice), topic=notice.progress)
                case protocol.Alarm():
                    run.note_once(f"A wrong result: {notice.message}. The program goes on.", topic="alarm")
            if len(run.stop.causes) > passed_on:
                passed_on = len(run.stop.causes)
                self._pass_stop_on()

        return listen

    def _pass_stop_on(self) -> None:
        causes = self._run.stop.causes
        if causes == ("ctrl-c",):
            self._run.observer.note(
                "Ctrl-C goes to the program, after a look at where it stands. Another one kills it."
            )
        graces: dict[tuple[str, ...], float | None] = {
            ("ctrl-c",): None,
            ("termination",): _GRACE_AFTER_TERMINATION,
        }
        self._connection.open().tell(protocol.Interrupt(graces.get(causes, 0.0)))

    def _remote_folder(self, record: Path) -> str:
        if not self._connection.environment.launcher:
            return str(record.absolute())
        self._connection.open()
        name = f"hangbisect-{self._run.job.id}-{self._connection.index}-{record.name}"
        return f"{self._connection.lasting_folder}/{name}"

    def _fetch(self, record: Path) -> None:
        """Copy the recording here from behind a launcher. Ctrl-C does not cut that short."""
        if not self._connection.environment.launcher:
            return
        remote, ask = self._remote_folder(record), self._connection.ask
        with contextlib.suppress(LinkLost):  # then it is fetched when the run is resumed
            for name, size in ask(protocol.ListFolder(remote), _go_on).sizes.items():
                chunks = (
                    ask(protocol.GetChunk(f"{remote}/{name}", at, CHUNK_BYTES), _go_on)
                    for at in range(0, size, CHUNK_BYTES)
                )
                folder.write(record / Path(name).name, b"".join(protocol.unpack(chunk.packed) for chunk in chunks))
            ask(protocol.RemoveFolder(remote), _go_on)


def _go_on(notice: object) -> None:
    pass


def _write(fd: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # a terminal that has gone away must not end the trace
        while data:
            data = data[os.write(fd, data) :]
