"""The request to stop a run. It raises nothing by itself: each wait notices it, so no record is cut in half."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Literal

from hangbisect.model.errors import Interrupted
from hangbisect.under_test.os import this_process

Cause = Literal["ctrl-c", "termination", "failure"]

_POLL_SECONDS = 0.05


class StopSignal:
    def __init__(self) -> None:
        self.causes: tuple[Cause, ...] = ()

    def request(self, cause: Cause) -> None:
        self.causes += (cause,)

    def is_set(self) -> bool:
        return bool(self.causes)

    def check(self) -> None:
        if self.causes:
            raise Interrupted("interrupted")

    def sleep(self, seconds: float) -> None:
        ends = time.monotonic() + seconds
        while not self.causes and time.monotonic() < ends:
            time.sleep(_POLL_SECONDS)
        self.check()

    def leave_ctrl_c_to_the_program(self) -> None:
        """Forget a single Ctrl-C, which was meant for a traced program, so that the run goes on."""
        if self.causes == ("ctrl-c",):
            self.causes = ()

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        causes = this_process.stop_signals()
        before = {}
        if threading.current_thread() is threading.main_thread():
            before = {signum: signal.signal(signum, lambda got, _: self.request(causes[got])) for signum in causes}
        try:
            yield
        finally:
            for signum, handler in before.items():
                signal.signal(signum, handler or signal.SIG_DFL)
