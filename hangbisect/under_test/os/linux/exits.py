"""What an exit status means: an exit code, or minus the signal that ended the process."""

from __future__ import annotations

import signal


def crash_name(status: int) -> str | None:
    if status >= 0:
        return None
    return signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"


def is_segfault(status: int | None) -> bool:
    return status in (-signal.SIGSEGV, 128 + signal.SIGSEGV)  # the second is how a shell passes it on


def is_request_to_stop(number: int) -> bool:
    return number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE)


def is_kill(number: int) -> bool:
    return number == signal.SIGKILL
