"""The file into which faulthandler prints a process's stacks: at a crash, and when the supervisor signals.

Whatever the program itself does with faulthandler or with that signal takes priority.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
from typing import Any, Callable

from ..common import trace_files
from ..os import descriptors, this_process


class StackDumps:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._fd: int | None = None
        self._file: os.stat_result | None = None
        self._program_has_the_signal = False
        self._program_has_enabled = faulthandler.is_enabled()
        self.open_for_this_process()
        if self._fd is not None:
            this_process.dump_stacks_on_request(self._fd)
            if not self._program_has_enabled:
                faulthandler.enable(self._fd)
        self._follow_the_program()

    def open_for_this_process(self) -> None:
        """Point faulthandler's descriptor at a new file. After a fork it keeps its number."""
        with contextlib.suppress(OSError), open(self._path(trace_files.DUMP), "ab", buffering=0) as file:
            if self._fd is None or self._file is None:
                self._fd = descriptors.copy_out_of_reach(file.fileno())
            elif descriptors.is_free_or_same(self._fd, self._file):
                # The program may have lowered its limit, so the number is freed and asked for again.
                with contextlib.suppress(OSError):
                    os.close(self._fd)
                descriptors.copy_out_of_reach(file.fileno())
            self._file = os.fstat(file.fileno())
        if self._program_has_the_signal:
            self.note_handler(this_process.STACK_REQUEST)

    def note_handler(self, number: int) -> None:
        """Note that the program has set a handler for a signal.

        If it is our stack signal, tell the supervisor not to send it.
        """
        if number == this_process.STACK_REQUEST:
            self._program_has_the_signal = True
            with contextlib.suppress(OSError):
                open(self._path(trace_files.OWN_SIGNAL), "w").close()

    def _path(self, prefix: str) -> str:
        return os.path.join(self._folder, f"{prefix}{os.getpid()}")

    def _follow_the_program(self) -> None:
        """Make `faulthandler.is_enabled` reflect only the program's calls: many enable it only if it is off."""

        def after(name: str, note: Callable[..., None]) -> None:
            real = getattr(faulthandler, name)

            @functools.wraps(real)
            def call(*args: Any, **kwargs: Any) -> Any:
                result = real(*args, **kwargs)
                note(*args, **kwargs)
                return result

            setattr(faulthandler, name, call)

        after("enable", lambda *_, **__: setattr(self, "_program_has_enabled", True))
        after("disable", lambda: setattr(self, "_program_has_enabled", False))
        if this_process.STACK_REQUEST:
            after("register", lambda signum, *_, **__: self.note_handler(signum))
        faulthandler.is_enabled = lambda: self._program_has_enabled
