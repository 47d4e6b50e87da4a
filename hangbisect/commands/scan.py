"""One case, `scan` and `doctor`: each case alone, on every launcher at once, and then all in one process."""

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from hangbisect.codegen.kinds import kind_of
from hangbisect.commands.steps.draft import ResultDraft
from hangbisect.commands.steps.examine import examine, examine_control
from hangbisect.commands.steps.looping import examine_in_loops
from hangbisect.execution.case_runner import CaseRunner, connected, ready_runner
from hangbisect.model.case import Case, Loop, sequence
from hangbisect.model.errors import Untestable
from hangbisect.model.settings import Environment


class _Queue:
    """The rows that are left to run.

    In a resumed run, a row stays with the launcher that ran its earlier probes.
    """

    def __init__(self, rows: int, owners: Mapping[int, int]) -> None:
        self.unfinished = rows
        self._waiting: dict[int | None, collections.deque[int]] = collections.defaultdict(collections.deque)
        self._lock = threading.Lock()
        for row in range(rows):
            self._waiting[owners.get(row)].append(row)

    def take(self, environment: int) -> int | None:
        with self._lock:
            rows = self._waiting[environment] or self._waiting[None]
            return rows.popleft() if rows else None

    def finish_one(self) -> bool:
        """Count one row as finished, and return whether it was the last."""
        with self._lock:
            self.unfinished -= 1
            return not self.unfinished


def scan(
    draft: ResultDraft, environments: Mapping[int, Environment], *, shrink: bool, after_a_wedge: bool = False
) -> None:
    """Run the job's cases, shared out among the environments, which are keyed by their numbers in the journal."""
    run, job = draft.run, draft.run.job
    history = run.journal.history
    probes = [*(probe for probe, _ in history.finished()), *history.in_flight()]
    queue = _Queue(
        len(job.entries),
        {p.entry: p.environment for p in probes if p.entry is not None and p.environment in environments},
    )
    untestable: list[Untestable] = []

    def work(index: int) -> None:
        try:
            with opened_runner(
                draft, index, environments[index], job.entries[0].case, after_a_wedge=after_a_wedge
            ) as runner:
                _work_through(draft, runner, queue, shrink=shrink)
        except Untestable as error:
            untestable.append(error)
            if len(environments) > 1:
                run.observer.note(f"Going on without {environments[index].title}: {error}")

    run.at_once(functools.partial(work, index) for index in environments)
    if queue.unfinished and untestable:
        raise untestable[0]


@contextlib.contextmanager
def opened_runner(
    draft: ResultDraft, index: int, environment: Environment, first: Case, *, after_a_wedge: bool
) -> Iterator[CaseRunner]:
    """Connect to the environment, lock its GPU and yield a runner. The draft gets its facts even if that fails."""
    run = draft.run
    with connected(run, index, environment) as connection, run.gpu_locks.hold(connection.placement):
        if draft.machine.torch is None:
            known = run.journal.history.facts(index)
            draft.machine = known.machine if known else connection.system
        with ready_runner(connection, first, run.settings.device, has_met_a_wedge=after_a_wedge) as runner:
            machine = runner.machine
            draft.machine = replace(machine, flags=machine.flags | runner.starting(first).env)
            if machine.device == "cpu" and run.settings.device is None and kind_of(first).uses_device:
                run.note_once("No GPU was found, so this tests the CPU.")
            for warning in machine.warnings():
                run.note_once(f"Warning: {warning}.")
            yield runner


def _work_through(draft: ResultDraft, runner: CaseRunner, queue: _Queue, *, shrink: bool) -> None:
    run, job = draft.run, draft.run.job
    rows = iter(functools.partial(queue.take, runner.connection.index), None)
    if runner.failed_control:
        # Other launchers may be able to run the cases.
        own_rows = list(rows) if len(job.environments) == 1 or job.compare else []
        examine_control(draft, runner, runner.failed_control, own_rows, shrink=shrink)
        return
    assume = job.settings.assume_hangs and job.kind == "case"
    for row in rows:
        entry = job.entries[row]
        examine(draft, runner, row, entry.name, entry.case, shrink=shrink, assume=assume)
        if job.settings.soak and draft.row(row).verdict == "pass" and kind_of(entry.case).can_loop:
            examine_in_loops(draft, runner, row, draft.row(row), Loop(job.settings.soak), shrink=shrink)
        if len(job.entries) > 1:
            result = draft.row(row)
            run.observer.note(
                f"[{row + 1}/{len(job.entries)}] {entry.name}: {'not run' if result.assumed else result.verdict}"
            )
        if queue.finish_one() and job.kind == "scan":
            _together(draft, runner, shrink=shrink)


def _together(draft: ResultDraft, runner: CaseRunner, *, shrink: bool) -> None:
    """Run the cases that passed in one process, in order, since some failures need what ran before them."""
    result = draft.result("running")
    passed = [row.case for row in result.cases if row.verdict == "pass"]
    if len(passed) > 1 and all(finding.verdict == "unsupported" for finding in result.findings):
        examine(draft, runner, "together", "all in one process", sequence(passed), shrink=shrink)
