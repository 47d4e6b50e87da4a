"""Reads of other processes that may never return: they need a lock that one which is stuck in a driver may hold."""

from __future__ import annotations

import threading
from typing import Callable, Iterable, TypeVar

from ..common.stopwatch import Stopwatch

_SECONDS = 3.0

Value = TypeVar("Value")


class BoundedReads:
    def __init__(self, idle: Callable[[], object]) -> None:
        self._idle = idle
        self._readers: dict[int, threading.Thread] = {}  # by pid

    def of_each(self, pids: Iterable[int], read: Callable[[int], Value]) -> dict[int, Value]:
        """Return the reads that ended in time. A process whose earlier read still blocks is left out."""
        found: dict[int, Value] = {}

        def keep(pid: int) -> None:
            found[pid] = read(pid)

        blocked = {pid: reader for pid, reader in self._readers.items() if reader.is_alive()}
        new = {pid: threading.Thread(target=keep, args=(pid,), daemon=True) for pid in pids if pid not in blocked}
        self._readers = {**blocked, **new}
        for reader in new.values():
            reader.start()
        waited = Stopwatch()
        while any(reader.is_alive() for reader in new.values()) and waited.read() < _SECONDS:
            self._idle()
        return dict(found)
