"""Files that survive a power cut, and file locks."""

from __future__ import annotations

import contextlib
import fcntl
import os

LASTING_FOLDER = "/var/tmp"
BINARY = 0


def open_to_append(path: str, flags: int) -> int:
    return os.open(path, flags, 0o666)


def try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def sync_data(fd: int) -> None:
    os.fdatasync(fd)


def sync_folder(path: str | os.PathLike[str]) -> None:
    with contextlib.suppress(OSError):  # some network and WSL file systems cannot
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def reserve(fd: int, size: int) -> None:
    os.posix_fallocate(fd, 0, size)
