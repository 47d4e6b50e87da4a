"""The fork server, on both sides of its socket.

It first sends "ready" or an objection. Then, for each message with a pair of pipes, it sends a pid, and when that
fork has ended, the pid and its status.
"""

from __future__ import annotations

import array
import contextlib
import os
import select
import signal
import socket
import subprocess
from typing import Callable, Mapping, Sequence

from ..interface import STDERR, STDOUT, ForkServerGone, Wakeup
from . import children, this_process

_READY = "ready"
_FORK_SECONDS = 10
_LONGEST_MESSAGE = 2**14


class LinuxForkServer:
    def __init__(self, command: Callable[[int], list[str]], env: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._process = children.popen(
                command(theirs.fileno()), env, [subprocess.DEVNULL] * 3, [theirs.fileno()]
            )
        self.is_gone = False
        self._statuses: dict[int, int] = {}  # the exit statuses of forks, until their `Child` asks
        self._pids = {self._process.pid}  # its own pid, and those that its imports have started
        children.fork_server_pids.update(self._pids)

    def wakeups(self) -> list[Wakeup]:
        return [] if self.is_gone else [self._socket.fileno()]

    def objection(self) -> str | None:
        message = self._receive(0)
        if message != _READY:
            return message
        self._pids.update(task.id for task in children.unclaimed())
        children.fork_server_pids.update(self._pids)
        return ""

    def _receive(self, seconds: float) -> str | None:
        """Return the server's next message, or None if none comes in that time."""
        if not self.is_gone and not select.select([self._socket], [], [], seconds)[0]:
            return None
        with contextlib.suppress(OSError):
            if message := self._socket.recv(1024):
                return message.decode()
        self.is_gone = True
        raise ForkServerGone

    def fork(self, message: str) -> children.LinuxChild:
        (out, out_end), (err, err_end) = os.pipe(), os.pipe()
        try:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [out_end, err_end]))
            self._socket.sendmsg([message.encode()], [rights])
            pid = int(self._receive_past_statuses(_FORK_SECONDS) or "")  # the fork sends it before it runs anything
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

    def _receive_past_statuses(self, seconds: float) -> str | None:
        """Store any exit statuses that have arrived, and return the next message that is not one."""
        while (message := self._receive(seconds)) and " " in message:
            pid, status = map(int, message.split())
            self._statuses[pid] = status
        return message

    def _status_of(self, pid: int) -> int | None:
        with contextlib.suppress(ForkServerGone):
            self._receive_past_statuses(0)
        if self.is_gone and pid not in self._statuses:
            # Its child is adopted by us a moment later, and runs on to its own end.
            with contextlib.suppress(ChildProcessError):
                return children.exit_status(pid, wait=False)
        return self._statuses.pop(pid, None)

    def close(self) -> None:
        self.is_gone = True
        self._socket.close()
        children.fork_server_pids.difference_update(self._pids)
        children.kill_all(children.unclaimed)


def serve_forks(handle: int, objection: str) -> str:
    channel, supervisor = socket.socket(fileno=handle), os.getppid()
    channel.send((objection or _READY).encode())
    if objection:
        os._exit(0)
    message, pipes = _fork_when_asked(channel)
    os.setsid()
    this_process.allow_sampling_by(supervisor)
    channel.send(b"%d" % os.getpid())
    channel.close()
    for stream, pipe in zip((STDOUT, STDERR), pipes):
        os.dup2(pipe, stream)
        os.close(pipe)
    return message


def _fork_when_asked(channel: socket.socket) -> tuple[str, Sequence[int]]:
    """Return, in each fork, the message and the pipes that came with the request for it."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    handler = signal.signal(signal.SIGCHLD, lambda *_: None)  # so that a fork's end wakes us
    forks: set[int] = set()
    while True:
        if signals in select.select([signals, channel.fileno()], [], [])[0]:
            os.read(signals, 4096)
            _report_ended(forks, channel)
            continue
        message, rights, _, _ = channel.recvmsg(_LONGEST_MESSAGE, socket.CMSG_SPACE(8))
        if not rights:
            os._exit(0)
        pipes = array.array("i", rights[0][2])
        pid = os.fork()
        if pid == 0:
            break
        forks.add(pid)
        for pipe in pipes:
            os.close(pipe)
    signal.signal(signal.SIGCHLD, handler)
    signal.set_wakeup_fd(-1)
    os.close(signals)
    os.close(wakeup)
    return message.decode(), pipes


def _report_ended(forks: set[int], channel: socket.socket) -> None:
    for pid in list(forks):
        if (status := children.exit_status(pid, wait=False)) is not None:
            channel.send(b"%d %d" % (pid, status))
            os.waitpid(pid, 0)
            forks.remove(pid)
