"""The exception that ends a process, as an event."""

from __future__ import annotations

import atexit
import functools
import sys
from typing import Any, Callable

from ..common import secrets, trace_files

_LONGEST = 4000


class LastWords:
    def __init__(self, folder: str) -> None:
        self.before: Callable[[BaseException], None] = lambda error: None
        self._folder = folder
        self._said: BaseException | None = None
        print_it = sys.excepthook

        def hook(kind: Any, error: BaseException, traceback: Any) -> None:
            self._say(error)
            print_it(kind, error, traceback)

        sys.excepthook = hook
        atexit.register(lambda: self._say(getattr(sys, "last_value", None)))  # if the program replaced the hook

    def hear_workers(self, module: Any) -> None:
        """A process of `multiprocessing` prints its exception by itself, and torch's turn theirs into an exit."""
        real = module.BaseProcess.run

        @functools.wraps(real)
        def run(process: Any) -> None:
            try:
                real(process)
            except BaseException as error:
                self._say(error.__context__ if isinstance(error, SystemExit) and error.code else error)
                raise

        module.BaseProcess.run = run

    def _say(self, error: BaseException | None) -> None:
        if not isinstance(error, Exception) or error is self._said:
            return
        self._said = error
        causes: list[BaseException] = [error]
        while causes[-1].__cause__ and causes[-1].__cause__ not in causes:
            causes.append(causes[-1].__cause__)
        self.before(causes[-1])
        hide = secrets.of_this_process().hide
        texts = [hide(f"{type(cause).__name__}: {cause}").strip() for cause in causes]
        # An error that quotes a worker's traceback has the worker's own at its end.
        whole = "\n".join(text[: _LONGEST // 2] + text[_LONGEST // 2 :][-_LONGEST // 2 :] for text in texts)
        trace_files.log_event(self._folder, "died", words=texts[0].partition("\n")[0][:500], whole=whole)
