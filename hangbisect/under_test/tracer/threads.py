"""Getting each of the program's threads to enter the dispatch mode, which only a thread itself can do."""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, Callable


class Threads:
    """A thread that starts after torch's import enters the mode as it starts.

    One that was running by then enters it from a profile function, unless the program has set its own there.
    """

    def __init__(self) -> None:
        self._enter_mode: Callable[[], None] | None = None
        thread: Any = threading.Thread
        real_start, real_bootstrap = thread.start, thread._bootstrap_inner

        @functools.wraps(real_start)
        def start(new: threading.Thread) -> None:
            if self._enter_mode is None:
                self._enter_now_or_later()  # it may be the new thread that imports torch
            real_start(new)

        def bootstrap(new: threading.Thread) -> None:
            self._enter_now_or_later()
            real_bootstrap(new)

        thread.start, thread._bootstrap_inner = start, bootstrap

    def stop_waiting(self) -> None:
        """Remove our profile function from this thread."""
        if sys.getprofile() == self._on_call:
            sys.setprofile(None)

    def enter_from_now_on(self, enter_mode: Callable[[], None]) -> None:
        """Call `enter_mode` in this thread now, and in every other as soon as it can."""
        self._enter_mode = enter_mode
        enter_mode()

    def _enter_now_or_later(self) -> None:
        if self._enter_mode:
            self._enter_mode()
        elif sys.getprofile() is None:
            sys.setprofile(self._on_call)

    def _on_call(self, *_: object) -> None:
        if self._enter_mode:
            self.stop_waiting()
            self._enter_mode()
