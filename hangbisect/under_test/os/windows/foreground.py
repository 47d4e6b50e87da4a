"""A program that runs in our place: on our console, and needing nothing of us."""

from __future__ import annotations

import contextlib
import signal
import threading
from typing import Mapping

from ...common.protocol import ProcessState
from ..interface import STDERR, STDOUT
from .children import KILL_SECONDS
from .job_objects import JobObject
from .programs import Program

_STDIN = 0


class _ConsoleProgram:
    def __init__(self, argv: list[str], env: Mapping[str, str], stdout: int) -> None:
        with contextlib.ExitStack() as opened:
            self._job = opened.enter_context(contextlib.closing(JobObject(ends_with_us=False)))
            first = self._job.start(argv, env, stdin=_STDIN, stdout=stdout, stderr=STDERR, close_fds=False)
            if threading.current_thread() is threading.main_thread():
                for signum in (signal.SIGINT, signal.SIGBREAK):  # the console sends these to the program too
                    before = signal.signal(signum, lambda *_: None)
                    opened.callback(signal.signal, signum, before or signal.SIG_DFL)
            self._opened = opened.pop_all()
        self.pid, self._program = first.pid, Program(self._job, first)

    def poll(self) -> int | None:
        return self._program.poll()

    def roots(self) -> list[int]:
        return self._program.roots()

    def end_of_stderr(self) -> str | None:
        return None

    def end(self) -> ProcessState | None:
        return self._job.kill(KILL_SECONDS)  # a polite request would be Ctrl-C, which goes to the whole console

    def close(self) -> None:
        self._opened.close()


def start(argv: list[str], env: Mapping[str, str], stdout: int = STDOUT) -> _ConsoleProgram:
    return _ConsoleProgram(argv, env, stdout)
