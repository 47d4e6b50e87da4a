"""Reading another process's memory through /proc, and the state of AMD's cards through /sys."""

from __future__ import annotations

import contextlib
import glob
import os
import stat
import subprocess
from typing import IO, Iterator, Sequence

from ...common.gpu_state import CardState
from ...common.reading import listdir, read
from ..interface import Memory, MemoryRegion
from . import children

_DRIVER = "/dev/kfd"  # its mappings are the GPU's registers
_ARENA_BYTES = 2**26  # glibc aligns the heap of each further thread to this
_STDIN = 0


def has_rocm_driver() -> bool:
    return os.path.exists("/sys/class/kfd")


def uses_rocm(pid: int) -> bool:
    for fd in listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/{fd}").endswith(_DRIVER):
                return True
    return False


def start_reader(argv: list[str], output: IO[bytes], pid: int | None) -> subprocess.Popen[bytes]:
    # Open the memory here: the right is checked on opening, and we have it as an ancestor, where our helper may
    # not.
    with open(os.devnull if pid is None else f"/proc/{pid}/mem", "rb") as memory:
        helper = subprocess.Popen(argv, stdin=memory, stdout=output, stderr=subprocess.DEVNULL)
    children.helpers.add(helper)
    return helper


class _Memory:
    def __init__(self, pid: int) -> None:
        self._root = f"/proc/{pid}/root"
        self.regions: Sequence[MemoryRegion] = list(regions_in(read(f"/proc/{pid}/maps") or ""))

    def read(self, address: int, size: int) -> bytes:
        return os.pread(_STDIN, size, address)

    def read_file(self, path: str, offset: int, size: int) -> bytes:
        # A region's path begins with the process's root if that is a chroot, and below it if it is a container's.
        root = os.readlink(self._root).rstrip("/")
        places = (self._root + path, self._root + path[len(root) :] if path.startswith(f"{root}/") else path)
        path = next(filter(os.path.exists, places), path)
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError(f"{path} is not a regular file")
        with open(path, "rb") as file:
            return os.pread(file.fileno(), size, offset)


def memory_of(pid: int) -> Memory:
    return _Memory(pid)


def regions_in(maps: str) -> Iterator[MemoryRegion]:
    """Yield the readable regions that the text of /proc/PID/maps lists, without the GPU's registers."""
    for line in maps.split("\n") if maps else ():
        addresses, rights, _, _, _, *name = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in addresses.split("-"))
        path = "".join(name)
        if not rights.startswith("r") or path.endswith(_DRIVER):
            continue
        if "/dev/dri/" in path or path.startswith("/dmabuf"):
            yield MemoryRegion(start, end, "device", path)
        elif path.startswith("/"):
            yield MemoryRegion(start, end, "file", path)
        elif path == "[heap]" or (start % _ARENA_BYTES == 0 and end - start <= _ARENA_BYTES):
            yield MemoryRegion(start, end, "heap")
        elif not path.startswith("[v"):  # the kernel's own pages
            yield MemoryRegion(start, end, "anonymous")


def card_states(root: str = "/") -> list[CardState]:
    found = []
    drm = os.path.join(root, "sys/class/drm")
    for name in listdir(drm):
        device = os.path.join(drm, name, "device")
        if not name.startswith("card") or read(f"{device}/vendor") != "0x1002":
            continue
        power = _numbers(device, "hwmon/*/power1_average") or _numbers(device, "hwmon/*/power1_input")
        dump = f"{device}/devcoredump/data"
        found.append(
            CardState(
                name,
                busy_percent=max(_numbers(device, "gpu_busy_percent"), default=None),
                watts=_watts(power),
                most_watts=_watts(_numbers(device, "hwmon/*/power1_cap")),
                core_dump=dump if os.path.exists(dump) else None,
            )
        )
    return found


def evicted_ms(pid: int, root: str = "/") -> int | None:
    return max(_numbers(root, f"sys/class/kfd/kfd/proc/{pid}/stats_*/evicted_ms"), default=None)


def _numbers(folder: str, pattern: str) -> list[int]:
    texts = map(read, glob.glob(os.path.join(glob.escape(folder), pattern)))
    return [int(text) for text in texts if text and text.isdigit()]


def _watts(microwatts: list[int]) -> int | None:
    return round(microwatts[0] / 1e6) if microwatts else None
