"""The system call that a thread is blocked in, and what a pause would do to it. signal(7) lists those effects."""

from __future__ import annotations

import platform

from ...common.reading import listdir, read
from ..interface import PauseEffect

# The calls' numbers on x86-64, and on ARM and RISC-V, which share the kernel's generic table.
_NUMBERS = {
    "futex": (202, 98),
    "recvfrom": (45, 207),
    "recvmsg": (47, 212),
    "write": (1, 64),
    "writev": (20, 66),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendfile": (40, 71),
    "epoll_wait": (232, None),
    "epoll_pwait": (281, 22),
    "epoll_pwait2": (441, 441),
    "semop": (65, 193),
    "semtimedop": (220, 192),
    "sigtimedwait": (128, 137),
    "io_getevents": (208, 4),
    "io_uring_enter": (426, 426),
}
_NAMES = {str(numbers[0 if platform.machine() == "x86_64" else 1]): name for name, numbers in _NUMBERS.items()}
_SENDS = ("write", "writev", "sendto", "sendmsg", "sendfile")
_PLACE_OF_FLAGS = {"recvfrom": 3, "recvmsg": 2}
_PLACE_OF_A_TIMEOUT = 3
_MSG_WAITALL = 0x100


def _blocked_in(pid: int, thread: int | str) -> tuple[str | None, list[int]]:
    number, *arguments = (read(f"/proc/{pid}/task/{thread}/syscall") or "running").split()
    return _NAMES.get(number), [int(argument, 16) for argument in arguments]


def waits_without_limit(pid: int, thread: int) -> bool:
    name, arguments = _blocked_in(pid, thread)
    return name == "futex" and not arguments[_PLACE_OF_A_TIMEOUT]


def effect_of_a_pause(pid: int) -> PauseEffect:
    effect: PauseEffect = "none"
    for thread in listdir(f"/proc/{pid}/task"):
        name, arguments = _blocked_in(pid, thread)
        if name in _SENDS or (name in _PLACE_OF_FLAGS and arguments[_PLACE_OF_FLAGS[name]] & _MSG_WAITALL):
            return "cuts a transfer short"
        if name not in (None, "futex", *_PLACE_OF_FLAGS):
            effect = "ends a wait early"
    return effect
