"""The connection to one environment's supervisor, restarted whenever it is lost.

Every probe through it is journalled.
"""

import os
import shutil
import sysconfig
import time
from collections.abc import Callable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from hangbisect.execution.case_verdict import on_this_machine
from hangbisect.execution.context import RunContext
from hangbisect.execution.gpu_locks import PLACING_VARIABLES, Placement
from hangbisect.execution.link import Answer, Launch, Link, LinkLost, Listener
from hangbisect.execution.outgoing_secrets import OutgoingSecrets
from hangbisect.execution.pacing import wait_for_safety
from hangbisect.model import flags
from hangbisect.model.case import Case
from hangbisect.model.errors import Interrupted, UsageError
from hangbisect.model.machine import Machine
from hangbisect.model.outcome import Outcome
from hangbisect.model.settings import Environment
from hangbisect.store import attachments
from hangbisect.store.records import Counted, End, Role, Start, Void
from hangbisect.under_test.common import protocol
from hangbisect.under_test.common.flag_names import is_among

CHUNK_BYTES = 2**22
_STALLED_SECONDS = 0.05
_NOT_FOUND = (2, 126, 127)  # the exit codes of srun, docker and a shell for a missing program


class Attempt(msgspec.Struct, frozen=True):
    """What is written to the journal about a probe before it runs."""

    case: Case
    role: Role
    entry: int | None
    script: str | None
    deadline: float
    alone: bool = True


