"""What a process arranges for itself: its forks, its signals, and who may read its stacks."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
from typing import Callable, Literal

STACK_REQUEST = signal.SIGURG  # it harms no process that has no handler for it
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_libc = ctypes.CDLL(None)


def before_fork(function: Callable[[], object]) -> None:
    os.register_at_fork(before=function)


def after_fork_in_child(function: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=function)


def allow_sampling_by(supervisor: int) -> None:
    # Ubuntu lets only a process's ancestors read its stacks, and the sampler is its sibling.
    _libc.prctl(_PR_SET_PTRACER, ctypes.c_ulong(supervisor), 0, 0, 0)


def dump_stacks_on_request(fd: int) -> None:
    faulthandler.register(STACK_REQUEST, fd)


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
