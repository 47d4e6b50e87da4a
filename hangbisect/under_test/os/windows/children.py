"""A tree of processes that we started and that none can leave. Its output always comes through pipes."""

from __future__ import annotations

import _winapi
import contextlib
import msvcrt
import os
import signal
import subprocess
import sys
import tempfile
from typing import IO, Collection, Iterator, Mapping, Sequence

from ...common.protocol import ProcessState
from ...workaround.on_windows import keys_for, startup_for_embedded_pythons
from ..interface import STDERR, STDOUT, Task, Wakeup
from . import win32
from .job_objects import JobObject
from .programs import Program
from .this_process import CONSOLE_PIPES
from .threaded_pipes import Reader

KILL_SECONDS = 5.0
CONSOLE = 0  # in place of the handle of a stream that is the user's console, which the supervisor's cannot share
_CONSOLE_OR_NUL = 2  # FILE_TYPE_CHAR
_LAST_OUTPUT_SECONDS = 0.5
open_children: set[WindowsChild] = set()


class WindowsChild:
    forked = False
    output_paths: Collection[str] = ()

    def __init__(self, argv: list[str], env: dict[str, str], stdin: int) -> None:
        self._readers: dict[int, Reader] = {}
        self._notes: list[str] = []
        self._encoding = "utf-8" if CONSOLE_PIPES in env else "mbcs"  # as the program's own output has it
        self._has_fallen_silent = False
        with contextlib.ExitStack() as held, contextlib.ExitStack() as theirs:
            held.callback(self._close_readers)
            held.enter_context(startup_for_embedded_pythons(argv, env, self._notes.append))
            self._job = held.enter_context(contextlib.closing(JobObject()))
            ends = {}
            for stream in (STDOUT, STDERR):
                ours, ends[stream] = os.pipe()
                theirs.callback(os.close, ends[stream])
                self._readers[stream] = Reader(ours)
            first = self._job.start(argv, env, stdin=stdin, stdout=ends[STDOUT], stderr=ends[STDERR])
            self._held = held.pop_all()
        self.pid, self._program = first.pid, Program(self._job, first)
        open_children.add(self)

    def poll(self) -> int | None:
        return self._program.poll()

    def processes(self) -> list[Task]:
        return self._job.members()

    def wakeups(self, *, for_output: bool) -> list[Wakeup]:
        # The handle of a process that has ended would end every later wait at once.
        end = [self._program.handle] if self._program.status is None else []
        return [*end, *(reader.ready for reader in self._readers.values())] if for_output else end

    def read_output(self) -> list[tuple[int, bytes]]:
        pieces = [(STDERR, f"hangbisect: {note}\r\n".encode(self._encoding, "replace")) for note in self._notes]
        self._notes.clear()
        pieces += self._take()
        # What a process wrote just before its end may still be on its way through the threads.
        while not pieces and self._readers and not self._has_fallen_silent and self.poll() is not None:
            events = [reader.ready for reader in self._readers.values()]
            self._has_fallen_silent = not win32.wait_for_any(events, _LAST_OUTPUT_SECONDS)
            pieces = self._take()
        return pieces

    def _take(self) -> list[tuple[int, bytes]]:
        taken = {stream: reader.take() for stream, reader in self._readers.items()}
        for stream in (stream for stream, data in taken.items() if data is None):
            self._readers.pop(stream).close()
        return [(stream, data) for stream, data in taken.items() if data]

    def end_of_stdout_file(self, size: int) -> bytes:
        return b""

    def interrupt(self) -> None:
        # Ctrl-C can go only to a whole console. The supervisor has its own, and ignores it.
        win32.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)

    def abort(self, pid: int) -> None:
        with win32.opened_process(pid, _winapi.PROCESS_ALL_ACCESS) as process, contextlib.suppress(OSError):
            _winapi.TerminateProcess(process or 0, 1)  # no signal can make it print its stacks

    def kill(self) -> ProcessState | None:
        return self._job.kill(KILL_SECONDS)

    def close(self) -> None:
        open_children.discard(self)
        self._held.close()

    def _close_readers(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()


def stands_in_for_a_console(streams: Sequence[int] | None) -> bool:
    return bool(streams and streams[1] == CONSOLE)


def start(argv: list[str], env: Mapping[str, str], streams: Sequence[int] | None = None) -> WindowsChild:
    if stands_in_for_a_console(streams):
        env = {**env, CONSOLE_PIPES: str(os.getpid())}
    elif not streams:
        # Into a pipe, Python would fail at a letter that the legacy code page lacks.
        env = {"PYTHONIOENCODING": ":backslashreplace", **env}
    real_python = getattr(sys, "_base_executable", sys.executable)
    if argv[0] == sys.executable != real_python:
        # A venv's python.exe only starts the real one, whose pid we need. This is how multiprocessing avoids it.
        argv, env = [real_python, *argv[1:]], {**env, "__PYVENV_LAUNCHER__": sys.executable}
    if not streams:
        return WindowsChild(argv, dict(env), subprocess.DEVNULL)
    with _input_for(argv, streams[0]) as file:
        return WindowsChild(argv, dict(env), file.fileno())


@contextlib.contextmanager
def _input_for(argv: list[str], stdin: int) -> Iterator[IO[bytes]]:
    """Yield the user's own input if it is a file or a pipe, or else a file that stands in for the keyboard."""
    if stdin != CONSOLE and win32.GetFileType(stdin) != _CONSOLE_OR_NUL:
        us = _winapi.GetCurrentProcess()
        copy = _winapi.DuplicateHandle(us, stdin, us, 0, False, _winapi.DUPLICATE_SAME_ACCESS)
        with open(msvcrt.open_osfhandle(copy, os.O_NOINHERIT), "rb", buffering=0) as file:
            yield file
    else:
        with tempfile.TemporaryFile(buffering=0) as keys:
            keys.write(keys_for(argv))
            keys.seek(0)
            yield keys
