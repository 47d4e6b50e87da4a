"""One stack at work: its facts, its warm host, and whether its device can be believed."""

import contextlib
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from hangbisect.case import Case
from hangbisect.errors import Stop, Untestable, UsageError, Wedged
from hangbisect.machine import flags
from hangbisect.machine.facts import Machine
from hangbisect.ops.spec import Scene
from hangbisect.outcome import STARTUP_PHASES, Outcome
from hangbisect.probing.link import Link, LinkLost
from hangbisect.probing.verdict import Observation
from hangbisect.scripts.kinds import kind_of
from hangbisect.settings import Stack
from hangbisect.store.journal import Facts, Wedge
from hangbisect.workflows.connection import Connection
from hangbisect.workflows.launch import control_case, environment, launch
from hangbisect.workflows.recovery import Recovery
from hangbisect.workflows.run import Run


class Unreachable(Untestable):
    """The launcher said nothing in time. A scheduler may only have had it queued."""


class Station:
    def __init__(self, run: Run, index: int, stack: Stack, first: Case, keep_fds: Sequence[int] = ()) -> None:
        """`first` is the first case to run here: it gives the starting flags and the kind of control."""
        self.run, self.index = run, index
        self.connection = Connection(run, index, stack, keep_fds)
        self.first = first
        self._foreign = kind_of(first).judged_by_exit_code
        self._recovery = Recovery(run)
        self._blocked: Stop | None = None  # held back until a probe is needed, so that results come first
        self._host: Link | None = None  # the link on which the warm host has been started
        self._may_fork = not run.settings.cold
        self._uses_torch: bool | None = None  # None until the first probe, which runs cold, has told

    @property
    def machine(self) -> Machine:
        facts = self.run.journal.history.facts.get(self.index)
        return facts.machine if facts else self.connection.system

    @property
    def baseline(self) -> int | None:
        """The probe in which the control failed before any case had run."""
        history = self.run.journal.history
        facts = history.facts.get(self.index)
        return facts.baseline if facts and facts.baseline in history.outcomes else None

    def starting(self, case: Case) -> Case:
        """The case with the flags that it inherits and those that the user gave."""
        # A launcher may hand out another GPU next time, so its selectors are facts and not part of the case.
        behind = self.connection.stack.launcher
        inherited = {n: v for n, v in self.machine.flags.items() if not (behind and flags.is_selector(n))}
        return replace(case, env=inherited | case.env | self.run.settings.env)

    @property
    def scene(self) -> Scene:
        job, machine = self.run.job, self.machine
        unset = tuple(name for name in self.starting(self.first).env if not flags.is_selector(name))
        device = machine.device or self._wanted_device() or "cpu"
        return Scene(device, machine.torch, job.setup, unset, job.settings.check, job.function)

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        """Hold the GPU, with the stack's facts known and its device in order."""
        known = self.index in self.run.journal.history.facts
        with contextlib.ExitStack() as held:
            held.callback(self.connection.close)
            try:
                self.connection.open()
            except LinkLost as lost:
                if not known:
                    error = Unreachable if lost.status is None else Untestable
                    raise error(f"cannot start {self.connection.stack.title}: {lost}") from None
            held.enter_context(self.run.seats.hold(self.connection.seat))
            if known and self.baseline is None:
                self.check_health(None)
            else:
                self._take_baseline()
            yield
            self.require_health()

    def require_health(self) -> None:
        if self._blocked:
            raise self._blocked

    def probe(self, case: Case, entry: int, deadline: float, cold: bool) -> None:
        """Run it into the journal. If the link is lost on the way, the machine's return settles its fate."""
        probe = None
        try:
            fork = not cold and self._warm_for(case)
            self.require_health()
            self.run.launched += 1
            probe, seen = launch(self.connection, case, self.scene, entry=entry, deadline=deadline, fork=fork)
            self._uses_torch = self._uses_torch or seen.imported
            if not self.run.journal.history.outcomes[probe].failed:
                return
        except LinkLost as lost:
            self.run.observer.note(f"Lost {self.connection.stack.title}: {lost}")
        self.check_health(probe)

    def check_health(self, after: int | None) -> None:
        def mark_wedge() -> None:
            last = after or self._last_finished(control=False)
            if last is not None:
                self.run.journal.append(Wedge(last))

        try:
            self._recovery.until_well(self._ailment, mark_wedge)
        except Stop as stop:
            self._blocked = stop

    def _last_finished(self, *, control: bool) -> int | None:
        """The latest control on this stack, or the latest probe that was not one."""
        history = self.run.journal.history
        starts = (history.starts[probe] for probe in list(history.outcomes))
        return max((s.id for s in starts if s.stack == self.index and (s.entry is None) == control), default=None)

    def _ailment(self) -> str | None:
        history = self.run.journal.history
        try:
            self.connection.open()
            for probe, outcome in list(history.outcomes.items()):
                stuck = outcome.survivor
                same_boot = history.starts[probe].boot_id == self.connection.seat.boot_id
                if stuck and same_boot and self.connection.still_there(stuck):
                    waits = f", waiting in {stuck.wchan}" if stuck.wchan else ""
                    return f"process {stuck.pid} outlives SIGKILL (state {stuck.state}{waits})"
            if self.baseline is not None:
                return None  # the control has never passed here, so it can tell nothing
            outcome, now = self._control(fork=self._host is self.connection.link)
        except LinkLost as lost:
            return f"{self.connection.stack.title} does not answer ({lost})"
        self._refuse_if_changed(now)
        return None if outcome.passed else f"the control fails: {outcome.verdict}, {outcome.message}"

    def _refuse_if_changed(self, now: Machine) -> None:
        facts = self.run.journal.history.facts.get(self.index)
        if facts and (differences := facts.machine.differences(now)):
            raise UsageError(f"this is not the stack that the run began on: {'; '.join(differences)}")

    def _control(self, *, fork: bool) -> tuple[Outcome, Machine]:
        """Run the control, if there is one, and take the machine's facts as they are now."""
        settings, system = self.run.settings, self.connection.system
        if self._foreign and settings.control is None:
            return Outcome("pass"), replace(system, device=self._wanted_device() or "cpu")
        case = control_case(settings.control if self._foreign else None, self.starting(self.first).env)
        scene = self.scene
        if self._foreign:
            scene = Scene(unset=scene.unset)
        elif not self.machine.device:
            scene = Scene(self._wanted_device() or "", setup=scene.setup, unset=scene.unset)
        deadline = min(settings.full_timeout, max(5.0, settings.recover_timeout))
        probe, seen = launch(self.connection, case, scene, entry=None, deadline=deadline, fork=fork)
        return self.run.journal.history.outcomes[probe], self._facts_in(seen)

    def _facts_in(self, seen: Observation) -> Machine:
        known = msgspec.to_builtins(self.connection.system) | {"device": self._wanted_device()}
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.convert(known | msgspec.json.decode(seen.facts, type=dict), Machine)
        return msgspec.convert(known, Machine)

    def _wanted_device(self) -> str | None:
        device = self.run.settings.device or ("cuda" if self.connection.system.vendor else None)
        return "cuda:0" if device == "cuda" else device

    def _take_baseline(self) -> None:
        """The first control tells whether anything can be tested here, and on what."""
        journal, last = self.run.journal, self._last_finished(control=True)
        try:
            if last is not None and journal.history.outcomes[last].fatal:
                outcome, machine = journal.history.outcomes[last], self.machine
            else:
                outcome, machine = self._control(fork=False)
        except LinkLost as lost:
            raise Wedged(f"{self.connection.stack.title} was lost during the control ({lost})") from None
        self._refuse_if_changed(machine)
        if not outcome.passed and not outcome.failed:
            raise Untestable(_why_untestable(outcome, machine))
        at_startup = outcome.phase in STARTUP_PHASES or outcome.fatal
        journal.append(Facts(self.index, machine, self._last_finished(control=True) if at_startup else None))
        if outcome.failed and not outcome.fatal:
            self.check_health(None)
        if isinstance(self._blocked, Wedged) and not self._foreign and not outcome.survivor and not at_startup:
            # Wedged, or a stack on which every copy hangs? A cure for the control would tell.
            self._blocked = None
            journal.append(Facts(self.index, machine, self._last_finished(control=True)))

    def _warm_for(self, case: Case) -> bool:
        """Whether this case may run in a fork. The host has to earn that on each connection."""
        env = self.starting(self.first).env
        if not self._may_fork or self._uses_torch is None or self.baseline is not None or case.env != env:
            return False
        if self._host is not self.connection.open():
            objection = self.connection.ask(
                "host",
                env=environment(self.connection, env),
                preload=self._uses_torch,
                limit=self.run.settings.startup_allowance,
            )["objection"]
            if not objection and not self._control(fork=True)[0].passed:
                objection = "the control fails in a fork"
                self.check_health(None)
            if objection:
                self._may_fork = False
                self.run.observer.note(f"Every probe will start a new Python: {objection}.")
                return False
            self._host = self.connection.link
        return True


def _why_untestable(outcome: Outcome, machine: Machine) -> str:
    if outcome.phase == "setup":
        return f"the setup file failed: {outcome.message}"
    if outcome.phase in ("start", "import"):
        return f"torch cannot be imported: {outcome.message}"
    hint = "" if machine.device == "cpu" else " (--device cpu tests the CPU instead)"
    return f"torch cannot use {machine.device or 'the device'}: {outcome.message}{hint}"
