"""Starting processes: the supervisor's children and helpers, and short commands."""

from __future__ import annotations

import _winapi
import contextlib
import msvcrt
import os
import signal
import subprocess
import tempfile
import threading
import time
from typing import Callable, Iterator, Mapping, Sequence

from ...workaround.on_windows import CMD
from ..interface import ForkServer
from . import children, helpers, win32
from .children import KILL_SECONDS as KILL_SECONDS
from .children import stands_in_for_a_console as stands_in_for_a_console
from .children import start as start
from .helpers import interrupt_helper as interrupt_helper
from .helpers import start_helper as start_helper
from .job_objects import JobObject
from .programs import Program

IMPORT_SECONDS = 90.0  # a virus scanner may read gigabytes of DLLs first
_NO_ERROR_DIALOGS = 0x8003  # for a crash, a missing DLL and a missing disk. Children inherit it
_UTF_8 = 65001


def contain(supervise: Callable[[], None], clean_up: Callable[[], None]) -> None:
    # This job is never closed, so Windows kills what is in it when we end, in whatever way.
    JobObject().add(_winapi.GetCurrentProcess())
    win32.SetErrorMode(_NO_ERROR_DIALOGS)
    win32.SetConsoleCtrlHandler(None, False)  # whoever started us may have turned Ctrl-C off for all below
    signal.signal(signal.SIGINT, lambda *_: None)
    try:
        supervise()
    finally:
        for helper in list(helpers.running):
            helper.kill()
        for child in list(children.open_children):
            child.kill()
            child.close()
        clean_up()


def containing_pid() -> int:
    return os.getpid()


def usable_cores() -> int:
    return os.cpu_count() or 1


def free_memory() -> int:
    memory = win32.memory_status()
    return min(memory.free, memory.free_to_commit)


def start_fork_server(command: Callable[[int], list[str]], env: Mapping[str, str]) -> ForkServer | None:
    return None


def serve_forks(handle: int, objection: str) -> str:
    raise OSError("Windows cannot fork")


class _NamedPipe:
    def __init__(self, path: str) -> None:
        self.path = path
        outbound, room = 2, 4096
        self._handle = _winapi.CreateNamedPipe(path, outbound | _winapi.FILE_FLAG_OVERLAPPED, 0, 1, room, 0, 0, 0)
        self._connecting = _winapi.ConnectNamedPipe(self._handle, overlapped=True)

    def send_line(self) -> None:
        # Nothing can be written before the reader has come, and our caller must not wait for that.
        threading.Thread(target=self._send_when_connected, daemon=True).start()

    def _send_when_connected(self) -> None:
        with contextlib.suppress(OSError):
            self._connecting.GetOverlappedResult(True)
            _winapi.WriteFile(self._handle, b"\n", overlapped=True)[0].GetOverlappedResult(True)

    def close(self) -> None:
        self._connecting.cancel()
        _winapi.CloseHandle(self._handle)


def line_pipe(folder: str) -> _NamedPipe:
    return _NamedPipe(rf"\\.\pipe\hangbisect-{os.urandom(8).hex()}")


@contextlib.contextmanager
def shared_streams(fds: Sequence[int]) -> Iterator[list[int]]:
    us = _winapi.GetCurrentProcess()
    with contextlib.ExitStack() as opened:
        copies = []
        for handle in map(msvcrt.get_osfhandle, fds):
            if win32.console_mode(handle) is None:
                copies.append(_winapi.DuplicateHandle(us, handle, us, 0, True, _winapi.DUPLICATE_SAME_ACCESS))
                opened.callback(_winapi.CloseHandle, copies[-1])
            else:
                copies.append(children.CONSOLE)
        if copies[-1:] == [children.CONSOLE]:  # the program's output is passed on as bytes
            opened.callback(win32.SetConsoleOutputCP, win32.GetConsoleOutputCP())
            win32.SetConsoleOutputCP(_UTF_8)
        yield copies


def shell_command(line: str) -> list[str]:
    return [*CMD, line]


def text_of(output: bytes) -> str:
    text = output.decode(errors="replace")
    # The first letter may have been cut in half.
    is_utf_8 = "\ufffd" not in text.lstrip("\ufffd")
    return (text if is_utf_8 else output.decode("mbcs", "replace")).replace("\r\n", "\n")


def run_bounded(
    argv: list[str], seconds: float, cwd: str | None = None, give_up: Callable[[], bool] = lambda: False
) -> tuple[int | None, str]:
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryFile() as output, contextlib.closing(JobObject(ends_with_us=False)) as job:
        first = job.start(argv, os.environ, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=cwd)
        command = Program(job, first)
        while command.poll() is None and time.monotonic() < deadline and not give_up():
            time.sleep(0.005)
        status = command.poll()
        if status is None:
            job.kill(1)
        output.seek(max(0, output.seek(0, os.SEEK_END) - 2**20))
        return status, text_of(output.read(2**20))
