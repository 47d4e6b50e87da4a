"""A clock that leaves out the time in which this process was paused."""

from __future__ import annotations

import time

# Every loop that uses a stopwatch reads it several times a second.
_LONGEST_TURN = 1.0


class Stopwatch:
    """Counts seconds. A long gap between readings means that we were stopped or suspended, and is left out."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._total = 0.0

    def read(self) -> float:
        now = time.monotonic()
        self._total += min(now - self._last, _LONGEST_TURN)
        self._last = now
        return self._total
