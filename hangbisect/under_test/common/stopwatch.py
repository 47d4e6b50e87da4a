"""Time in which we were awake."""

from __future__ import annotations

import time

# Every loop that holds a stopwatch turns several times a second.
_LONGEST_TURN = 1.0


class Stopwatch:
    """A gap between two readings means that we were stopped, frozen or suspended, and so does not count."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._total = 0.0

    def read(self) -> float:
        now = time.monotonic()
        self._total += min(now - self._last, _LONGEST_TURN)
        self._last = now
        return self._total
