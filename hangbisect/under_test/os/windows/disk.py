"""Files that survive a power cut, and file locks."""

from __future__ import annotations

import _winapi
import msvcrt
import os
import tempfile

from . import win32

LASTING_FOLDER = os.environ.get("TEMP") or tempfile.gettempdir()
BINARY = os.O_BINARY
_APPEND_ONLY = 0x100084  # FILE_APPEND_DATA, FILE_READ_ATTRIBUTES and SYNCHRONIZE
_SHARE_ALL, _OPEN_ALWAYS = 7, 4


def try_lock(fd: int) -> bool:
    # A lock keeps others from reading what it covers, so it covers one byte far beyond the file's end.
    return bool(win32.LockFile(msvcrt.get_osfhandle(fd), 0, 2**30, 1, 0))


def open_to_append(path: str, flags: int) -> int:
    # The C library appends by a seek and then a write, between which another process may write.
    handle = win32.CreateFile(path, _APPEND_ONLY, _SHARE_ALL, _winapi.NULL, _OPEN_ALWAYS, 0, _winapi.NULL)
    return msvcrt.open_osfhandle(win32.checked(handle != win32.INVALID_HANDLE and handle), os.O_NOINHERIT)


def sync_data(fd: int) -> None:
    os.fsync(fd)


def sync_folder(path: str | os.PathLike[str]) -> None:
    """Do nothing: NTFS journals a folder's names, and writes that journal out when a file is synced."""


def reserve(fd: int, size: int) -> None:
    os.ftruncate(fd, size)  # NTFS gives a file its blocks as it grows
