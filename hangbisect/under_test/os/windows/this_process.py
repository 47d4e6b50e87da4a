"""Hooks and settings for the calling process. Windows has no forks, and ends a process by a call, not a signal."""

from __future__ import annotations

import _winapi
import contextlib
import functools
import msvcrt
import os
import re
import signal
import sys
from typing import Any, Callable, Literal

from . import win32

STACK_REQUEST = 0
CONSOLE_PIPES = "HANGBISECT_CONSOLE"  # an environment variable: the pid whose pipes lead to the user's console
_VIRTUAL_TERMINAL = 4
_PID_FOR_TASKKILL = re.compile(r"[/-]pid +(\d+)")


def before_fork(function: Callable[[], object]) -> None:
    pass


def after_fork_in_child(function: Callable[[], object]) -> None:
    pass


def _before_each_call(module: Any, name: str, look: Callable[..., object]) -> None:
    real = getattr(module, name)

    @functools.wraps(real)
    def look_and_call(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):  # it is for the real function to refuse bad arguments
            look(*args, **kwargs)
        return real(*args, **kwargs)

    look_and_call.__module__ = module.__name__  # so that it can still be pickled, by name
    setattr(module, name, look_and_call)


def before_exec_ends_us(function: Callable[[], object]) -> None:
    for name in ("execv", "execve"):  # the other forms call one of these
        _before_each_call(os, name, lambda *_, **__: function())


def allow_sampling_by(supervisor: int) -> None:
    """Do nothing: any process of the same user may read ours."""


def dump_stacks_on_request(fd: int) -> None:
    pass


def on_signal_sent(function: Callable[[int, int], object]) -> None:
    def ends(target: int) -> None:
        function(target, int(signal.SIGTERM))

    def runs(command: str) -> None:
        for pid in _PID_FOR_TASKKILL.findall(command.lower().partition("taskkill")[2]):
            ends(-int(pid))  # it is nearly always given /T, for the whole tree

    _before_each_call(os, "kill", lambda pid, _: ends(int(pid)))
    _before_each_call(_winapi, "TerminateProcess", lambda process, _: ends(win32.GetProcessId(process)))
    _before_each_call(os, "system", runs)
    _before_each_call(_winapi, "CreateProcess", lambda _, command, *__: runs(command))


def on_child_failed(function: Callable[[int, int], object]) -> None:
    exit_code = _winapi.GetExitCodeProcess

    @functools.wraps(exit_code)
    def get_and_report(process: int) -> int:
        code = exit_code(process)
        if code not in (0, _winapi.STILL_ACTIVE):
            function(win32.GetProcessId(process), win32.signed_status(code))
        return code

    _winapi.GetExitCodeProcess = get_and_report  # type: ignore[assignment]


def save_exit_code(path: str) -> None:
    """Do nothing: no exit handler is told the code."""


def allow_escape_codes(fd: int) -> None:
    console = msvcrt.get_osfhandle(fd)
    if (mode := win32.console_mode(console)) is not None:
        win32.SetConsoleMode(console, mode | _VIRTUAL_TERMINAL)


def write_as_to_a_console() -> None:
    # Any other pipe or file is the program's own, and has to get the bytes that it would get without us.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            if str(win32.maker_of_pipe(msvcrt.get_osfhandle(stream.fileno()))) == os.environ.get(CONSOLE_PIPES):
                stream.reconfigure(encoding="utf-8", errors=stream.errors, line_buffering=True)  # type: ignore[union-attr]


def stop_signals() -> dict[int, Literal["ctrl-c", "termination"]]:
    return {signal.SIGINT: "ctrl-c", signal.SIGBREAK: "termination", signal.SIGTERM: "termination"}
