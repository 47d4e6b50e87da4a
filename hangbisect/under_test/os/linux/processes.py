"""Inspects any process, through /proc."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import time
from typing import Iterable, Iterator, Literal, Mapping

from ...common.protocol import ProcessState
from ...common.reading import listdir, read
from ..interface import AwaitedLock, IoCounts, OpenFile, Task, ThreadCounts
from .system_calls import effect_of_a_pause as effect_of_a_pause
from .system_calls import waits_without_limit as waits_without_limit
from .this_process import STACK_REQUEST

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_ENDED, _IN_A_DRIVER = "ZX", "D"
_GPU_DEVICES = ("/dev/kfd", "/dev/dri/", "/dev/nvidia", "/dev/dxg")
_NOT_A_FILE = ("pipe:", "/dev/null", "/dev/pts/", "/dev/tty", "anon_inode:[eventfd]")
_WAITS_FOR_A_CHILD = re.compile(r"do_wait|pipe_(read|wait)|kernel_clone|do_fork")
_WAITS_FOR_A_LOCK = re.compile(r"locks_|flock|fcntl_setlk")
_LOCK = re.compile(r"^(\d+): +(-> +)?(?:\w+ +){3}(-?\d+) \w+:\w+:(\d+)", re.MULTILINE)
_PLACES_OF_A_THREADS_ID = (720, 208, 48)  # offsets: glibc's on x86-64, glibc's elsewhere, and musl's
_BYTES_OF_A_THREADS_RECORD = 724
_births: dict[tuple[str, int], int] = {}  # by pid and inode, since a new process with an old pid has a new inode


def _stat(path: str) -> tuple[str, dict[int, str]]:
    """Read a stat file. Return its id and name as one text, and its other fields by their numbers in proc(5)."""
    head, _, tail = (read(f"{path}/stat") or "").rpartition(")")  # the name may itself hold spaces and brackets
    return head, dict(enumerate(tail.split(), 3))


def _task(path: str) -> Task | None:
    head, fields = _stat(path)
    if not fields:
        return None
    number, _, name = head.partition(" (")
    return Task(
        int(number),
        name,
        state=fields[3],
        parent=int(fields[4]),
        born=int(fields[22]),
        cpu_ticks=int(fields[14]) + int(fields[15]),
        ended_children=int(fields[11]),  # really their page faults, since every child has some
        is_paused=fields[3] == "T",
    )


def find(pid: int) -> Task | None:
    return _task(f"/proc/{pid}")


def of_this_user() -> list[Task]:
    own = re.compile(rf"^Uid:\s+{os.getuid()}\s", re.MULTILINE)
    pids = (int(name) for name in listdir("/proc") if name.isdigit())
    return [task for pid in pids if own.search(read(f"/proc/{pid}/status") or "") and (task := find(pid))]


def may_read(pid: int) -> bool:
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True


def mapped_files(pid: int) -> frozenset[str]:
    return frozenset(re.findall(r" (/.*)", read(f"/proc/{pid}/maps") or ""))


def thread_counts(pid: int) -> dict[int, ThreadCounts]:
    counts = {}
    for thread in map(int, listdir(f"/proc/{pid}/task")):
        path = f"/proc/{pid}/task/{thread}"
        fields, io = _stat(path)[1], io_counts(pid, thread)
        sleeps = re.search(r"^voluntary_ctxt_switches:\s*(\d+)", read(f"{path}/status") or "", re.MULTILINE)
        if fields:
            cpu_seconds = (int(fields[14]) + int(fields[15])) / _TICKS_A_SECOND
            faults = int(fields[10]) + int(fields[12])
            counts[thread] = ThreadCounts(
                cpu_seconds, int(sleeps[1]) if sleeps else 0, faults, io.reads, io.written
            )
    return counts


def threads(pid: int) -> list[Task]:
    tasks = (_task(f"/proc/{pid}/task/{tid}") for tid in sorted(listdir(f"/proc/{pid}/task"), key=int))
    live = (task for task in tasks if task and task.state not in _ENDED)
    return sorted(live, key=lambda task: task.id != pid)  # ids wrap around


def _born_since(tick: int) -> Iterator[Task]:
    """Yield the processes that started at or after this tick. Each older one is read only once."""
    global _births
    known, _births = _births, {}
    for entry in os.scandir("/proc"):
        key = entry.name, entry.inode()
        if known.get(key, tick) < tick:
            _births[key] = known[key]
        elif entry.name.isdigit() and (task := _task(entry.path)):
            _births[key] = task.born
            yield task


def descendants(pid: int) -> list[Task]:
    root = find(pid)
    children: dict[int, list[Task]] = {}
    for task in _born_since(root.born) if root else ():
        children.setdefault(task.parent, []).append(task)
    found = children.pop(pid, [])
    for task in found:
        found.extend(children.pop(task.id, ()))
    # A process whose first thread is a zombie can still have one in the driver.
    return [task for task in found if task.state not in _ENDED or threads(task.id)]


def state_of(pid: int) -> ProcessState | None:
    live, leader = threads(pid), find(pid)
    if not live or not leader:
        return None
    thread = min(live, key=lambda thread: thread.state != _IN_A_DRIVER)
    return ProcessState(pid, leader.born, thread.state, wait_channel(pid, thread.id))


def most_stuck(pids: Iterable[int]) -> ProcessState | None:
    return min(filter(None, map(state_of, pids)), key=lambda state: state.state != _IN_A_DRIVER, default=None)


def wait_channel(pid: int, thread: int) -> str | None:
    wchan = read(f"/proc/{pid}/task/{thread}/wchan")
    return None if wchan == "0" else wchan or None


def waits_for_a_child(pid: int, thread: int) -> bool:
    return bool(_WAITS_FOR_A_CHILD.search(wait_channel(pid, thread) or ""))


def handles_termination(pid: int) -> bool:
    caught = re.search(r"^SigCgt:\s*(\w+)", read(f"/proc/{pid}/status") or "", re.MULTILINE)
    return bool(caught and int(caught[1], 16) >> (signal.SIGTERM - 1) & 1)


def thread_with_ident(pid: int, ident: int) -> int | None:
    # The ident is the address of the C library's record of the thread, which holds its id.
    ids = set(map(int, listdir(f"/proc/{pid}/task")))
    with contextlib.suppress(OSError, OverflowError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        record = os.pread(memory.fileno(), _BYTES_OF_A_THREADS_RECORD, ident)
        words = (int.from_bytes(record[at : at + 4], sys.byteorder) for at in _PLACES_OF_A_THREADS_ID)
        return next((word for word in words if word in ids), None)
    return None


def stack_memory(pid: int, idents: Mapping[int, int], size: int) -> dict[int, bytes]:
    lines = re.findall(r"^(\w+)-(\w+) rw.*?(\[stack\])?$", read(f"/proc/{pid}/maps") or "", re.MULTILINE)
    regions = [(int(start, 16), int(end, 16), bool(name)) for start, end, name in lines]
    first_threads_top = next((end for _, end, is_its_stack in regions if is_its_stack), 0)
    stacks = {}
    with contextlib.suppress(OSError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for thread, ident in idents.items():
            # The C library keeps its record of a further thread just above that thread's stack.
            top = first_threads_top if thread == pid else ident
            for bottom in (max(start, top - size) for start, end, _ in regions if start < top <= end):
                stacks[thread] = os.pread(memory.fileno(), top - bottom, bottom)
    return stacks


def awaited_lock(pid: int, thread: int) -> AwaitedLock | None:
    if not _WAITS_FOR_A_LOCK.search(wait_channel(pid, thread) or ""):
        return None
    locks = _LOCK.findall(read("/proc/locks") or "")
    holders = {number: int(owner) for number, waits, owner, _ in locks if not waits}
    awaited = {
        int(inode): holders.get(number, 0) for number, waits, owner, inode in locks if waits and int(owner) == pid
    }
    for _, path, status in _descriptors(pid):
        if status.st_ino in awaited:
            return AwaitedLock(path, awaited[status.st_ino] if awaited[status.st_ino] > 0 else None)
    return None


def io_counts(pid: int, thread: int | None = None) -> IoCounts:
    text = read(f"/proc/{pid}/io" if thread is None else f"/proc/{pid}/task/{thread}/io") or ""
    counts = dict(line.split(": ") for line in text.splitlines())
    return IoCounts(*(int(counts.get(name, 0)) for name in ("wchar", "write_bytes", "syscr")))


def resources(pid: int) -> dict[str, int]:
    resident = re.search(r"^VmRSS:\s*(\d+) kB", read(f"/proc/{pid}/status") or "", re.MULTILINE)
    return {"memory": 1024 * int(resident[1]), "handles": len(listdir(f"/proc/{pid}/fd"))} if resident else {}


def _descriptors(pid: int) -> Iterator[tuple[int, str, os.stat_result]]:
    for fd in listdir(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{fd}"
        with contextlib.suppress(OSError):
            yield int(fd), os.readlink(link), os.stat(link)


def open_files(pid: int) -> list[OpenFile]:
    return [OpenFile(path, status.st_size, _kind(fd, path)) for fd, path, status in _descriptors(pid) if fd != 0]


def _kind(fd: int, path: str) -> Literal["standard output", "file", "other"]:
    if fd in (1, 2):
        return "standard output"
    return "other" if path.startswith(_NOT_A_FILE) else "file"


def open_gpu_device(pid: int) -> str | None:
    return next((file.path for file in open_files(pid) if file.path.startswith(_GPU_DEVICES)), None)


def has_unmapped(pid: int, name: str) -> bool:
    maps = read(f"/proc/{pid}/maps")
    return bool(maps) and name not in (maps or "")


def environment(pid: int) -> dict[str, str]:
    settings = (setting.partition("=") for setting in (read(f"/proc/{pid}/environ") or "").split("\0"))
    return {name: value for name, _, value in settings if value}


def ticks_at(moment: float) -> int:
    return int((time.clock_gettime(time.CLOCK_BOOTTIME) - (time.monotonic() - moment)) * _TICKS_A_SECOND)


def request_stack_dump(pid: int) -> None:
    send_signal(pid, STACK_REQUEST)


def send_signal(pid: int, signum: int) -> None:
    """Signal a process, or with a negative pid a process group, if it is still there."""
    with contextlib.suppress(OSError):
        os.kill(pid, signum)
