"""Saving this process's own exit code, which a shell pipeline would drop."""

from __future__ import annotations

import ctypes
import os


def save_at_exit(path: str) -> None:
    """Have the C library write the exit code to `path`, as one byte.

    Python's exit handlers are not told the code. glibc's are called as `f(code, argument)`, which is also how
    `fputc` is called, and it flushes its files after them.
    """
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    file = libc.fopen(os.fsencode(path), b"we")
    if file:
        libc.on_exit(libc.fputc, ctypes.c_void_p(file))
