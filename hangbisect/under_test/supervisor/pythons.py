"""Starting the Pythons that run scripts: as forks of the warm host where that may be, and otherwise anew."""

from __future__ import annotations

import json
import sys
from typing import Mapping, Sequence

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


class Pythons:
    def __init__(self, home: str, channel: Channel) -> None:
        self._home, self._channel = home, channel
        self._host: ForkServer | None = None
        self._host_was_given: tuple[Mapping[str, str], bool] | None = None

    def _command(self, function: str, *arguments: object) -> list[str]:
        return [
            sys.executable,
            "-c",
            _CALL_OF_THE_HOST.format(home=self._home, function=function, arguments=arguments),
        ]

    def load_host(self, env: Mapping[str, str], preload: bool) -> None:
        """Start the warm host, unless it is loading already."""
        if self._host_was_given != (env, preload):
            self._end_host()
            self._host = starting.start_fork_server(lambda handle: self._command("serve", handle, preload), env)
            self._host_was_given = env, preload

    def objection_of_the_host(self, limit: float) -> str:
        """Wait until the host has loaded. Return why it cannot be used, or "" if it can."""
        self._host_was_given = None
        objection = self._wait_for(self._host, limit) if self._host else "this system cannot fork"
        if objection:
            self._end_host()
        return objection

    def _wait_for(self, host: ForkServer, limit: float) -> str:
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

    def start_script(self, script: str, env: Mapping[str, str], *, fork: bool) -> Child:
        """Run a whole script. Without a fork, it runs exactly as the user's repro would."""
        return (fork and self._fork(json.dumps([script]))) or starting.start([sys.executable, script], env)

    def start_in_parts(self, parts: Sequence[str], env: Mapping[str, str], *, fork: bool, preload: bool) -> Child:
        """Run a script whose later part is yet to be written. `parts` are the arguments of `host._run`."""
        paths = json.dumps(parts)
        return (fork and self._fork(paths)) or starting.start(self._command("run", paths, preload), env)

    def _fork(self, paths: str) -> Child | None:
        try:
            return self._host.fork(paths) if self._host else None
        except ForkServerGone:
            self._end_host()
            return None

    def release(self, child: Child) -> None:
        """Take the status of a child that has ended or been killed, and close it."""
        waited = Stopwatch()
        self._channel.wait(0)  # several slow kills in a row must not look like a lost link
        while child.poll() is None and waited.read() < 1:
            self._channel.wait(0.05, child.wakeups(for_output=False))
        child.close()

    def _end_host(self) -> None:
        if self._host:
            self._host.close()
            self._host = None
