"""The two ends of the connection to a supervisor."""

from __future__ import annotations

import contextlib
import os
import subprocess
from typing import Mapping, Sequence

from ...workaround.on_windows import windows_command_line
from ..interface import STDOUT, ParentGone, Wakeup
from . import win32
from .children import KILL_SECONDS
from .threaded_pipes import Reader, Writer

_STDIN = 0
_STDERR_KEPT = 4096


class _ToParent:
    def __init__(self) -> None:
        self._input, self._output = Reader(os.dup(_STDIN)), Writer(os.dup(STDOUT))
        # While a thread reads a pipe, even a look at that pipe blocks, and a DLL looks at stdin as it loads.
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), _STDIN)

    @property
    def backlog(self) -> int:
        return self._output.backlog

    def send(self, piece: bytes) -> None:
        self._output.send(piece)

    def wait(self, wakeups: Sequence[Wakeup], seconds: float) -> bytes:
        win32.wait_for_any([self._input.ready, *wakeups], seconds)
        data = self._input.take()
        if data is None or self._output.is_broken:
            raise ParentGone
        return data


class _ToSupervisor:
    def __init__(self, process: subprocess.Popen[bytes], stdin: int, stdout: int, stderr: int) -> None:
        self.stderr = b""
        self.status: int | None = None
        self._process, self._is_closed = process, False
        self._stdin, self._stdout, self._stderr = Writer(stdin), Reader(stdout), Reader(stderr)
        self._wakeups = [self._stdout.ready, self._stderr.ready]

    def send(self, data: bytes) -> None:
        self._stdin.send(data)

    def exchange(self, seconds: float) -> bytes | None:
        win32.wait_for_any(self._wakeups, seconds)
        self._take_stderr()
        return self._stdout.take()

    def _take_stderr(self) -> None:
        data = self._stderr.take()
        self.stderr = (self.stderr + (data or b""))[-_STDERR_KEPT:]
        if data is None:
            self._wakeups = [self._stdout.ready]

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._stdin.close()
        self._stdout.close()
        for seconds in (2 * KILL_SECONDS + 1, 1):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.status = self._process.wait(seconds)
                break
            self._process.kill()  # its jobs end with it
        win32.wait_for_any([self._stderr.ready], 0.1)
        self._take_stderr()
        self._stderr.close()


def to_parent() -> _ToParent:
    return _ToParent()


def to_supervisor(argv: list[str], env: Mapping[str, str], cwd: str, streams: Sequence[int]) -> _ToSupervisor:
    (their_stdin, stdin), (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe(), os.pipe()
    env = dict(env)
    with contextlib.ExitStack() as theirs, contextlib.ExitStack() as on_error:
        for their_end, our_end in ((their_stdin, stdin), (their_stdout, stdout), (their_stderr, stderr)):
            theirs.callback(os.close, their_end)
            on_error.callback(os.close, our_end)
        process = subprocess.Popen(
            windows_command_line(argv, env),
            stdin=their_stdin,
            stdout=their_stdout,
            stderr=their_stderr,
            env=env,
            cwd=cwd,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(filter(None, streams))}),
            # With a hidden console of its own, neither Ctrl-C nor the closing of the user's window reaches it.
            creationflags=subprocess.CREATE_NO_WINDOW,
        )
        on_error.pop_all()
    return _ToSupervisor(process, stdin, stdout, stderr)
