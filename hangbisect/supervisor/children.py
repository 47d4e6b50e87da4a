"""The ways to start a probe. Each gives the same thing to watch: a pid, output pipes and a status."""

from __future__ import annotations

import array
import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
from typing import Callable, Mapping, NamedTuple

from . import processes

_HOST = """\
import sys
sys.path[:] = [{!r}, *filter(None, sys.path)]
from hangbisect_far.host import serve
serve({}, {!r}, {})
"""
_FORK_SECONDS = 10


class Child(NamedTuple):
    pid: int
    pipes: list[int]  # stdout and stderr, or none for a program that keeps the user's own
    poll: Callable[[], int | None]
    wakers: list[int]  # readable when it has ended, besides SIGCHLD


class HostGone(Exception):
    pass


def environment(changes: Mapping[str, str | None]) -> dict[str, str]:
    # With faulthandler on, SIGABRT makes any Python print its stack: a fork, a cold start or a user's command.
    merged = {**os.environ, "PYTHONFAULTHANDLER": "1", **changes}
    return {name: value for name, value in merged.items() if value is not None}


def _popen(argv: list[str], env: dict[str, str], stdio: list[int], keep: tuple[int, ...] = ()) -> Child:
    process = subprocess.Popen(
        argv,
        env=env,
        stdin=stdio[0],
        stdout=stdio[1],
        stderr=stdio[2],
        pass_fds=keep,
        start_new_session=True,
        preexec_fn=processes.die_with_parent,
    )
    return Child(process.pid, [], process.poll, [])


def start_cold(script: str, env: dict[str, str]) -> Child:
    (out, out_end), (err, err_end) = os.pipe(), os.pipe()
    try:
        child = _popen([sys.executable, script], env, [subprocess.DEVNULL, out_end, err_end])
    finally:
        os.close(out_end)
        os.close(err_end)
    return child._replace(pipes=[out, err])


def start_program(argv: list[str], env: dict[str, str], stdio: list[int]) -> Child:
    return _popen(argv, env, stdio)


class WarmHost:
    def __init__(self, home: str, script: str, env: dict[str, str], preload: bool) -> None:
        self.channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            argv = [sys.executable, "-c", _HOST.format(home, theirs.fileno(), script, preload)]
            self.process = _popen(argv, env, [subprocess.DEVNULL] * 3, (theirs.fileno(),))
        self.pids = {self.process.pid}

    def receive(self, seconds: float) -> str | None:
        """None if it has nothing to say yet."""
        if not select.select([self.channel], [], [], seconds)[0]:
            return None
        with contextlib.suppress(OSError):
            message = self.channel.recv(1024)
            if message:
                return message.decode()
        raise HostGone

    def fork(self) -> Child:
        (out, out_end), (err, err_end) = os.pipe(), os.pipe()
        try:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [out_end, err_end]))
            self.channel.sendmsg([b"f"], [rights])
            pid = int(self.receive(_FORK_SECONDS) or "")
        except (OSError, ValueError) as error:
            raise HostGone from error
        finally:
            os.close(out_end)
            os.close(err_end)
        ended: list[int] = []

        def poll() -> int | None:
            message = None if ended else self.receive(0)
            if message is not None:
                raw = int(message)
                ended.append(-os.WTERMSIG(raw) if os.WIFSIGNALED(raw) else os.WEXITSTATUS(raw))
            return ended[0] if ended else None

        return Child(pid, [out, err], poll, [self.channel.fileno()])

    def close(self) -> None:
        for pid in self.pids:
            processes.send(pid, signal.SIGKILL)
        self.channel.close()