class Connection:
    def __init__(self, run: RunContext, index: int, environment: Environment, keep_fds: Sequence[int] = ()) -> None:
        """`index` is the environment's number in the journal."""
        self.run, self.index, self.environment = run, index, environment
        self.flag_names = flags.recorded(run.settings.named_flags)
        self.link: Link | None = None
        self.system = Machine()  # what the remote side says of itself, without torch
        self.placement = Placement("", environment.launcher, False, {})
        self.lasting_folder = ""  # a temporary folder on the remote side that outlives a reboot; known once open
        self.cores = 1  # the remote side's core count; known once open
        self._outgoing = OutgoingSecrets(run.job, run.secrets)
        self._keep_fds = keep_fds
        self._sent_files: set[str] = set()

    @property
    def machine(self) -> Machine:
        facts = self.run.journal.history.facts(self.index)
        return facts.machine if facts else self.system

    def open(self) -> Link:
        """Connect if need be, and decide the outcome of any probe that the last connection left running."""
        if self.link is None:
            self.link, self._sent_files = self._connect(), set()
            names = sorted({*self.flag_names, *PLACING_VARIABLES})
            greeting = self.ask(protocol.Hello(self.run.job.cwd, names, _our_sampler()))
            self.lasting_folder, self.cores = greeting.lasting_folder, greeting.cores
            seal = self._outgoing.secrets.seal_variable
            env = {name: seal(name, text) for name, text in sorted(greeting.env.items()) if self._is_a_flag(name)}
            self.system = self._with_firmware(msgspec.convert({**greeting.system, "flags": env}, Machine))
            has_gpu = bool(self.system.vendor) and self.run.settings.device != "cpu"
            placing = greeting.env | self._outgoing.revealed(self.run.settings.env)
            self.placement = Placement(greeting.boot_id, self.environment.launcher, has_gpu, placing)
            self._settle()
        return self.link

    def _with_firmware(self, system: Machine) -> Machine:
        settings = self.run.settings
        card = replace(system, device=settings.device, flags=system.flags | settings.env).card
        return replace(system, amdgpu=system.amdgpu | card.firmware) if card else system

    def _is_a_flag(self, name: str) -> bool:
        return is_among(name, self.flag_names)

    def _connect(self) -> Link:
        job = self.run.job
        env = {name: value for name, value in os.environ.items() if not self._is_a_flag(name)}
        env |= self._outgoing.revealed(job.shell_flags)
        launcher = self.environment.launcher and self._outgoing.secrets.reveal(self.environment.launcher)
        # A container or another machine seldom has our interpreter's path.
        pythons = [self.environment.python] if self.environment.python else [job.interpreter, "python3"]
        while True:
            argv = [*Environment(launcher=launcher).prefix, pythons.pop(0)]
            try:
                return self.run.open_link(
                    Launch(argv, env, job.cwd, self._keep_fds, job.settings.startup_allowance), self._until_stopped
                )
            except LinkLost as lost:
                if lost.status not in _NOT_FOUND or not pythons:
                    raise self._hidden(lost) from None

    def _hidden(self, lost: LinkLost) -> LinkLost:
        """Hide secrets in the launcher's own error, which has not passed through the supervisor."""
        return LinkLost(self._outgoing.secrets.hide(str(lost)), lost.status)

    def _settle(self) -> None:
        journal = self.run.journal
        for probe in journal.history.in_flight():
            if probe.environment != self.index:
                continue
            if probe.boot_id == self.placement.boot_id:
                self._abandon(probe.id, "lost")
                continue
            log = self.ask(protocol.ReadOldLog(probe.time, probe.boot_id))
            message = f"the machine went down while it ran{'' if probe.alone else ' beside spare processes'}"
            outcome = Outcome("hang", message=message, alone=probe.alone, fatal=True, kernel_log=log)
            journal.append(End(probe.id, replace(outcome, count=journal.history.count(probe.id))))
            self.run.observer.note("The machine went down during the last probe: that counts as a hang.")

    def _abandon(self, probe: int, why: str) -> None:
        """Journal that the probe was not seen to its end. A loop keeps the repeats that it had counted."""
        journal = self.run.journal
        count = journal.history.count(probe)
        journal.append(End(probe, Outcome("interrupted", count=count)) if count else Void(probe, why))

    def _journal_the_count(self, probe: int, notice: object) -> None:
        if isinstance(notice, protocol.Tick) and notice.count:
            known = self.run.journal.history.count(probe)
            # A loop that has stopped moving may be about to take the machine down.
            is_due = notice.spent > _STALLED_SECONDS or notice.count.seconds > (known.seconds if known else 0) + 1
            if is_due and (known is None or known.repeats != notice.count.repeats):
                self.run.journal.append(Counted(probe, notice.count))

    def _until_stopped(self, _: object) -> None:
        self.run.stop.check()

    def ask(self, request: protocol.Request[Answer], listener: Listener | None = None) -> Answer:
        """Send a request and return its answer. Without a listener, the wait ends when the run is asked to stop."""
        try:
            return self.open().ask(self._outgoing.filled_in(request), listener or self._until_stopped)
        except LinkLost as lost:
            self.close()
            raise self._hidden(lost) from None
        except Interrupted:
            self.close()
            raise

    def variables_for(self, env: Mapping[str, str]) -> dict[str, str | None]:
        """Return a probe's variables: the case's flags set, the others unset, the choice of GPU left alone."""
        unset = {name: None for name in self.system.flags if not flags.is_selector(name)}
        return unset | self._outgoing.for_a_probe(env)

    def run_probe(
        self,
        attempt: Attempt,
        request: protocol.Request[protocol.Observation],
        listener: Listener,
        judge: Callable[[protocol.Observation], Outcome],
    ) -> tuple[int, protocol.Observation]:
        """Journal a probe's start, run it and journal its end.

        If the connection is lost, `open` journals the end later.
        """
        self.open()
        for digest in attempt.case.files.values():
            self._send_file(digest)
        if self.system.is_windows and self.placement.has_gpu:
            wait_for_safety(self.run, self.placement.boot_id, self.system.tdr)
        self.run.stop.check()
        journal = self.run.journal
        probe = journal.start(lambda number: self._start_record(number, attempt))

        def listen(notice: object) -> None:
            self._journal_the_count(probe, notice)
            listener(notice)

        try:
            seen = self.ask(request, listen)
            if seen.refusal:
                raise UsageError(seen.refusal)
        except LinkLost:
            raise
        except BaseException:
            self._abandon(probe, "interrupted")  # or a later reboot would be blamed on it
            raise
        machine = self.machine.with_facts(seen.facts).under(attempt.case.env)
        journal.append(End(probe, on_this_machine(judge(seen), machine)))
        return probe, seen

    def _start_record(self, number: int, attempt: Attempt) -> Start:
        return Start(
            number,
            self.index,
            attempt.role,
            attempt.entry,
            attempt.case,
            attempt.script,
            round(attempt.deadline, 3),
            self.placement.boot_id,
            round(time.time(), 3),
            attempt.alone,
        )

    def _send_file(self, digest: str) -> None:
        if digest in self._sent_files:
            return
        data = attachments.read(self.run.folder, digest)
        for offset in range(0, len(data) or 1, CHUNK_BYTES):
            done = self.ask(protocol.PutFile(digest, offset, protocol.pack(data[offset : offset + CHUNK_BYTES])))
            if done.refusal:
                raise UsageError(done.refusal)
        self._sent_files.add(digest)

    def close(self) -> None:
        if self.link:
            self.link.close()
        self.link = None


def _our_sampler() -> str | None:
    """Return the path of the py-spy that is installed beside us, in a venv that need not be active."""
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", f"{os.name}_user"), *os.get_exec_path()]
    return shutil.which("py-spy", path=os.pathsep.join(folders))
