"""A program, followed through `os.exec*`. On Windows that starts a new process, and exits with 0."""

from __future__ import annotations

import _winapi
import subprocess

from . import processes, win32
from .job_objects import JobObject, handle_of


class Program:
    def __init__(self, job: JobObject, first: subprocess.Popen[bytes]) -> None:
        self._job, self._first = job, first  # `first` owns its handle
        self.handle = handle_of(first)  # of the process that the program is by now
        self.status: int | None = None

    def poll(self) -> int | None:
        while self.status is None and win32.wait_for_any([self.handle], 0):
            status = win32.signed_status(_winapi.GetExitCodeProcess(self.handle))
            if status == 0 and (successor := self._successor()):
                self.handle = successor
            else:
                self.status = status
        return self.status

    def roots(self) -> list[int]:
        """Return the pids of the program's processes that have no parent among the others."""
        listed = processes.listing()
        parents = {pid: listed[pid].process.parent for pid in self._job.pids() if pid in listed}
        return [pid for pid, parent in parents.items() if parent not in parents]

    def _successor(self) -> int | None:
        pid = next(filter(processes.was_started_by_exec, self.roots()), None)
        return pid and win32.OpenProcess(win32.SYNCHRONIZE | win32.QUERY, False, pid)
