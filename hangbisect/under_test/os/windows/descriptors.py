"""Files that we hold open inside the user's program."""

from __future__ import annotations

import mmap
import os


def map_file(fd: int, size: int) -> mmap.mmap:
    return mmap.mmap(fd, size)  # which keeps a handle of its own, and no descriptor


def copy_out_of_reach(fd: int) -> int:
    return os.dup(fd)  # Windows has no fork, so programs do not close descriptors that they did not open


def is_free_or_same(fd: int, file: os.stat_result) -> bool:
    return False  # it is asked only after a fork
