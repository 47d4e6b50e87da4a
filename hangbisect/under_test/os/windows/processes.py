"""Inspects any process. Windows does not show what a thread waits for, nor count a thread's reads and writes."""

from __future__ import annotations

import ctypes
import os
import re
import struct
import time
from typing import Iterable, Mapping, NamedTuple

from ...common.protocol import ProcessState
from ..interface import AwaitedLock, IoCounts, OpenFile, PauseEffect, Task, ThreadCounts
from . import win32

_UNITS_A_TICK = 100_000  # Windows counts tenths of a microsecond, and a tick is 10 ms
_SECONDS_BEFORE_1970 = 11_644_473_600
_ALL_PROCESSES = 5  # SystemProcessInformation
# SYSTEM_PROCESS_INFORMATION: next entry, threads, creation, user and kernel time, name, pid, parent,
# handles, working set.
_PROCESS = struct.Struct("<II24xqqqH6xQ8xQQI44xQ104x")
# SYSTEM_THREAD_INFORMATION: kernel and user time, creation, id, context switches, state, reason for waiting.
_THREAD = struct.Struct("<qqq24xQ8xIII4x")
_NOT_BEGUN, _ENDED, _WAITING = 0, 4, 5  # Wine says the first of every thread
_SUSPENDED = 5
# Offsets in 64-bit Windows: of the parameters in a process's PEB, and in those of the environment, its size, and
# the size of what the C runtime passes on.
_PARAMETERS, _ENVIRONMENT, _ENVIRONMENT_SIZE, _RUNTIME_DATA_SIZE = 0x20, 0x80, 0x3F0, 0xE0
_MOST_MODULES = 4096
_GPU_RUNTIME = re.compile(r"/(amdhip64\w*|nvcuda)\.dll$", re.IGNORECASE)


class Listed(NamedTuple):
    process: Task
    threads: list[Task]
    counts: dict[int, ThreadCounts]
    resources: dict[str, int]


