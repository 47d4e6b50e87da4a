"""Tools of our own, which run beside the processes that we watch."""

from __future__ import annotations

import contextlib
import signal
import subprocess
import weakref
from typing import IO

from . import processes, win32

running: weakref.WeakSet[Helper] = weakref.WeakSet()


class Helper(subprocess.Popen):  # type: ignore[type-arg]  # Python 3.8 takes no type here
    def __init__(self, argv: list[str], output: IO[bytes], pauses: int | None) -> None:
        target = processes.find(pauses) if pauses else None
        self._target = None if target and target.is_paused else target
        # In a group of its own it gets no Ctrl-C, which would end it with its target paused.
        flags = subprocess.CREATE_NEW_PROCESS_GROUP if pauses else 0
        super().__init__(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, creationflags=flags)
        running.add(self)

    def kill(self) -> None:
        """Kill the helper, and resume the process that it had paused, which Windows would leave paused forever."""
        if self.poll() is not None:
            return
        super().kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(1)
        now = self._target and processes.find(self._target.id)
        if self._target and now and now.born == self._target.born:
            with win32.opened_process(now.id, win32.SUSPEND_RESUME) as process:
                win32.NtResumeProcess(process)


def start_helper(argv: list[str], output: IO[bytes], pauses: int | None = None) -> subprocess.Popen[bytes]:
    return Helper(argv, output, pauses)


def interrupt_helper(helper: subprocess.Popen[bytes]) -> None:
    # It goes to the supervisor's whole console. One that looks at others' processes has no program there.
    if helper.poll() is None:
        win32.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
