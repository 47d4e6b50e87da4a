"""One stack's supervisor, and the journalling of everything that is run through it."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from hangbisect.case import Case
from hangbisect.errors import Interrupted, UsageError
from hangbisect.machine import flags
from hangbisect.machine.facts import Machine
from hangbisect.outcome import KernelLog, Outcome, Process
from hangbisect.probing.link import Link, LinkLost, Message
from hangbisect.probing.verdict import Observation
from hangbisect.settings import Stack
from hangbisect.store.journal import End, Void
from hangbisect.workflows.run import Run
from hangbisect.workflows.seats import PLACEMENT, Seat

_NOT_FOUND = (2, 126, 127)  # srun, docker and a shell, for a program that is not there


class Connection:
    def __init__(self, run: Run, index: int, stack: Stack, keep_fds: Sequence[int] = ()) -> None:
        self.run, self.index, self.stack = run, index, stack
        self.names = flags.recorded(run.settings.named_flags)
        self.link: Link | None = None
        self.system = Machine()
        self.seat = Seat("", stack.launcher, False, {})
        self._keep_fds = keep_fds

    def open(self) -> Link:
        """Connect if need be, and settle the fate of any probe that was in flight when the link last ended."""
        if self.link is None:
            self.link = self._connect()
            hello = self.ask("hello", cwd=self.run.job.cwd, names=sorted({*self.names, *PLACEMENT}))
            env = {name: value for name, value in hello["env"].items() if name in self.names}
            self.system = msgspec.convert({**hello["system"], "flags": dict(sorted(env.items()))}, Machine)
            has_gpu = bool(self.system.vendor) and self.run.settings.device != "cpu"
            self.seat = Seat(hello["boot"], self.stack.launcher, has_gpu, hello["env"] | self.run.settings.env)
            self._settle()
        return self.link

    def _connect(self) -> Link:
        job = self.run.job
        env = {name: value for name, value in os.environ.items() if name not in self.names} | job.shell_flags
        # A container or another machine seldom has our interpreter's path.
        pythons = [self.stack.python] if self.stack.python else [job.interpreter, "python3"]
        while True:
            argv = [*self.stack.prefix, pythons.pop(0)]
            link = Link(argv, env, job.cwd, self.run.interrupt, self._keep_fds)
            try:
                link.open(self.run.settings.startup_allowance)
            except BaseException as error:
                link.close()
                if not (isinstance(error, LinkLost) and error.status in _NOT_FOUND and pythons):
                    raise
            else:
                return link

    def _settle(self) -> None:
        journal = self.run.journal
        for start in [journal.history.starts[probe] for probe in sorted(journal.history.in_flight.copy())]:
            if start.stack != self.index:
                continue
            if start.boot_id == self.seat.boot_id:
                journal.append(Void(start.id, "lost"))
                continue
            log = msgspec.convert(self.ask("old_log", since=start.time, boot=start.boot_id), KernelLog)
            message = "the machine went down while it ran"
            journal.append(End(start.id, Outcome("hang", message=message, fatal=True, kernel_log=log)))
            self.run.observer.note("The machine went down during the last probe: that counts as a hang.")

    def ask(self, verb: str, waiting: Callable[[Message], None] = lambda _: None, **fields: Any) -> Message:
        try:
            return self.open().ask(verb, waiting, **fields)
        except LinkLost:
            self.close()
            raise

    def probe(
        self,
        case: Case,
        entry: int | None,
        deadline: float,
        request: Mapping[str, Any],
        judge: Callable[[Observation], Outcome],
    ) -> tuple[int, Observation]:
        """Run one request with its start on disk first. If the link is lost, it stays in flight."""
        self.open()
        self.run.sleep(0)
        journal = self.run.journal
        probe = journal.start(self.index, entry, case, deadline, self.seat.boot_id, time.time())
        try:
            answer = self.ask(**request)
            if "refused" in answer:
                raise UsageError(answer["refused"])
            seen = msgspec.convert(answer, Observation)
            outcome = judge(seen)
        except (Interrupted, UsageError):
            # Or a later reboot would be blamed on it.
            journal.append(Void(probe, "interrupted"))
            raise
        journal.append(End(probe, outcome))
        return probe, seen

    def still_there(self, process: Process) -> bool:
        now = self.ask("process", pid=process.pid)["process"]
        return bool(now and now["born"] == process.born)

    def close(self) -> None:
        if self.link:
            with contextlib.suppress(OSError):
                self.link.close()
        self.link = None
