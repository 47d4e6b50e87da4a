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

from ..os import linux

_HOST = """\
import sys
sys.path[:] = [{!r}, *filter(None, sys.path)]
from hangbisect_remote.supervisor.host import serve
serve({}, {!r}, {})
"""
_FORK_SECONDS = 10


class Child(NamedTuple):
    pid: int
    pipes: dict[int, int]  # our ends of its stdout (1) and stderr (2)
    poll: Callable[[], int | None]
    wakers: Callable[[], list[int]] = list  # descriptors that are readable when it has ended, besides SIGCHLD
    forked: bool = False

    def close(self) -> None:
        for pipe in self.pipes.values():
            os.close(pipe)


class HostGone(Exception):
    pass


def environment(changes: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


def _popen(
    argv: list[str], env: dict[str, str], stdio: list[int], keep: tuple[int, ...] = ()
) -> subprocess.Popen[bytes]:
    supervisor = os.getpid()
    return subprocess.Popen(
        argv,
        env=env,
        stdin=stdio[0],
        stdout=stdio[1],
        stderr=stdio[2],
        pass_fds=keep,
        start_new_session=True,
        preexec_fn=lambda: linux.allow_sampling_by(supervisor),
    )


def start(argv: list[str], env: dict[str, str], stdin_and_stdout: list[int] | None = None) -> Child:
    """Its stderr is always ours to read. It is a terminal if the stdout that it inherits is one."""
    stdin, stdout = stdin_and_stdout or (subprocess.DEVNULL, None)
    ends = {1: os.pipe()} if stdout is None else {}
    ends[2] = linux.terminal_like(stdout) if stdout is not None and os.isatty(stdout) else os.pipe()
    try:
        process = _popen(argv, env, [stdin, ends[1][1] if stdout is None else stdout, ends[2][1]])
    finally:
        for _, theirs in ends.values():
            os.close(theirs)
    return Child(process.pid, {stream: ours for stream, (ours, _) in ends.items()}, process.poll)


class WarmHost:
    def __init__(self, home: str, script: str, env: dict[str, str], preload: bool) -> None:
        self.socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            argv = [sys.executable, "-c", _HOST.format(home, theirs.fileno(), script, preload)]
            self._process = _popen(argv, env, [subprocess.DEVNULL] * 3, (theirs.fileno(),))
        self.pids = {self._process.pid}
        self.gone = False

    def receive(self, seconds: float) -> str | None:
        """None if it has nothing to say yet."""
        if not select.select([self.socket], [], [], seconds)[0]:
            return None
        with contextlib.suppress(OSError):
            message = self.socket.recv(1024)
            if message:
                return message.decode()
        self.gone = True
        raise HostGone

    def fork(self) -> Child:
        """The child gives its pid before it runs the script, so after HostGone nothing of the script has run."""
        (out, out_end), (err, err_end) = os.pipe(), os.pipe()
        try:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [out_end, err_end]))
            self.socket.sendmsg([b"f"], [rights])
            pid = int(self.receive(_FORK_SECONDS) or "")
        except (OSError, ValueError) as error:
            raise HostGone from error
        finally:
            os.close(out_end)
            os.close(err_end)
        status: int | None = None

        def poll() -> int | None:
            nonlocal status
            if status is None:
                status = self._status_of(pid)
            return status

        return Child(pid, {1: out, 2: err}, poll, lambda: [] if self.gone else [self.socket.fileno()], forked=True)

    def _status_of(self, pid: int) -> int | None:
        try:
            message = self.receive(0)
        except HostGone:
            # Its child is adopted by us a moment later, and runs on to its own end.
            with contextlib.suppress(ChildProcessError):
                return linux.exit_status(pid, wait=False)
            return None
        return None if message is None else int(message)

    def close(self) -> None:
        for pid in self.pids:
            linux.send(pid, signal.SIGKILL)
        self.socket.close()
