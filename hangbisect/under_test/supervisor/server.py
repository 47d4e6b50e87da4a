"""The supervisor's process: it answers requests, and never imports torch, so it outlives any probe."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
from dataclasses import replace
from typing import Any, Callable

from ..common import protocol
from ..common.protocol import Done, KernelLines, Observation
from ..common.secrets import Secrets
from ..common.stopwatch import Stopwatch
from ..os import disk, linux, system
from ..os.linux import kernel_log
from . import children, sampling, transfer
from .channel import Channel, Closed
from .children import Child, HostGone, WarmHost
from .script_watch import ScriptWatch
from .shared_process import SharedProcess


def serve(home: str, mark: str) -> None:
    """Runs as two processes, so that whichever is killed, the other is left to kill the probes."""
    linux.adopt_orphans()
    try:
        worker = os.fork()
        if worker:
            _guard(worker)
        else:
            os.setsid()
            linux.signal_when_parent_dies(signal.SIGTERM)
            linux.adopt_orphans()
            with contextlib.suppress(Closed):
                _Supervisor(home, Channel(mark)).answer_requests()
    finally:
        linux.kill_descendants()
        shutil.rmtree(home, ignore_errors=True)


def _guard(worker: int) -> None:
    for signum in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(signum, lambda *_: linux.send(worker, signal.SIGTERM))
    linux.exit_status(worker, wait=True)


class _Supervisor:
    def __init__(self, home: str, channel: Channel) -> None:
        self._home, self._channel = home, channel
        os.mkdir(os.path.join(home, "probe"))
        self._script = os.path.join(home, "probe", "repro.py")
        self._kernel_log = kernel_log.KernelLog()
        self._sampler: str | None = None
        self._host: WarmHost | None = None
        self._shared: SharedProcess | None = None

    def answer_requests(self) -> None:
        handlers: dict[type, Callable[[Any], object]] = {
            protocol.Hello: self._hello,
            protocol.StartHost: self._start_host,
            protocol.RunScript: lambda request: self._observed(self._run_script, request),
            protocol.RunProgram: lambda request: self._observed(self._run_program, request),
            protocol.PutFile: lambda request: transfer.put_file(self._home, request),
            protocol.ListFolder: transfer.list_folder,
            protocol.GetChunk: transfer.get_chunk,
            protocol.RemoveFolder: transfer.remove_folder,
            protocol.FindProcess: lambda request: protocol.Found(linux.describe(request.pid)),
            protocol.ReadOldLog: lambda request: _lines(kernel_log.from_journal(request.since, request.boot_id)),
        }
        self._channel.send(Done())
        while True:
            request = self._channel.request()
            if request is None:
                self._channel.wait([], 60)
            elif type(request) in handlers:  # a late Interrupt has nothing left to act on
                self._channel.send(handlers[type(request)](request))

    def _hello(self, request: protocol.Hello) -> protocol.Greeting:
        with contextlib.suppress(OSError):  # another machine need not have our folder
            os.chdir(request.cwd)
        self._sampler = sampling.find_sampler(request.sampler)
        env = {name: value for name, value in os.environ.items() if name in request.names}
        return protocol.Greeting(system.describe(), system.boot_id(), env, disk.LASTING_FOLDER)

    def _start_host(self, request: protocol.StartHost) -> Done:
        self._end_shared_process()
        self._end_host()
        host = self._host = WarmHost(self._home, self._script, children.environment(request.env), request.preload)
        waited, answer = Stopwatch(), None
        try:
            while answer is None and waited.read() < request.limit:
                self._channel.wait([host.socket.fileno()], 0.25)
                answer = host.receive(0)
        except HostGone:
            answer = "the warm host could not import torch"
        if answer == "ready":
            host.pids.update(task.id for task in linux.descendants())
            return Done()
        self._end_host()
        return Done(answer or "the warm host did not start in time")

    def _observed(self, run: Callable[[Any], Observation], request: Any) -> Observation:
        self._kernel_log.mark()
        oom_kills = system.oom_kills()
        seen = run(request)
        linux.reap_orphans()
        stderr = seen.stderr and Secrets(children.environment(request.env)).hide(seen.stderr)
        return replace(
            seen,
            stderr=system.without_identity(stderr.replace(self._script, "repro.py")),
            snapshot=seen.snapshot and sampling.with_path_replaced(seen.snapshot, self._script, "repro.py"),
            oom_killed=seen.status == -signal.SIGKILL and system.oom_kills() != oom_kills,
            kernel_log=None if seen.status == 0 else _lines(self._kernel_log.since_mark()),
        )

    def _run_script(self, request: protocol.RunScript) -> Observation:
        for name, digest in request.files.items():
            transfer.place(self._home, digest, os.path.join(os.path.dirname(self._script), name))
        if self._shared and not (request.share and self._shared.child.poll() is None):
            self._end_shared_process()  # its GPU context must not be there beside a fresh one
        if request.share:
            shared = self._shared = self._shared or SharedProcess(self._script, lambda: self._start_script(request))
            shared.run(request.opening, request.work)
            child = shared.child
        else:
            with open(self._script, "w", encoding="utf-8") as file:
                file.write(f"{request.opening}\n{request.work}")
            child = self._start_script(request)
        seen = ScriptWatch(child, self._channel, self._host_pids(), self._sampler, request).until_end()
        if not request.share:
            self._release(child)
        elif seen.status != 0:
            self._end_shared_process()
        return seen

    def _start_script(self, request: protocol.RunScript) -> Child:
        if request.fork and self._host:
            try:
                return self._host.fork()
            except HostGone:
                self._end_host()
        return children.start([sys.executable, self._script], children.environment(request.env))

    def _run_program(self, request: protocol.RunProgram) -> Observation:
        from .program_watch import run_program  # most supervisors never trace

        return run_program(self._home, self._channel, self._host_pids(), self._sampler, request)

    def _host_pids(self) -> set[int]:
        return self._host.pids if self._host else set()

    def _release(self, child: Child) -> None:
        """Take the status of a child that has ended or been killed."""
        waited = Stopwatch()
        while child.poll() is None and waited.read() < 1:
            self._channel.wait(child.wakers(), 0.05)
        if self._host and child.forked and (self._host.gone or child.poll() is None):
            self._end_host()  # it has died, or still waits for a child that will not go
        child.close()

    def _end_shared_process(self) -> None:
        shared, self._shared = self._shared, None
        if shared:
            linux.send(-shared.child.pid, signal.SIGKILL)
            shared.close()
            self._release(shared.child)

    def _end_host(self) -> None:
        if self._host:
            self._host.close()
            self._host = None
            linux.kill_descendants()


def _lines(log: dict[str, Any]) -> KernelLines:
    return KernelLines(
        log["source"], tuple(map(system.without_identity, log.get("lines", ()))), log.get("problem", "")
    )
