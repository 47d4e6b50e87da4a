"""What the tracer recorded, read from its files."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from hangbisect.model.call import Call
from hangbisect.under_test.common import ring, trace_files
from hangbisect.under_test.common.ranks import Rank, read_ranks


class _Event(msgspec.Struct, frozen=True, tag_field="event", tag=str.lower):
    pid: int
    time: float


class Began(_Event, frozen=True):
    parent: int
    rank: str | None  # as its environment says, which its own children inherit
    forked_beside: tuple[str, ...]  # the other threads of its parent


class Ended(_Event, frozen=True):
    pass


class Died(_Event, frozen=True):
    """Of an exception."""

    words: str
    whole: str  # with its causes


class Raised(_Event, frozen=True):
    call: Call
    error: str


class Completed(_Event, frozen=True):
    """A call that the tracer was told to watch for has ended well."""

    call: Call


class Value(_Event, frozen=True):
    kind: Literal["wrong", "overflow", "undefined"]
    words: str
    call: Call
    fits: tuple[str, ...] = ()


class Reference(_Event, frozen=True):
    op: str
    checked: bool


class Unsaved(_Event, frozen=True):
    why: str


Event = Began | Ended | Died | Raised | Completed | Value | Reference | Unsaved
_Kind = TypeVar("_Kind", bound=Event)


class Program(msgspec.Struct, frozen=True):
    python: str | None = None
    flags: dict[str, str] = {}
    facts: dict[str, str] = {}  # the versions of its Python and its torch, by their names in `Machine`


@dataclass(frozen=True)
class Recording:
    cases: tuple[Call, ...]  # each distinct one, in the order in which it first ran
    rings: Mapping[int, tuple[Call, ...]]  # each process's last ops, oldest first
    ranks: Mapping[int, Rank]
    dumps: Mapping[int, str]  # faulthandler's
    program: Program
    all_events: tuple[Event, ...]

    def events(self, kind: type[_Kind]) -> list[_Kind]:
        return [event for event in self.all_events if isinstance(event, kind)]

    def rank_of(self, pid: int) -> int | None:
        joined = next((number for number, rank in self.ranks.items() if rank.pid == pid), None)
        began = {event.pid: event for event in self.events(Began)}
        if joined is not None or pid not in began:
            return joined
        rank, parent = began[pid].rank, began.get(began[pid].parent)
        is_inherited = parent is not None and parent.rank == rank
        return int(rank) if rank and rank.isdecimal() and not is_inherited else None


def read_folder(folder: Path) -> Recording:
    files = {}
    for path in sorted(folder.glob("*")):
        if not path.name.startswith(trace_files.INPUTS):
            with contextlib.suppress(OSError):
                files[path.name] = path.read_bytes()
    return read_files(files)


def read_files(files: Mapping[str, bytes]) -> Recording:
    """A power cut may have torn any of them, so what cannot be read is passed over."""

    def by_pid(prefix: str) -> dict[int, bytes]:
        named = ((name.removeprefix(prefix), data) for name, data in files.items() if name.startswith(prefix))
        return {int(pid): data for pid, data in named if pid.isdecimal()}

    return Recording(
        tuple(_cases(files.get(trace_files.CASES, b""))),
        {
            pid: tuple(sorted(_calls(pid, data), key=lambda call: call.began))
            for pid, data in by_pid(trace_files.OPS).items()
        },
        read_ranks(by_pid(trace_files.COLLECTIVES)),
        {pid: data.decode(errors="replace") for pid, data in by_pid(trace_files.DUMP).items()},
        next(_decoded(files.get(trace_files.PROGRAM, b""), Program), Program()),
        tuple(
            _decoded(b"\n".join([files.get(trace_files.EVENTS, b""), *by_pid(trace_files.VALUES).values()]), Event)
        ),
    )


def _decoded(lines: bytes, kind: Any) -> Iterator[Any]:
    decoder = msgspec.json.Decoder(kind)
    for line in lines.splitlines():
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            yield decoder.decode(line)


def _cases(lines: bytes) -> Iterator[Call]:
    for began, _, record in (line.partition(b" ") for line in lines.splitlines()):
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            yield replace(msgspec.json.decode(record, type=Call), began=float(began))


def _calls(pid: int, data: bytes) -> Iterator[Call]:
    for slot in ring.slots(data):
        place = {"pid": pid, "number": slot.number, "state": slot.state, "began": slot.began, "error": slot.error}
        with contextlib.suppress(msgspec.ValidationError):
            yield msgspec.convert(slot.record | place, Call)
