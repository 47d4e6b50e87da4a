"""Running cases on one environment, each into the journal."""

import contextlib
from collections.abc import Iterator, Sequence

from hangbisect.codegen.kinds import describe, kind_of, script_of
from hangbisect.codegen.opening import Script, sends_channels_last_to_miopen
from hangbisect.execution.connection import Connection
from hangbisect.execution.context import RunContext
from hangbisect.execution.control_run import Control, FailedControl
from hangbisect.execution.forking import WarmHost
from hangbisect.execution.health import Health
from hangbisect.execution.link import LinkLost
from hangbisect.execution.script_runner import Terms, launch, script_digest
from hangbisect.execution.spares import Spares
from hangbisect.model.case import Case, order
from hangbisect.model.errors import Untestable
from hangbisect.model.outcome import Outcome
from hangbisect.model.settings import Environment
from hangbisect.ops.catalogue import OPS
from hangbisect.ops.spec import ScriptContext
from hangbisect.search.space import Strictness

# Once this many passes have spent this many seconds on starting processes, --reuse-process is worth a hint.
_SECONDS_WORTH_A_HINT = 20.0
_PASSES_WORTH_A_HINT = 10


class Unreachable(Untestable):
    """Raised if the launcher said nothing in time. A scheduler may only have had it queued."""


@contextlib.contextmanager
def connected(
    run: RunContext, index: int, environment: Environment, keep_fds: Sequence[int] = ()
) -> Iterator[Connection]:
    """Yield a connection to the environment's supervisor. Raise `Untestable` if it has never answered."""
    connection = Connection(run, index, environment, keep_fds)
    with contextlib.closing(connection):
        try:
            connection.open()
        except LinkLost as lost:
            if run.journal.history.facts(index) is None:  # one that has answered before is waited for
                error = Unreachable if lost.status is None else Untestable
                raise error(f"cannot start {environment.title}: {lost}") from None
        yield connection


