"""Hooks and settings for the calling process. Windows has no forks, and ends a process by a call, not a signal."""

from __future__ import annotations

import _winapi
import contextlib
import functools
import msvcrt
import os
import signal
import sys
from typing import Any, Callable, Literal

from . import win32

STACK_REQUEST = 0
CONSOLE_PIPES = "HANGBISECT_CONSOLE"  # an environment variable: the pid whose pipes lead to the user's console
_VIRTUAL_TERMINAL = 4


def before_fork(function: Callable[[], object]) -> None:
    pass


def after_fork_in_child(function: Callable[[], object]) -> None:
    pass


def before_exec_ends_us(function: Callable[[], object]) -> None:
    def wrap(name: str) -> None:
        real = getattr(os, name)

        @functools.wraps(real)
        def report_and_exec(*args: Any, **kwargs: Any) -> None:
            function()
            real(*args, **kwargs)

        setattr(os, name, report_and_exec)

    wrap("execv")  # the other forms call one of these two
    wrap("execve")


def allow_sampling_by(supervisor: int) -> None:
    """Do nothing: any process of the same user may read ours."""


def dump_stacks_on_request(fd: int) -> None:
    pass


def on_signal_sent(function: Callable[[int, int], object]) -> None:
    def wrap(module: Any, name: str, pid_of: Callable[[int], int]) -> None:
        end = getattr(module, name)

        @functools.wraps(end)
        def report_and_end(target: int, code: int) -> None:
            if isinstance(target, int):
                function(pid_of(target), int(signal.SIGTERM))
            end(target, code)

        report_and_end.__module__ = module.__name__  # so that it can still be pickled, by name
        setattr(module, name, report_and_end)

    wrap(os, "kill", int)
    wrap(_winapi, "TerminateProcess", win32.GetProcessId)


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
