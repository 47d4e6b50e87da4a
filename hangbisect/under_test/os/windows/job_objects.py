"""Job objects. A process cannot leave its job, and all that it starts are in that job too."""

from __future__ import annotations

import _winapi
import contextlib
import ctypes
import struct
import subprocess
import time
from typing import Any, Mapping

from ...common.protocol import ProcessState
from ...workaround.on_windows import windows_command_line
from ..interface import Task
from . import processes, win32

_LIMITS, _MEMBERS = 9, 3  # JobObjectExtendedLimitInformation, JobObjectBasicProcessIdList
_KILL_ON_CLOSE, _NO_CRASH_DIALOG, _MAY_ASK_TO_LEAVE = 0x2000, 0x400, 0x800
_MOST_MEMBERS = 4096
_CREATE_SUSPENDED = 4


class JobObject:
    def __init__(self, *, ends_with_us: bool = True) -> None:
        self._handle = win32.checked(win32.CreateJobObject(None, None))
        self._seen: dict[int, int] = {}  # a handle of each member, by pid
        limits = struct.pack("<16xI124x", _KILL_ON_CLOSE | _NO_CRASH_DIALOG if ends_with_us else _MAY_ASK_TO_LEAVE)
        win32.checked(win32.SetInformationJobObject(self._handle, _LIMITS, limits, len(limits)))

    def add(self, process: int) -> None:
        win32.checked(win32.AssignProcessToJobObject(self._handle, process))

    def start(self, argv: list[str], env: Mapping[str, str], **options: Any) -> subprocess.Popen[bytes]:
        """Start a process that is in the job before its first instruction runs."""
        env = dict(env)
        process = subprocess.Popen(
            windows_command_line(argv, env), env=env, creationflags=_CREATE_SUSPENDED, **options
        )
        try:
            self.add(handle_of(process))
            # A process that asks to leave its job would fail to start. This way it leaves only an inner one.
            with contextlib.closing(JobObject(ends_with_us=False)) as inner:
                inner.add(handle_of(process))
        except OSError:
            process.kill()
            raise
        win32.NtResumeProcess(handle_of(process))
        return process

    def pids(self) -> tuple[int, ...]:
        answer = ctypes.create_string_buffer(8 + 8 * _MOST_MEMBERS)
        win32.QueryInformationJobObject(self._handle, _MEMBERS, answer, len(answer), None)
        _, count = struct.unpack_from("<II", answer)
        return struct.unpack_from(f"<{count}Q", answer, 8)

    def _live_pids(self) -> list[int]:
        for pid in self.pids():
            # Windows soon uses a pid again, but not while a handle is open, and a trace's files are named by pid.
            if pid not in self._seen and (handle := win32.OpenProcess(win32.SYNCHRONIZE, False, pid)):
                self._seen[pid] = handle
        return [pid for pid, handle in self._seen.items() if not win32.wait_for_any([handle], 0)]

    def members(self) -> list[Task]:
        """Return the job's live processes, parents first."""
        pids, listed = self._live_pids(), processes.listing()
        return [listed[pid].process for pid in pids if pid in listed]

    def kill(self, seconds: float) -> ProcessState | None:
        """Kill all of the job's processes. Return one that is still there after `seconds`, if any."""
        self._live_pids()
        win32.TerminateJobObject(self._handle, 1)
        deadline = time.monotonic() + seconds
        while left := self._live_pids():
            if time.monotonic() > deadline:
                return processes.state_of(left[0])
            time.sleep(0.005)
        return None

    def close(self) -> None:
        for handle in (self._handle, *self._seen.values()):
            _winapi.CloseHandle(handle)


def handle_of(process: subprocess.Popen[bytes]) -> int:
    return int(process._handle)  # type: ignore[attr-defined]