def listing(only: int | None = None) -> dict[int, Listed]:
    """Return every live process by pid, or `only` one."""
    size, needed = 2**19, ctypes.c_ulong()
    while True:
        buffer = ctypes.create_string_buffer(size)
        if win32.NtQuerySystemInformation(_ALL_PROCESSES, buffer, size, ctypes.byref(needed)) == 0:
            break
        if needed.value <= size:
            return {}
        size = needed.value + 2**16
    found, offset = {}, 0
    while True:
        entry = _PROCESS.unpack_from(buffer, offset)
        step, count, born, user, kernel, name_size, name_at, pid, parent, handles, memory = entry
        if count and only in (None, pid):
            name = ctypes.wstring_at(name_at, name_size // 2) if name_at else ""
            records = ctypes.string_at(ctypes.addressof(buffer) + offset + _PROCESS.size, count * _THREAD.size)
            process = Task(pid, name, "", parent, born // _UNITS_A_TICK, (user + kernel) // _UNITS_A_TICK, 0, False)
            found[pid] = Listed(*_with_threads(process, records), {"memory": memory, "handles": handles})
        if not step:
            return {pid: listed for pid, listed in found.items() if listed.threads}
        offset += step


def _with_threads(process: Task, records: bytes) -> tuple[Task, list[Task], dict[int, ThreadCounts]]:
    live, counts = [], {}
    for kernel, user, born, number, switches, state, reason in _THREAD.iter_unpack(records):
        if state != _ENDED:
            letter = "R" if state not in (_NOT_BEGUN, _WAITING) else "T" if reason == _SUSPENDED else "S"
            times = born // _UNITS_A_TICK, (kernel + user) // _UNITS_A_TICK
            live.append(Task(number, process.name, letter, process.parent, *times, 0, letter == "T"))
            # Time in the kernel is left out: under Wine, a thread that sleeps is charged for each sample of it.
            counts[number] = ThreadCounts(user / _UNITS_A_TICK / 100, sleeps=switches)
    letters = {thread.state for thread in live}
    state = "R" if "R" in letters else "S" if "S" in letters else "T"
    return process._replace(state=state, is_paused=state == "T"), live, counts


def find(pid: int) -> Task | None:
    listed = listing(pid).get(pid)
    return listed.process if listed else None


def of_this_user() -> list[Task]:
    def user_of(pid: int) -> bytes | None:
        with win32.opened_process(pid, win32.QUERY) as process:
            return win32.user_of(process) if process else None

    us = user_of(os.getpid())
    return [listed.process for pid, listed in listing().items() if user_of(pid) == us]


def may_read(pid: int) -> bool:
    with win32.opened_process(pid, win32.READ_MEMORY) as process:
        return bool(process) or not find(pid)


def mapped_files(pid: int) -> frozenset[str]:
    modules, size, path = (ctypes.c_void_p * _MOST_MODULES)(), ctypes.c_ulong(), ctypes.create_unicode_buffer(2**15)
    with win32.opened_process(pid, win32.READ_MEMORY) as process:
        if not process or not win32.EnumProcessModules(
            process, modules, ctypes.sizeof(modules), ctypes.byref(size)
        ):
            return frozenset()
        loaded = modules[: size.value // ctypes.sizeof(ctypes.c_void_p)]
        named = (path.value for module in loaded if win32.GetModuleFileNameEx(process, module, path, len(path)))
        return frozenset(name.replace("\\", "/") for name in named)


def thread_counts(pid: int) -> dict[int, ThreadCounts]:
    listed = listing(pid).get(pid)
    return listed.counts if listed else {}


def threads(pid: int) -> list[Task]:
    listed = listing(pid).get(pid)
    return sorted(listed.threads, key=lambda thread: thread.born) if listed else []


def descendants(pid: int) -> list[Task]:
    tasks = {number: listed.process for number, listed in listing().items()}
    found = [tasks.pop(pid)] if pid in tasks else []
    for parent in found:
        # A process keeps the pid of a parent that has ended, which a younger process may have by now.
        children = [task for task in tasks.values() if task.parent == parent.id and task.born >= parent.born]
        found.extend(tasks.pop(child.id) for child in children)
    return found[1:]


def state_of(pid: int) -> ProcessState | None:
    with win32.opened_process(pid, win32.QUERY | win32.SYNCHRONIZE) as process:
        # One that was killed inside a driver has its exit code already, but has not ended.
        if not process or win32.wait_for_any([process], 0):
            return None
        return ProcessState(pid, win32.creation_time(process) // _UNITS_A_TICK, "alive", None)


def most_stuck(pids: Iterable[int]) -> ProcessState | None:
    return next(filter(None, map(state_of, pids)), None)


def wait_channel(pid: int, thread: int) -> str | None:
    return None


def waits_without_limit(pid: int, thread: int) -> bool:
    return False


def effect_of_a_pause(pid: int) -> PauseEffect:
    return "none"


def handles_termination(pid: int) -> bool:
    return False


def thread_with_ident(pid: int, ident: int) -> int | None:
    return ident


def stack_memory(pid: int, idents: Mapping[int, int], size: int) -> dict[int, bytes]:
    return {}


def waits_for_a_child(pid: int, thread: int) -> bool:
    # Windows cannot tell, so assume that it may be. Otherwise an op that waits for a compiler would count as a
    # hang.
    return any(task.id == thread and task.state == "S" for task in threads(pid)) and bool(descendants(pid))


def awaited_lock(pid: int, thread: int) -> AwaitedLock | None:
    return None


def io_counts(pid: int, thread: int | None = None) -> IoCounts:
    counters = (ctypes.c_uint64 * 6)()
    with win32.opened_process(pid, win32.QUERY) as process:
        if process and thread is None:
            win32.GetProcessIoCounters(process, counters)
    reads, _, _, _, written, _ = counters
    return IoCounts(written, 0, reads)


def resources(pid: int) -> dict[str, int]:
    listed = listing(pid).get(pid)
    return listed.resources if listed else {}


def open_files(pid: int) -> list[OpenFile]:
    return []


def open_gpu_device(pid: int) -> str | None:
    return next(filter(_GPU_RUNTIME.search, mapped_files(pid)), None)


def has_unmapped(pid: int, name: str) -> bool:
    return False  # exec makes a new process


def _read(pid: int, address: int, size: int) -> bytes:
    data = ctypes.create_string_buffer(size)
    with win32.opened_process(pid, win32.READ_MEMORY) as process:
        return data.raw if process and win32.ReadProcessMemory(process, address, data, size, None) else b""


def _parameter(pid: int, offset: int, size: int = 8) -> int:
    """Return a field of the parameters that the process was started with, or 0 if they cannot be read."""
    basics = (ctypes.c_uint64 * 6)()  # PROCESS_BASIC_INFORMATION, whose second field is the PEB's address
    with win32.opened_process(pid, win32.READ_MEMORY) as process:
        if not process or win32.NtQueryInformationProcess(process, 0, basics, ctypes.sizeof(basics), None):
            return 0
    parameters = int.from_bytes(_read(pid, basics[1] + _PARAMETERS, 8), "little")
    return int.from_bytes(_read(pid, parameters + offset, size), "little")


def environment(pid: int) -> dict[str, str]:
    block = _read(pid, _parameter(pid, _ENVIRONMENT), min(_parameter(pid, _ENVIRONMENT_SIZE), 2**20))
    lines = block.decode("utf-16-le", "replace").partition("\0\0")[0].split("\0")
    return {name.upper(): value for name, _, value in (line.partition("=") for line in lines) if name and value}


def was_started_by_exec(pid: int) -> bool:
    """Return whether the C runtime started it, which passes on its table of descriptors. `subprocess` does not."""
    return bool(_parameter(pid, _RUNTIME_DATA_SIZE, 2))


def ticks_at(moment: float) -> int:
    return int((time.time() - (time.monotonic() - moment) + _SECONDS_BEFORE_1970) * 100)


def request_stack_dump(pid: int) -> None:
    """Do nothing: there is no signal for it, so only the sampler reads stacks."""