class CaseRunner:
    def __init__(
        self, connection: Connection, first: Case, device: str | None, *, has_met_a_wedge: bool = False
    ) -> None:
        """Set up the runner, and run the environment's first control unless the journal shows that it passed."""
        self.run, self.connection = connection.run, connection
        self.has_met_a_wedge = has_met_a_wedge
        self._control = control = Control(connection, first, device)
        known = self.run.journal.history.facts(connection.index)
        is_resumed = known is not None and known.failed_control is None
        self._host = WarmHost(connection, control)
        if kind_of(first).uses_device and not is_resumed:
            self._host.load_ahead()
        self.failed_control: FailedControl | None = None if is_resumed else control.run_first()
        self.machine = control.machine
        self.health = Health(connection, self._control_problem, is_known=not is_resumed)
        if self.failed_control:
            self._host.forbid()
        self._first = control.starting(first)
        job = self.run.job
        self._context = ScriptContext(
            self.machine.device or control.device or "cpu",
            self.machine.torch,
            job.setup,
            control.unset,
            job.settings.check,
            job.function,
            self.machine.backend,
            self.machine.is_windows,
        )
        self._last_script: tuple[Case, Script] | None = None
        self._least_pass: Case | None = None
        self._start_up_seconds: list[float] = []
        may_keep_spares = self.run.settings.spares and not self.failed_control and not has_met_a_wedge
        script = self.script(self._first)
        self.spares = Spares(connection, self._first, script, self._context, are_allowed=may_keep_spares)

    def starting(self, case: Case) -> Case:
        """Return the case with the flags that this environment starts from."""
        return self._control.starting(case)

    def script(self, case: Case) -> Script:
        """Return the case's script. The last one is kept, since each probe asks for it three times."""
        if self._last_script is None or self._last_script[0] is not case:
            script = self._control.script(case) if self.failed_control else script_of(case, self._context)
            self._last_script = case, script
        return self._last_script[1]

    def runs_of(self, case: Case) -> list[tuple[int, Outcome]]:
        """Return the journal's probes of this case that ran its current script, or that took the machine down."""
        runs = self.run.journal.history.runs_of(self.connection.index, case)
        if not runs:
            return []
        digest = script_digest(self.script(case))
        return [(probe.id, outcome) for probe, outcome in runs if probe.ran(digest) or outcome.fatal]

    def learn(self, case: Case, outcome: Outcome) -> None:
        """Update the runner with an outcome as the search gets it, so that a resumed run has the same state."""
        self.has_met_a_wedge |= outcome.wedged or outcome.fatal
        self.spares.learn(case, outcome)
        least = self._least_pass
        # Never use the starting case as the health check: it can pass by chance, and its next failure would then
        # look like a dead GPU.
        can_check_health = outcome.passed and case.env == self._first.env and case != self._first and not case.loop
        if can_check_health and (least is None or order(case) < order(least)):
            self._least_pass = case
        elif outcome.failed and least is not None and order(case) <= order(least) and not outcome.wedged:
            self._least_pass = None  # it lies among the failures, so it may have passed by luck

    def run_case(self, case: Case, entry: int | None, deadline: float, strictness: Strictness) -> None:
        """Run the case once and journal it. Check the device if the case fails or the connection is lost."""
        try:
            fork = not strictness.cold and case.env == self._first.env and self._host.can_fork(self.health)
            self.health.require()
            self.run.meter.count_probe()
            share = not (strictness.fresh or strictness.cold) and self.shares_processes_for(case)
            script, alone = self.script(case), strictness.alone or strictness.cold
            spares = self.spares.plan(case, script, can_fork=self._host.is_ready, alone=alone)
            probe, seen = launch(self.connection, case, script, Terms("case", deadline, entry, fork, share, spares))
            self.spares.measure(seen)
            self._host.learn(seen, asked_for_a_fork=fork)
            outcome = self.run.journal.history.outcome(probe)
            if not outcome.failed:
                self._hint_at_sharing(case, outcome)
                return
        except LinkLost as lost:
            self.run.observer.note(f"Lost {self.connection.environment.title}: {lost}")
        self.health.check()

    def expect_workarounds(self, case: Case) -> None:
        """Take note that workarounds for this failing case are likely to be tried."""
        if case.op in OPS:
            self._host.load_for_workarounds()

    def shares_processes_for(self, case: Case) -> bool:
        return self.run.settings.reuse_process and self._could_share(case)

    def _could_share(self, case: Case) -> bool:
        same_process = (case.env, case.switches) == (self._first.env, self._first.switches)
        same_process = same_process and not sends_channels_last_to_miopen(case, self._context)
        return same_process and not (case.files or case.loop) and kind_of(case).can_share_process(case)

    def _hint_at_sharing(self, case: Case, outcome: Outcome) -> None:
        if self.run.settings.reuse_process or not self._could_share(case):
            return
        seconds = self._start_up_seconds
        seconds.append(outcome.wall - (outcome.seconds if self.machine.backend == "cpu" else 0))
        worth_a_hint = max(_SECONDS_WORTH_A_HINT, self.run.meter.seconds / 3)
        if len(seconds) >= _PASSES_WORTH_A_HINT and sum(seconds) > worth_a_hint:
            self.run.note_once(
                "Much of this wait is for new processes in which a case passes. --reuse-process spares that."
            )

    def _control_problem(self) -> str | None:
        if self.failed_control:
            return None  # the control has never passed here, so it can tell nothing
        problem = self._host.control_problem()
        if self._control.case is None and self._least_pass:
            # Twice, since one stray failure is no wedge.
            return self._passed_case_problem(self._least_pass) and self._passed_case_problem(self._least_pass)
        return problem

    def _passed_case_problem(self, case: Case) -> str | None:
        """Check the device with a case that passed before, where there is no control. Return what went wrong."""
        terms = Terms("health", self.run.settings.full_timeout, fork=self._host.is_ready)
        outcome = self.run.journal.history.outcome(launch(self.connection, case, self.script(case), terms)[0])
        return None if outcome.passed else f"{describe(case)} passed before, and now fails: {outcome.message}"


@contextlib.contextmanager
def ready_runner(
    connection: Connection, first: Case, device: str | None, *, has_met_a_wedge: bool = False
) -> Iterator[CaseRunner]:
    """Yield a runner that knows its environment's facts. Raise at the end if the device is left unhealthy."""
    runner = CaseRunner(connection, first, device, has_met_a_wedge=has_met_a_wedge)
    yield runner
    runner.spares.end()  # before another environment gets the GPU
    runner.health.require_at_the_end()
