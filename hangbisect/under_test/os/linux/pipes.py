"""The two ends of the connection to a supervisor, as pipes that are read and written only when they are ready."""

from __future__ import annotations

import collections
import contextlib
import os
import select
import selectors
import signal
import subprocess
from typing import Mapping, Sequence

from ..interface import STDOUT, ParentGone, Wakeup
from .children import KILL_SECONDS
from .processes import send_signal

_STDIN = 0
_STDERR_KEPT = 4096


class _ToParent:
    def __init__(self) -> None:
        self.backlog = 0
        self._pieces: collections.deque[bytes] = collections.deque()
        self._is_closed = False
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # so that a child's end wakes us
        for signum in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(signum, self._close)

    def _close(self, *_: object) -> None:
        self._is_closed = True

    def send(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self.backlog += len(piece)
        self._write()

    def _write(self) -> None:
        # A pipe that select calls writable takes a piece whole, without blocking. A terminal may take less.
        while self._pieces and select.select([], [STDOUT], [], 0)[1]:
            piece = self._pieces.popleft()
            try:
                written = os.write(STDOUT, piece)
            except OSError as error:
                raise ParentGone from error
            self.backlog -= written
            if written < len(piece):
                self._pieces.appendleft(piece[written:])

    def wait(self, wakeups: Sequence[Wakeup], seconds: float) -> bytes:
        writers = [STDOUT] if self._pieces else []
        ready = select.select([_STDIN, self._signals, *wakeups], writers, [], max(0, seconds))[0]
        self._write()
        if self._signals in ready:
            os.read(self._signals, 4096)
        data = os.read(_STDIN, 2**20) if _STDIN in ready else b""
        if self._is_closed or (_STDIN in ready and not data):
            raise ParentGone
        return data


class _ToSupervisor:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.stderr = b""
        self.status: int | None = None
        self._process, self._outgoing = process, bytearray()
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        os.set_blocking(self._stdin.fileno(), False)
        self._selector = selectors.PollSelector()
        for output in (self._stdout, self._stderr):
            self._selector.register(output, selectors.EVENT_READ)

    def send(self, data: bytes) -> None:
        self._outgoing += data

    def exchange(self, seconds: float) -> bytes | None:
        if self._outgoing:
            try:
                del self._outgoing[: os.write(self._stdin.fileno(), self._outgoing)]
            except BlockingIOError:
                pass
            except OSError:
                self._outgoing.clear()  # it has gone, and its output will say why
        output: bytes | None = b""
        for key, _ in self._selector.select(0.001 if self._outgoing else seconds):
            data = os.read(key.fd, 2**16)
            if key.fileobj is self._stdout:
                output = data or None
            elif data:
                self.stderr = (self.stderr + data)[-_STDERR_KEPT:]
            else:
                self._selector.unregister(key.fileobj)
        return output

    def close(self) -> None:
        if self._stdin.closed:
            return
        with contextlib.suppress(OSError):
            self._stdin.close()
        # Each of the supervisor's two processes may wait for a probe that will not die.
        for seconds, then in ((2 * KILL_SECONDS + 1, signal.SIGTERM), (2, signal.SIGKILL), (1, signal.SIGKILL)):
            try:
                self.status = self._process.wait(seconds)
                break
            except subprocess.TimeoutExpired:
                send_signal(-self._process.pid, then)
        os.set_blocking(self._stderr.fileno(), False)
        self.stderr += self._stderr.read(_STDERR_KEPT) or b""
        self._stdout.close()
        self._stderr.close()


def to_parent() -> _ToParent:
    return _ToParent()


def to_supervisor(argv: list[str], env: Mapping[str, str], cwd: str, streams: Sequence[int]) -> _ToSupervisor:
    pipe = subprocess.PIPE
    return _ToSupervisor(
        subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd=cwd, pass_fds=streams, start_new_session=True
        )
    )
