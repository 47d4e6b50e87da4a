"""Whether probes may be forks of a host that has imported torch, which spares each of them that import."""

from hangbisect.execution.connection import Connection
from hangbisect.execution.control_run import Control
from hangbisect.execution.health import Health
from hangbisect.execution.link import Link
from hangbisect.under_test.common import protocol


class WarmHost:
    def __init__(self, connection: Connection, control: Control, *, is_allowed: bool) -> None:
        self._connection, self._control = connection, control
        self._is_allowed = is_allowed
        # Where there is a control, the host costs no more than the new Python that it would otherwise need.
        self._is_wanted = control.case is not None
        self._preloads_torch: bool | None = None  # None until the first probe, which runs cold, has told
        self._ready_on: Link | None = None

    @property
    def is_ready(self) -> bool:
        return self._ready_on is not None and self._ready_on is self._connection.link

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
