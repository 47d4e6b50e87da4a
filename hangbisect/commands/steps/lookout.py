"""Observes a watched program: briefly now and then, closely when it seems stuck, and in full once it is overdue."""

import contextlib
import threading
import time
from collections.abc import Hashable

from msgspec.structs import replace

from hangbisect.commands.steps import looking
from hangbisect.commands.steps.draft import ResultDraft
from hangbisect.diagnosis import live_verdict
from hangbisect.diagnosis.suspicion import Suspicion
from hangbisect.execution.connection import Connection
from hangbisect.model.errors import Interrupted, UsageError
from hangbisect.model.settings import Environment
from hangbisect.under_test.common.protocol import Observe, Observed
from hangbisect.under_test.os.interface import ForegroundProgram

_GLANCE_SECONDS = 1.0
_LEAST_SECONDS_BETWEEN = 2.0
_GLANCES_IN_A_TIMEOUT = 4
_MOST_NAMES = 10_000


class Lookout:
    """Observes the program from a thread of its own until the run is stopped.

    No error in it affects the program.
    """

    def __init__(self, draft: ResultDraft, program: ForegroundProgram) -> None:
        self.names = {program.pid: ""}  # the name of each process seen, for reading the kernel's log
        self.stuck = threading.Event()  # set from a diagnosis until the program moves again
        self._draft, self._run, self._program = draft, draft.run, program
        self._connection = Connection(self._run, 0, Environment())
        self._suspicion = Suspicion(self._run.settings.full_timeout)
        self._reported: set[Hashable] = set()

    def keep_looking(self) -> None:
        pause = max(_LEAST_SECONDS_BETWEEN, self._suspicion.timeout / _GLANCES_IN_A_TIMEOUT)
        with contextlib.closing(self._connection), contextlib.suppress(Interrupted):
            self._run.stop.sleep(_LEAST_SECONDS_BETWEEN)
            while True:
                try:
                    self._look_until_sure()
                except Interrupted:
                    raise
                except Exception as error:
                    self._suspicion = Suspicion(self._suspicion.timeout)
                    self._run.note_once(f"A look failed, and will be tried again: {error}", "look")
                self._run.stop.sleep(pause)

    def _look_until_sure(self) -> None:
        self._time_the_suspects(self._look(_GLANCE_SECONDS, closely=False))
        while self._suspicion.seconds:
            if self._suspicion.overdue:
                self._judge()
            else:
                self._time_the_suspects(self._look(self._suspicion.next_look))

    def _look(self, seconds: float, *, closely: bool = True, in_full: bool = False) -> Observed:
        names = sorted(self._connection.flag_names)
        roots = self._program.roots() or [self._program.pid]  # with no pid at all, others would be looked at
        look = self._connection.ask(Observe(roots, seconds, None, names, closely, in_full))
        if look.snapshot.processes:
            self._draft.machine = looking.as_the_processes_have_it(self._connection.system, look)
        known = self.names | {process.pid: process.name for process in look.snapshot.processes}
        self.names = dict(list(known.items())[-_MOST_NAMES:])
        return look

    def _time_the_suspects(self, look: Observed) -> None:
        processes = look.snapshot.processes
        if look.snapshot.problem and not any(thread.python for one in processes for thread in one.threads):
            blind = f"The program's stacks cannot be read, so a hang may be missed: {look.snapshot.problem}"
            self._run.note_once(blind, "stacks")
        is_suspended = bool(processes) and processes[0].state == "T"  # by Ctrl-Z, or by a scheduler
        suspects = set() if is_suspended else live_verdict.suspects(look)
        self._suspicion = self._suspicion.after_a_look(suspects, look.seconds, time.monotonic())
        if self._reported and processes and not is_suspended and not self._reported & suspects:
            self._withdraw()

    def _judge(self) -> None:
        before, look = self._suspicion, self._look(_GLANCE_SECONDS, in_full=True)
        self._suspicion = before.after_a_full_look(time.monotonic())
        if not look.snapshot.processes:
            return
        verdict = live_verdict.judge([look])
        stuck = verdict.identities & before.overdue
        if not stuck or self._reported:
            return
        self._reported = stuck
        silent_for = round(max(before.seconds[one] for one in stuck) + look.seconds, 1)
        try:
            looking.show(self._draft, verdict._replace(stall=replace(verdict.stall, silent_for=silent_for)), look)
            self._draft.save("running")
        except UsageError as error:
            self._run.observer.note(str(error))
        self.stuck.set()
        if not self._run.job.kill:
            self._run.observer.stuck(self._draft.result("finished"))

    def _withdraw(self) -> None:
        trace = self._draft.trace
        assert trace and trace.stall
        self._reported = set()
        self.stuck.clear()
        note = f"It had seemed stuck, and went on: {trace.stall.summary} ({trace.message})."
        self._draft.trace = replace(trace, verdict=None, message="", notes=(note,))
        self._run.observer.note("The program has gone on.")
        self._draft.save("running")
