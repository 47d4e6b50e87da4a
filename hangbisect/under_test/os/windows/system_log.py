"""What Windows logged about the GPU during a probe."""

from __future__ import annotations

import time
from typing import Mapping

from ...common.identity import without_identity
from ...common.protocol import KernelLog
from .. import windows_events
from .starting import run_bounded

_SOURCE = "the event log"
_SECONDS_TO_READ = 8
_MOST_EVENTS = 200


class _Follower:
    def __init__(self) -> None:
        self._began = self._since = time.time()
        self._earlier: list[windows_events.TimeSpan] = []  # of the probes that have failed
        self._reported: set[str] = set()

    def mark(self) -> None:
        self._since = time.time()

    def since_mark(self, own: Mapping[int, str]) -> KernelLog:
        span = windows_events.TimeSpan(self._since, time.time())
        try:
            events = [event for event in _events_since(self._began) if event.identity not in self._reported]
        except OSError as error:
            return KernelLog(None, problem=str(error))
        lines = windows_events.lines_for(events, span, self._earlier, own)
        self._reported.update(event.identity for event in events)
        self._earlier.append(span)
        return KernelLog(_SOURCE, tuple(map(without_identity, lines)))

    def killed_for_memory(self, status: int | None) -> bool:
        return False  # Windows refuses an allocation, and kills nothing


def follow() -> _Follower:
    return _Follower()


def of_boot(boot_id: str, since: float) -> KernelLog:
    return of_last(time.time() - since, {})


def of_last(seconds: float, own: Mapping[int, str]) -> KernelLog:
    since = time.time() - seconds
    try:
        lines = windows_events.lines_for(_events_since(since), windows_events.TimeSpan(since, time.time()), [], own)
    except OSError as error:
        return KernelLog(None, problem=str(error))
    return KernelLog(_SOURCE, tuple(map(without_identity, lines)))


def _events_since(moment: float) -> list[windows_events.Event]:
    events = []
    for log, numbers in windows_events.WANTED.items():
        wanted = " or ".join(f"EventID={number}" for number in numbers)
        age = round((time.time() - moment) * 1000) + 1000
        query = f"*[System[({wanted}) and TimeCreated[timediff(@SystemTime) <= {age}]]]"
        argv = ["wevtutil", "qe", log, f"/q:{query}", "/f:xml", "/rd:true", f"/c:{_MOST_EVENTS}"]
        try:
            status, output = run_bounded(argv, _SECONDS_TO_READ)
        except OSError as error:
            status, output = None, error.strerror or ""
        if status != 0:
            raise OSError("wevtutil: " + (output.strip().partition("\n")[0][:200] or "no answer"))
        events += windows_events.parse(output)
    return events
