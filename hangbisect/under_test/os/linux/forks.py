"""The fork server, on both sides of its socket.

It first sends "ready" or an objection. Then, for each pair of pipes, it sends a pid and later a status.
"""

from __future__ import annotations

import array
import contextlib
import os
import select
import socket
import subprocess
from typing import Callable, Mapping

from ..interface import STDERR, STDOUT, ForkServerGone, Wakeup
from . import children, this_process

_READY = "ready"
_FORK_SECONDS = 10


class LinuxForkServer:
    def __init__(self, command: Callable[[int], list[str]], env: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._process = children.popen(
                command(theirs.fileno()), env, [subprocess.DEVNULL] * 3, [theirs.fileno()]
            )
        self.is_gone = False

    def wakeups(self) -> list[Wakeup]:
        return [] if self.is_gone else [self._socket.fileno()]

    def objection(self) -> str | None:
        message = self._receive(0)
        if message != _READY:
            return message
        children.fork_server_pids.update(task.id for task in children.unclaimed())
        return ""

    def _receive(self, seconds: float) -> str | None:
        """Return its next message, or None if none comes in that time."""
        if not self.is_gone and not select.select([self._socket], [], [], seconds)[0]:
            return None
        with contextlib.suppress(OSError):
            if message := self._socket.recv(1024):
                return message.decode()
        self.is_gone = True
        raise ForkServerGone

    def fork(self) -> children.LinuxChild:
        (out, out_end), (err, err_end) = os.pipe(), os.pipe()
        try:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [out_end, err_end]))
            self._socket.sendmsg([b"f"], [rights])
            pid = int(self._receive(_FORK_SECONDS) or "")  # the fork sends it before it runs anything
        except (OSError, ValueError) as error:
            raise ForkServerGone from error
        finally:
            os.close(out_end)
            os.close(err_end)
        status: int | None = None

        def poll() -> int | None:
            nonlocal status
            if status is None:
                status = self._status_of(pid)
            return status

        return children.LinuxChild(pid, {STDOUT: out, STDERR: err}, poll, fork_server_wakeups=self.wakeups)

    def _status_of(self, pid: int) -> int | None:
        try:
            message = self._receive(0)
        except ForkServerGone:
            # Its child is adopted by us a moment later, and runs on to its own end.
            with contextlib.suppress(ChildProcessError):
                return children.exit_status(pid, wait=False)
            return None
        return None if message is None else int(message)

    def close(self) -> None:
        self.is_gone = True
        self._socket.close()
        children.fork_server_pids.clear()
        children.kill_all(children.unclaimed)


def serve_forks(handle: int, objection: str) -> None:
    channel, supervisor = socket.socket(fileno=handle), os.getppid()
    channel.send((objection or _READY).encode())
    while True:
        _, rights, _, _ = channel.recvmsg(1, socket.CMSG_SPACE(8))
        if not rights:
            os._exit(0)
        pipes = array.array("i", rights[0][2])
        pid = os.fork()
        if pid == 0:
            break
        for pipe in pipes:
            os.close(pipe)
        channel.send(str(children.exit_status(pid, wait=True)).encode())
        os.waitpid(pid, 0)
    os.setsid()
    this_process.allow_sampling_by(supervisor)
    channel.send(b"%d" % os.getpid())
    channel.close()
    for stream, pipe in zip((STDOUT, STDERR), pipes):
        os.dup2(pipe, stream)
        os.close(pipe)
