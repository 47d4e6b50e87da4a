"""Hooks and settings for the calling process itself: its forks, its signals, and who may read its stacks."""

from __future__ import annotations

import ctypes
import faulthandler
import functools
import os
import signal
from typing import Any, Callable, Literal

STACK_REQUEST = signal.SIGURG  # it harms no process that has no handler for it
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_libc = ctypes.CDLL(None)


def before_fork(function: Callable[[], object]) -> None:
    os.register_at_fork(before=function)


def after_fork_in_child(function: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=function)


def before_exec_ends_us(function: Callable[[], object]) -> None:
    """Do nothing: the process goes on under its pid."""


def allow_sampling_by(supervisor: int) -> None:
    # Ubuntu lets only a process's ancestors read its stacks, and the sampler is its sibling.
    _libc.prctl(_PR_SET_PTRACER, ctypes.c_ulong(supervisor), 0, 0, 0)


def dump_stacks_on_request(fd: int) -> None:
    faulthandler.register(STACK_REQUEST, fd)


def on_signal_sent(function: Callable[[int, int], object]) -> None:
    def wrap(send: Callable[[int, int], None], sign: int) -> None:
        def report_and_send(target: int, number: int) -> None:
            if isinstance(target, int) and isinstance(number, int) and number:
                function(sign * target, number)
            send(target, number)

        _replace_in_os(send, report_and_send)

    wrap(os.kill, 1)
    wrap(os.killpg, -1)


def on_child_failed(function: Callable[[int, int], object]) -> None:
    wait = os.waitpid

    def wait_and_report(pid: int, options: int) -> tuple[int, int]:
        child, status = wait(pid, options)
        if child and os.WIFSIGNALED(status):
            function(child, -os.WTERMSIG(status))
        elif child and os.WIFEXITED(status) and os.WEXITSTATUS(status):
            function(child, os.WEXITSTATUS(status))
        return child, status

    _replace_in_os(wait, wait_and_report)


def _replace_in_os(real: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    functools.update_wrapper(wrapper, real)
    wrapper.__module__ = "os"  # so that it can still be pickled, by name
    setattr(os, real.__name__, wrapper)


def save_exit_code(path: str) -> None:
    # Python's exit handlers are not told the code. glibc's are called as `f(code, argument)`, which is also how
    # `fputc` is called, and it flushes its files after them. musl has no `on_exit`.
    _libc.fopen.restype = ctypes.c_void_p
    if hasattr(_libc, "on_exit") and (file := _libc.fopen(os.fsencode(path), b"we")):
        _libc.on_exit(_libc.fputc, ctypes.c_void_p(file))


def allow_escape_codes(fd: int) -> None:
    """Do nothing: a terminal on Linux always obeys escape codes."""


def write_as_to_a_console() -> None:
    """Do nothing: a program gets a terminal where the user has one."""


def stop_signals() -> dict[int, Literal["ctrl-c", "termination"]]:
    causes: dict[int, Literal["ctrl-c", "termination"]] = {signal.SIGINT: "ctrl-c", signal.SIGTERM: "termination"}
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # under nohup it has to stay ignored
        causes[signal.SIGHUP] = "termination"
    return causes


def adopt_orphans() -> None:
    """Keep every descendant in our tree, even one that calls setsid and outlives its parent."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def terminate_when_parent_dies() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)
