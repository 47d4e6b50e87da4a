"""The supervisor: owns every deadline and kill, and never imports torch, so it outlives any probe."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import time
from typing import Any, Callable

from . import children, kernel_log, processes, system
from .channel import Channel, Closed
from .children import Child, HostGone, WarmHost
from .watch import Watch


def serve(home: str) -> None:
    """Answer requests until stdin closes, then leave nothing behind."""
    processes.adopt_orphans()
    processes.forbid_core_dumps()
    supervisor = _Supervisor(home)
    try:
        supervisor.channel.send({"answer": {}})
        while True:
            request = supervisor.channel.request()
            if request is None:
                supervisor.channel.wait([], 60)
            elif request["do"] in supervisor.verbs:  # a late "expire" has nothing left to act on
                supervisor.channel.send({"answer": supervisor.verbs[request["do"]](request)})
    except Closed:
        pass
    finally:
        processes.kill_descendants()
        shutil.rmtree(home, ignore_errors=True)


class _Supervisor:
    def __init__(self, home: str) -> None:
        self.home = home
        os.mkdir(os.path.join(home, "probe"))
        self.script = os.path.join(home, "probe", "repro.py")
        self.channel = Channel()
        self.kernel_log = kernel_log.KernelLog()
        self.host: WarmHost | None = None
        self.verbs: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
            "hello": self.hello,
            "host": self.start_host,
            "script": self.run_script,
            "program": self.run_program,
            "process": lambda request: {"process": processes.describe(request["pid"])},
            "old_log": lambda request: self._scrubbed_log(
                kernel_log.from_journal(request["since"], request["boot"])
            ),
        }

    def hello(self, request: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(OSError):  # another machine need not have our folder
            os.chdir(request["cwd"])
        env = {name: value for name, value in os.environ.items() if name in request["names"]}
        return {"system": system.describe(), "boot": system.boot_id(), "env": env}

    def start_host(self, request: dict[str, Any]) -> dict[str, Any]:
        self._drop_host()
        env = children.environment(request["env"])
        self.host = WarmHost(self.home, self.script, env, request["preload"])
        deadline = time.monotonic() + request["limit"]
        answer = None
        try:
            while answer is None and time.monotonic() < deadline:
                self.channel.wait([self.host.channel.fileno()], deadline - time.monotonic())
                answer = self.host.receive(0)
        except HostGone:
            answer = "the warm host could not import torch"
        if answer == "ready":
            self.host.pids.update(processes.descendants())
            return {"objection": None}
        self._drop_host()
        return {"objection": answer or "the warm host did not start in time"}

    def run_script(self, request: dict[str, Any]) -> dict[str, Any]:
        with open(self.script, "w", encoding="utf-8") as file:
            file.write(request["script"])
        if request["fork"] and self.host:
            try:
                return {**self._watch(self.host.fork(), request), "forked": True}
            except HostGone:
                self._drop_host()
        cold = children.start_cold(self.script, children.environment(request["env"]))
        return {**self._watch(cold, request), "forked": False}

    def run_program(self, request: dict[str, Any]) -> dict[str, Any]:
        env = children.environment(request["env"])
        try:
            child = children.start_program(request["argv"], env, request["stdio"])
        except OSError as error:
            return {"refused": f"cannot start {request['argv'][0]}: {error.strerror}"}
        return {**self._watch(child, request), "forked": False}

    def _watch(self, child: Child, request: dict[str, Any]) -> dict[str, Any]:
        self.kernel_log.mark()
        oom_kills = system.oom_kills()
        try:
            seen = Watch(child, self.channel, request).until_end(self.host.pids if self.host else set())
        finally:
            for pipe in child.pipes:
                os.close(pipe)
        if not seen["survivor"]:
            self._collect(child)
        if child.poll() is None and child.wakers:
            self._drop_host()  # it is still waiting for a child that will not go
        self._reap_orphans()
        seen["stderr"] = system.without_identity(seen["stderr"].replace(self.script, "repro.py"))
        seen["oom_killed"] = seen["status"] == -signal.SIGKILL and system.oom_kills() != oom_kills
        if seen["status"] != 0:
            seen["kernel_log"] = self._scrubbed_log(self.kernel_log.since_mark())
        return seen

    def _collect(self, child: Child) -> None:
        deadline = time.monotonic() + 1
        while child.poll() is None and time.monotonic() < deadline:
            self.channel.wait(child.wakers, 0.05)

    def _reap_orphans(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass

    def _drop_host(self) -> None:
        if self.host:
            self.host.close()
            self.host = None
            processes.kill_descendants()

    def _scrubbed_log(self, log: dict[str, Any]) -> dict[str, Any]:
        return {**log, "lines": [system.without_identity(line) for line in log.get("lines", ())]}
