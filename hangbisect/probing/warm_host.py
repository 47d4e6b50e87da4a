"""Whether probes may be forks of a host that has imported torch, which spares each of them that import."""

from hangbisect.probing.connection import Connection
from hangbisect.probing.control import Control
from hangbisect.probing.health import Health
from hangbisect.probing.link import Link
from hangbisect.supervisor import protocol


class WarmHost:
    def __init__(self, connection: Connection, control: Control, *, is_allowed: bool) -> None:
        self._connection, self._control = connection, control
        self._is_allowed = is_allowed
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
        """Starts the host if need be. It is used only after the control has passed in a fork."""
        if not self._is_allowed or self._preloads_torch is None:
            return False
        connection = self._connection
        if self._ready_on is connection.open():
            return True
        env, limit = connection.environment(self._control.env), connection.run.settings.startup_allowance
        objection = connection.ask(protocol.StartHost(env, self._preloads_torch, limit)).refusal
        if not objection and self._control.problem(fork=True):
            objection = "the control fails in a fork"
            health.check()
        if objection:
            self._is_allowed = False
            connection.run.observer.note(f"Every probe will start a new Python: {objection}.")
        else:
            self._ready_on = connection.link
        return self._is_allowed
