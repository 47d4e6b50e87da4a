"""The entries of Windows' event log that bear on a GPU, from the XML that `wevtutil` prints."""

from __future__ import annotations

import calendar
import re
import time
from typing import Iterable, Mapping, NamedTuple, Sequence

WANTED = {"System": (4101, 41), "Application": (1001, 1000)}
RESET = "Windows reset the GPU"
_RESET_CODES = ("117", "141")  # VIDEO_TDR_TIMEOUT_DETECTED, VIDEO_ENGINE_TIMEOUT_DETECTED
_FAILED_RESET = "278"  # VIDEO_TDR_FAILURE
_ENTRY = re.compile(
    r"<Provider Name=.([^'\"]+).*?<EventID[^>]*>(\d+)<.*?SystemTime=.([\d-]+T[\d:]+)(\.\d+)?(.*?)</Event>",
    re.DOTALL,
)
_DATA = re.compile(r"<Data\b[^>]*?(?:/>|>(.*?)</Data>)", re.DOTALL)
_DUMP = re.compile(r"WATCHDOG\w*-(\d{8}-\d{4})\.dmp")


class TimeSpan(NamedTuple):
    start: float  # by time.time
    end: float

    def overlaps(self, other: TimeSpan) -> bool:
        return self.start <= other.end and other.start <= self.end


class Event(NamedTuple):
    identity: str  # equal for two entries about the same incident
    when: TimeSpan  # when it happened, which may be long before it was logged
    text: str
    pid: int | None = None  # if it concerns only one process


def parse(xml: str) -> list[Event]:
    """Return the resets, the crashes and the unclean shutdowns among these entries."""
    events = []
    for provider, number, second, fraction, rest in _ENTRY.findall(xml):
        logged = calendar.timegm(time.strptime(second, "%Y-%m-%dT%H:%M:%S")) + float(fraction or 0)
        event = Event(f"{provider} {logged}", TimeSpan(logged, logged), f"({provider}, event {number})")
        events.append(_described(event, f"{provider} {number}", _DATA.findall(rest)))
    return [event for event in events if event]


def _described(event: Event, kind: str, data: list[str]) -> Event | None:
    fields = dict(enumerate(data))
    if kind == "Display 4101":
        return event._replace(text=f"{RESET}: driver {fields.get(0)} stopped responding {event.text}")
    if kind == "Microsoft-Windows-Kernel-Power 41":
        why = "a GPU reset failed" if fields.get(0) == _FAILED_RESET else f"bug check code {fields.get(0)}"
        return event._replace(text=f"Windows went down: {why} {event.text}")
    if kind == "Application Error 1000" and re.fullmatch(r"(0x)?[0-9a-f]+", fields.get(8, "")):
        text = f"{data[0]} crashed in {data[3]} with code {data[6]} {event.text}"
        return event._replace(text=text, pid=int(data[8], 16))
    if (
        kind == "Windows Error Reporting 1001"
        and fields.get(2) == "LiveKernelEvent"
        and fields.get(5) in _RESET_CODES
    ):
        event = event._replace(text=f"{RESET}: LiveKernelEvent {data[5]} {event.text}")
        # It comes up to a minute late, and again whenever Windows retries the report. Its dump has the local time.
        if dump := _DUMP.search(" ".join(data)):
            minute = time.mktime(time.strptime(dump[1], "%Y%m%d-%H%M"))
            return event._replace(identity=dump[0], when=TimeSpan(minute, min(minute + 60, event.when.end)))
        return event._replace(when=TimeSpan(event.when.end - 60, event.when.end))
    return None


def lines_for(
    events: Iterable[Event], probe: TimeSpan, earlier: Sequence[TimeSpan], own: Mapping[int, str]
) -> list[str]:
    """Return a line for each event of this probe, and for each late one that may belong to an `earlier` failure."""
    lines = []
    for event in sorted({event.identity: event for event in events}.values(), key=lambda event: event.when):
        if event.pid is not None and event.pid not in own:
            continue
        if any(map(event.when.overlaps, earlier)):
            lines.append(f"Logged late, so it may be an earlier probe's: {event.text}")
        elif event.when.overlaps(probe):
            lines.append(event.text)
    return lines
