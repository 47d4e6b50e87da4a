"""The control of one environment. Its first run tells whether anything can be tested there, and on what."""

from dataclasses import dataclass

from msgspec.structs import replace

from hangbisect.codegen import user_code
from hangbisect.codegen.control_script import CONTROL
from hangbisect.codegen.kinds import kind_of, script_of
from hangbisect.codegen.opening import Script
from hangbisect.execution.connection import Connection
from hangbisect.execution.deadlines import control_deadline
from hangbisect.execution.health import Health
from hangbisect.execution.link import LinkLost
from hangbisect.execution.script_runner import Terms, launch
from hangbisect.model import flags, messages
from hangbisect.model.case import Case
from hangbisect.model.errors import Untestable, UsageError, Wedged
from hangbisect.model.machine import Machine
from hangbisect.model.outcome import STARTUP_PHASES, Outcome
from hangbisect.ops.spec import ScriptContext
from hangbisect.store.records import Facts, Role
from hangbisect.under_test.os import starting


@dataclass(frozen=True)
class FailedControl:
    """A control that failed before any case had run, so that no size is to blame."""

    case: Case
    outcome: Outcome

    @property
    def at_startup(self) -> bool:
        """Whether the control failed in the opening lines, which every case has too."""
        return self.outcome.phase in STARTUP_PHASES or self.outcome.fatal


class Control:
    def __init__(self, connection: Connection, first: Case, device: str | None) -> None:
        """`first` is the first case to run here. It gives the starting flags and the kind of control."""
        self._connection, self._first, self._device = connection, first, device
        self._run = connection.run

    @property
    def machine(self) -> Machine:
        return self._connection.machine

    @property
    def device(self) -> str | None:
        """The device to test, or None if torch is to choose."""
        device = self._device or ("cuda" if self._connection.system.vendor else None)
        return "cuda:0" if device == "cuda" else device

    def starting(self, case: Case) -> Case:
        """Return the case with the flags that it inherits and those that the user gave."""
        # A launcher may hand out another GPU next time, so its selectors are facts and not part of the case.
        behind = self._connection.environment.launcher
        inherited = {n: v for n, v in self.machine.flags.items() if not (behind and flags.is_selector(n))}
        return replace(case, env=inherited | case.env | self._run.settings.env)

    @property
    def env(self) -> dict[str, str]:
        return self.starting(self._first).env

    @property
    def unset(self) -> tuple[str, ...]:
        names = [name for name in self.env if not flags.is_selector(name)]
        # An op's script may set this flag by itself, but a replay has it only if its program had.
        if self._run.job.program and self.machine.backend == "rocm":
            names.append(flags.MIOPEN_CHANNELS_LAST)
        return tuple(dict.fromkeys(names))

    @property
    def case(self) -> Case | None:
        if kind_of(self._first).uses_device:
            return Case(CONTROL, {}, {}, self.env)
        command = self._run.settings.control
        if command is None:
            return None
        return replace(
            user_code.user_case(user_code.RUN, {}, {}, command=starting.shell_command(command)), env=self.env
        )

    def script(self, case: Case) -> Script:
        setup = self._run.job.setup if kind_of(case).uses_device else None
        is_windows = self._connection.machine.is_windows
        return script_of(
            case, ScriptContext(self.device or "", setup=setup, unset=self.unset, is_windows=is_windows)
        )

    def run(self, role: Role, *, fork: bool = False) -> tuple[int | None, Outcome, Machine]:
        """Run the control, and return its probe id, its outcome and the machine's facts.

        With no control, return a pass.
        """
        machine, case = replace(self._connection.system, device=self.device), self.case
        if case is None:
            probe, outcome, machine = None, Outcome("pass"), replace(machine, device=self.device or "cpu")
        else:
            terms = Terms(role, control_deadline(self._run.settings), fork=fork)
            probe, seen = launch(self._connection, case, self.script(case), terms)
            outcome, machine = self._run.journal.history.outcome(probe), machine.with_facts(seen.facts)
        known = self._run.journal.history.facts(self._connection.index)
        if known and (differences := known.machine.differences(machine)):
            raise UsageError(f"this is not the environment that the run began on: {'; '.join(differences)}")
        return probe, outcome, machine

    def problem(self, *, fork: bool = False) -> str | None:
        outcome = self.run("health", fork=fork)[1]
        return None if outcome.passed else f"the control fails: {outcome.verdict}, {outcome.message}"

    def run_first(self) -> FailedControl | None:
        """Run the control for the first time, and journal the facts. Raise if nothing can be tested here."""
        probe, outcome, machine = self._first_outcome()
        case, journal = self.case, self._run.journal
        if case is None or outcome.passed:
            journal.append(Facts(self._connection.index, machine))
            return None
        failed = FailedControl(case, outcome)
        if mistake := self._users_mistake(failed, machine):
            raise Untestable(mistake)
        journal.append(Facts(self._connection.index, machine, probe))
        if outcome.failed and not failed.at_startup and self._recovers(outcome):
            journal.append(Facts(self._connection.index, machine))
            return None
        return failed

    def _first_outcome(self) -> tuple[int | None, Outcome, Machine]:
        case = self.case
        for probe, outcome in self._run.journal.history.runs_of(self._connection.index, case) if case else ():
            if outcome.fatal:
                return probe.id, outcome, replace(self.machine, device=self.machine.device or self.device)
        try:
            return self.run("control")
        except LinkLost as lost:
            raise Wedged(f"{self._connection.environment.title} was lost during the control ({lost})") from None

    def _users_mistake(self, failed: FailedControl, machine: Machine) -> str | None:
        """Return why nothing can be tested if neither waiting nor a flag would help, and None otherwise."""
        outcome, job = failed.outcome, self._run.job
        if not kind_of(failed.case).uses_device:
            may_recover = job.settings.recover and outcome.status == 1
            if outcome.verdict == "hang" or may_recover:
                return None
            return f"the --control command fails before any case has run: {outcome.message}"
        from_the_gpu = messages.is_gpu_error(outcome.message)
        if outcome.verdict == "error" and job.setup is not None and not from_the_gpu:
            return f"with the setup file, even a tiny copy and add fails: {outcome.message}"
        if outcome.failed or (outcome.verdict == "unsupported" and messages.a_flag_may_cure(outcome.message)):
            return None
        return why_untestable(outcome, machine)

    def _recovers(self, outcome: Outcome) -> bool:
        """Wait for the device, and return whether the control passes. Raise if trying flags on it is pointless."""
        health = Health(self._connection, self.problem, is_known=False)
        try:
            health.require()
        except Wedged:
            if outcome.survivor or not kind_of(self._first).uses_device:
                raise
            return False
        return True


def why_untestable(outcome: Outcome, machine: Machine) -> str:
    if outcome.phase == "setup":
        return f"the setup file failed: {outcome.message}"
    if outcome.phase in ("start", "import"):
        return f"torch cannot be imported: {outcome.message}"
    hint = "" if machine.device == "cpu" else " (--device cpu tests the CPU instead)"
    return f"torch cannot use {machine.device or 'the device'}: {outcome.message}{hint}"
