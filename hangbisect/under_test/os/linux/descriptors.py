"""Files that we hold open inside the user's program, which may close every descriptor and reuse the numbers."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import resource

# The kernel's table has an entry for each number up to the highest, and a fork copies it.
_HIGHEST_NUMBER = 16_383
_MAP_FIXED = 0x10


def map_file(fd: int, size: int) -> mmap.mmap:
    # Python's own mapping of a file keeps a descriptor, and closes that number when it is freed, whoever has it.
    map_at = ctypes.CDLL(None, use_errno=True).mmap
    map_at.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    map_at.restype = ctypes.c_void_p
    memory = mmap.mmap(-1, size)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if map_at(address, len(memory), access, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != address:
        raise OSError(ctypes.get_errno(), "the file cannot be mapped")
    return memory


def copy_out_of_reach(fd: int) -> int:
    # A new file gets the lowest free number, and with the usual limit on open files this one is beyond the limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, min(hard - 1, _HIGHEST_NUMBER))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def is_free_or_same(fd: int, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), file)
    except OSError:
        return True
