"""Checking that an environment's device works, and waiting for it to come back. hangbisect never resets one."""

from collections.abc import Callable
from typing import Literal

import tenacity

from hangbisect.execution.connection import Connection
from hangbisect.execution.link import LinkLost
from hangbisect.model.errors import Stop, Wedged
from hangbisect.store.records import Wedge
from hangbisect.under_test.common import protocol
from hangbisect.under_test.os import starting

_RECOVER_SECONDS = 300


class Health:
    def __init__(
        self, connection: Connection, control_problem: Callable[[], str | None], *, is_known: bool
    ) -> None:
        """`control_problem` runs the control, and returns what is wrong, or None."""
        self._connection, self._run = connection, connection.run
        self._control_problem = control_problem
        self._state: Literal["healthy", "unknown"] | Stop = "healthy" if is_known else "unknown"
        self._waiting_helps = True

    def require(self) -> None:
        """Raise unless the device is healthy, checking it first if its state is unknown.

        It is called before each probe and not after, so that a wedge does not lose the previous probe's result.
        """
        if self._state == "unknown":
            self.check()
        if isinstance(self._state, Stop):
            raise self._state

    def require_at_the_end(self) -> None:
        """Like `require`, but a resumed run with nothing left to do, whose last probe passed, runs no check."""
        history, environment = self._run.journal.history, self._connection.index
        outcomes = [outcome for probe, outcome in history.finished() if probe.environment == environment]
        if self._state != "unknown" or not outcomes or not outcomes[-1].passed:
            self.require()

    def check(self) -> None:
        try:
            self._wait_until_healthy()
            self._state = "healthy"
        except Stop as stop:
            self._state = stop

    def _wait_until_healthy(self) -> None:
        run, settings = self._run, self._run.settings
        problem = self._problem()
        if problem is None:
            return
        self._blame_last_probe()
        run.observer.note(f"The device failed its health check: {problem}. Waiting for it.")
        if self._waiting_helps:
            problem = self._wait()
        if problem and settings.recover:
            self._waiting_helps = False  # so the next time goes straight to the command
            self._run_recover_command(run.secrets.reveal(settings.recover))
            problem = self._wait()
        if problem:
            raise Wedged(problem)

    def _problem(self) -> str | None:
        try:
            self._connection.open()
            return self._survivor() or self._control_problem()
        except LinkLost as lost:
            return f"{self._connection.environment.title} does not answer ({lost})"

    def _survivor(self) -> str | None:
        for probe, outcome in self._run.journal.history.finished():
            stuck = outcome.survivor
            if stuck is None or probe.boot_id != self._connection.placement.boot_id:
                continue
            now = self._connection.ask(protocol.FindProcess(stuck.pid)).process
            if now and now.born == stuck.born:
                waits = f", waiting in {stuck.wchan}" if stuck.wchan else ""
                return f"process {stuck.pid} outlives SIGKILL (state {stuck.state}{waits})"
        return None

    def _blame_last_probe(self) -> None:
        journal, environment = self._run.journal, self._connection.index
        own = [
            probe.id
            for probe, _ in journal.history.finished()
            if probe.environment == environment and not probe.is_a_check
        ]
        if own:
            journal.append(Wedge(max(own)))

    def _run_recover_command(self, command: str) -> None:
        run = self._run
        run.observer.note("Running the --recover command.")
        seconds = max(_RECOVER_SECONDS, run.settings.recover_timeout)
        status, output = starting.run_bounded(
            starting.shell_command(command), seconds, run.job.cwd, run.stop.is_set
        )
        run.stop.check()
        if status != 0:
            ending = "did not end" if status is None else f"exited with {status}"
            run.observer.note(f"The --recover command {ending}. {output.strip()[-300:]}")

    def _wait(self) -> str | None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(bool),
            wait=tenacity.wait_exponential(multiplier=0.5, max=15),
            stop=tenacity.stop_before_delay(self._run.settings.recover_timeout),
            sleep=self._run.stop.sleep,
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        return retrying(self._problem)
