"""Starts the Pythons that run scripts: as forks of the warm host where possible, and otherwise as new processes."""

from __future__ import annotations

import json
import sys
from typing import Mapping, Sequence

from ..common.protocol import RunScript
from ..common.stopwatch import Stopwatch
from ..os import starting
from ..os.interface import Child, ForkServer, ForkServerGone
from .channel import Channel

_CALL_OF_THE_HOST = """\
import sys
sys.path[:] = [{home!a}, *filter(None, sys.path)]
from hangbisect_remote.supervisor import host
host.{function}(*{arguments!a})
"""
# A workaround's fake tensors import all of this, which takes as long as torch itself.
FOR_WORKAROUNDS = ("torch", "torch._dynamo")


def modules(preload: bool) -> tuple[str, ...]:
    return ("torch",) if preload else ()


def _command(home: str, function: str, *arguments: object) -> list[str]:
    return [sys.executable, "-c", _CALL_OF_THE_HOST.format(home=home, function=function, arguments=arguments)]


class Host:
    """A warm host, from its start to its end. It can be started again."""

    def __init__(self, home: str, channel: Channel) -> None:
        self._home, self._channel = home, channel
        self._server: ForkServer | None = None
        self._loading: tuple[Mapping[str, str], Sequence[str]] | None = None

    def load(self, env: Mapping[str, str], preload: Sequence[str]) -> None:
        """Start the host, unless it is loading already."""
        if self._loading != (env, preload):
            self._end()
            self._server = starting.start_fork_server(lambda end: _command(self._home, "serve", end, preload), env)
            self._loading = env, preload

    def objection(self, limit: float) -> str:
        """Wait until the host has loaded. Return why it cannot be used, or "" if it can."""
        is_loading, self._loading = self._loading is not None, None
        if self._server is None:
            return "this system cannot fork"
        objection = self._wait_for(self._server, limit) if is_loading else ""
        if objection:
            self._end()
        return objection

    def _wait_for(self, server: ForkServer, limit: float) -> str:
        waited = Stopwatch()
        while waited.read() < limit:
            self._channel.wait(0.25, server.wakeups())
            try:
                objection = server.objection()
            except ForkServerGone:
                return "the warm host could not import torch"
            if objection is not None:
                return objection
        return "the warm host did not start in time"

    def fork(self, parts: Sequence[str]) -> Child | None:
        """Return a fork that runs `parts`, which are the arguments of `host._run`. None if the host is gone."""
        try:
            return self._server.fork(json.dumps(parts)) if self._server else None
        except ForkServerGone:
            self._end()
            return None

    def _end(self) -> None:
        if self._server:
            self._server.close()
            self._server = None


class Pythons:
    def __init__(self, home: str, channel: Channel) -> None:
        self._home, self._channel = home, channel
        self.host, self.host_for_workarounds = Host(home, channel), Host(home, channel)

    def start_script(self, script: str, env: Mapping[str, str], request: RunScript) -> Child:
        """Run a whole script. Without a fork, it runs exactly as the user's repro would."""
        hosts = [self.host] if request.fork else []
        if hosts and request.has_workaround and not self.host_for_workarounds.objection(request.limits["start-up"]):
            hosts.insert(0, self.host_for_workarounds)
        forks = filter(None, (host.fork([script]) for host in hosts))
        return next(forks, None) or starting.start([sys.executable, script], env)

    def start_in_parts(self, parts: Sequence[str], env: Mapping[str, str], *, fork: bool, preload: bool) -> Child:
        """Run a script whose later part is yet to be written. `parts` are the arguments of `host._run`."""
        command = _command(self._home, "run", json.dumps(parts), modules(preload))
        return (fork and self.host.fork(parts)) or starting.start(command, env)

    def release(self, child: Child) -> None:
        """Collect the exit status of a child that has ended or been killed, and close it."""
        waited = Stopwatch()
        self._channel.wait(0)  # several slow kills in a row must not look like a lost connection
        while child.poll() is None and waited.read() < 1:
            self._channel.wait(0.05, child.wakeups(for_output=False))
        child.close()
