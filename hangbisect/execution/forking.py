"""Decides whether probes may be forks of a warm host that has imported torch, which saves them the import."""

import contextlib

from hangbisect.execution.connection import Connection
from hangbisect.execution.control_run import Control
from hangbisect.execution.health import Health
from hangbisect.execution.link import Link, LinkLost
from hangbisect.under_test.common import protocol

# With fewer cores, loading a host that may never be needed would slow the control.
_CORES_TO_LOAD_AHEAD = 4


class WarmHost:
    def __init__(self, connection: Connection, control: Control) -> None:
        self._connection, self._control = connection, control
        self._is_allowed = not connection.run.settings.cold and not connection.machine.is_windows
        # Where there is a control, the host costs no more than the new Python that it would otherwise need.
        self._is_wanted = control.case is not None
        self._preloads_torch: bool | None = None  # None until the first probe, which runs cold, has shown it
        self._ready_on: Link | None = None
        self._has_second_host_on: Link | None = None

    @property
    def is_ready(self) -> bool:
        return self._ready_on is not None and self._ready_on is self._connection.link

    def load_ahead(self) -> None:
        """Start the warm host now, so that it imports torch while the first control does."""
        connection = self._connection
        if self._is_allowed and connection.run.settings.spares and connection.cores >= _CORES_TO_LOAD_AHEAD:
            with contextlib.suppress(LinkLost):  # the control will hit the same loss, and report it
                connection.ask(protocol.StartHost(connection.variables_for(self._control.env), True, None))

    def load_for_workarounds(self) -> None:
        """Start a second host, so that each run under a workaround need not import what workarounds need."""
        connection = self._connection
        is_wanted = self.is_ready and self._has_second_host_on is not connection.link
        if is_wanted and connection.run.settings.spares and connection.cores > 1:
            self._has_second_host_on = connection.link
            with contextlib.suppress(LinkLost):  # the next probe will hit the same loss
                connection.ask(protocol.StartHostForWorkarounds(connection.variables_for(self._control.env)))

    def forbid(self) -> None:
        self._is_allowed = False

    def learn(self, seen: protocol.Observation, *, asked_for_a_fork: bool) -> None:
        self._preloads_torch = self._preloads_torch or seen.imported
        if asked_for_a_fork and not seen.forked:
            self._ready_on = None  # the host has died, and the next fork starts another

    def can_fork(self, health: Health) -> bool:
        """Return whether the next probe can be a fork. If the host is not running, a health check starts it."""
        self._is_wanted = True
        if self._may_start and not self.is_ready:
            health.check()
        return self.is_ready

    def control_problem(self) -> str | None:
        """Run the control and return what is wrong, if anything. Forks are used once it has passed in one."""
        if self.is_ready:
            return self._control.problem(fork=True)
        if not self._may_start:
            return self._control.problem()
        connection = self._connection
        env, limit = connection.variables_for(self._control.env), connection.run.settings.startup_allowance
        objection = connection.ask(protocol.StartHost(env, bool(self._preloads_torch), limit)).refusal
        if not objection and not self._control.problem(fork=True):
            self._ready_on = connection.link
            return None
        problem = self._control.problem()
        if problem is None:  # so it is the fork that is at fault, and not the device
            self._is_allowed = False
            why = objection or "the control fails in a fork"
            connection.run.observer.note(f"Every probe will start a new Python: {why}.")
        return problem

    @property
    def _may_start(self) -> bool:
        return self._is_allowed and self._is_wanted and self._preloads_torch is not None
