"""The supervisor's process: it answers requests, and never imports torch, so it outlives any probe."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from dataclasses import replace
from typing import Any, Callable, Mapping

from ..common import protocol
from ..common.identity import without_identity
from ..common.protocol import Done, Observation
from ..common.stopwatch import Stopwatch
from ..os import disk, hardware, processes, starting, system_log
from ..os.interface import Child, ForkServer, ForkServerGone, ParentGone
from . import sampling, transfer
from .channel import Channel
from .script_watch import ScriptWatch
from .shared_process import SharedProcess

_HOST = """\
import sys
sys.path[:] = [{!r}, *filter(None, sys.path)]
from hangbisect_remote.supervisor.host import serve
serve({}, {!r}, {})
"""


def serve(home: str, mark: str) -> None:
    """Answer requests until the link closes. `home` is a private folder, which is removed then."""

    def supervise() -> None:
        with contextlib.suppress(ParentGone):
            _Supervisor(home, Channel(mark)).answer_requests()

    starting.contain(supervise, lambda: shutil.rmtree(home, ignore_errors=True))


class _Supervisor:
    def __init__(self, home: str, channel: Channel) -> None:
        self._home, self._channel = home, channel
        os.mkdir(os.path.join(home, "probe"))
        self._script = os.path.join(home, "probe", "repro.py")
        self._log = system_log.follow()
        self._sampler: str | None = None
        self._host: ForkServer | None = None
        self._shared: SharedProcess | None = None

    def answer_requests(self) -> None:
        handlers: dict[type, Callable[[Any], object]] = {
            protocol.Hello: self._hello,
            protocol.StartHost: self._start_host,
            protocol.RunScript: self._run_script,
            protocol.RunProgram: self._run_program,
            protocol.PutFile: lambda request: transfer.put_file(self._home, request),
            protocol.ListFolder: transfer.list_folder,
            protocol.GetChunk: transfer.get_chunk,
            protocol.RemoveFolder: transfer.remove_folder,
            protocol.FindProcess: lambda request: protocol.Found(processes.state_of(request.pid)),
            protocol.ReadOldLog: lambda request: system_log.of_boot(request.boot_id, request.since),
        }
        self._channel.answer(Done())
        while True:
            request = self._channel.request()
            if request is None:
                self._channel.wait(60, is_idle=True)
            elif type(request) in handlers:  # a late Interrupt has nothing left to act on
                self._channel.answer(handlers[type(request)](request))

    def _hello(self, request: protocol.Hello) -> protocol.Greeting:
        with contextlib.suppress(OSError):  # another machine need not have our folder
            os.chdir(request.cwd)
        self._sampler = sampling.find_sampler(request.sampler)
        env = {name: value for name, value in os.environ.items() if name in request.names}
        return protocol.Greeting(hardware.describe(), hardware.boot_id(), env, disk.LASTING_FOLDER)

    def _environment(self, changes: Mapping[str, str | None]) -> dict[str, str]:
        """Return our environment with these variables set or unset, and learn the secrets among them."""
        self._channel.secrets.learn({name: value for name, value in changes.items() if value})
        return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}

    def _start_host(self, request: protocol.StartHost) -> Done:
        self._end_shared_process()
        self._end_host()
        self._host = starting.start_fork_server(
            lambda handle: [sys.executable, "-c", _HOST.format(self._home, handle, self._script, request.preload)],
            self._environment(request.env),
        )
        objection = self._objection_of(self._host, request.limit) if self._host else "this system cannot fork"
        if objection:
            self._end_host()
        return Done(objection)

    def _objection_of(self, host: ForkServer, limit: float) -> str:
        waited = Stopwatch()
        while waited.read() < limit:
            self._channel.wait(0.25, host.wakeups())
            try:
                objection = host.objection()
            except ForkServerGone:
                return "the warm host could not import torch"
            if objection is not None:
                return objection
        return "the warm host did not start in time"

    def _completed(self, seen: Observation, names: Mapping[int, str], *, reads_the_log: bool) -> Observation:
        """Add what the system logged about the processes with these `names`, and take out our own paths."""
        return replace(
            seen,
            stderr=without_identity(seen.stderr.replace(self._script, "repro.py")),
            stdout=without_identity(seen.stdout),
            snapshot=seen.snapshot and sampling.with_path_replaced(seen.snapshot, self._script, "repro.py"),
            oom_killed=self._log.killed_for_memory(seen.status),
            kernel_log=self._log.since_mark(names) if reads_the_log else None,
        )

    def _run_script(self, request: protocol.RunScript) -> Observation:
        for name, digest in request.files.items():
            transfer.place(self._home, digest, os.path.join(os.path.dirname(self._script), name))
        if self._shared and not (request.share and self._shared.child.poll() is None):
            self._end_shared_process()  # its GPU context must not be there beside a fresh one
        env = self._environment(request.env)
        self._log.mark()
        if request.share:
            self._shared = self._shared or SharedProcess(self._script, lambda: self._start_script(request, env))
            self._shared.run(request.opening, request.work)
            child = self._shared.child
        else:
            with open(self._script, "w", encoding="utf-8") as file:
                file.write(f"{request.opening}\n{request.work}")
            child = self._start_script(request, env)
        watch = ScriptWatch(child, self._channel, self._sampler, request)
        seen = watch.until_end()
        if not request.share:
            self._release(child)
        elif seen.status != 0:
            self._end_shared_process()
        return self._completed(seen, watch.tree.names, reads_the_log=seen.status != 0)

    def _start_script(self, request: protocol.RunScript, env: Mapping[str, str]) -> Child:
        if request.fork and self._host:
            try:
                return self._host.fork()
            except ForkServerGone:
                self._end_host()
        return starting.start([sys.executable, self._script], env)

    def _run_program(self, request: protocol.RunProgram) -> Observation:
        from .program_start import run_program  # most supervisors never trace

        self._end_shared_process()
        self._log.mark()
        seen, names = run_program(self._home, self._channel, self._sampler, request, self._environment(request.env))
        return self._completed(seen, names, reads_the_log=True)  # a worker may fail while the program ends well

    def _release(self, child: Child) -> None:
        """Take the status of a child that has ended or been killed, and close it."""
        waited = Stopwatch()
        while child.poll() is None and waited.read() < 1:
            self._channel.wait(0.05, child.wakeups(for_output=False))
        if self._host and child.forked and (self._host.is_gone or child.poll() is None):
            self._end_host()  # it has died, or still waits for a child that will not go
        child.close()

    def _end_shared_process(self) -> None:
        shared, self._shared = self._shared, None
        if shared:
            shared.close()
            self._release(shared.child)

    def _end_host(self) -> None:
        if self._host:
            self._host.close()
            self._host = None
