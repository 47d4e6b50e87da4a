"""What the tracer recorded, read from its files."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from hangbisect.model.call import Call
from hangbisect.model.messages import with_one_crash_heading
from hangbisect.under_test.common import ring, trace_files
from hangbisect.under_test.common.ranks import Rank, read_ranks


class _Event(msgspec.Struct, frozen=True, tag_field="event", tag=str.lower):
    pid: int
    time: float


class Began(_Event, frozen=True):
    parent: int
    rank: str | None  # from its environment, which its own children inherit
    forked_beside: tuple[str, ...]  # the other threads that its parent had at the fork


class EndingsLogged(_Event, frozen=True):
    """This Python, and its forks, log the signals that they send and the start of their exit."""


class WorkerBegan(_Event, frozen=True):
    """The process is a worker of `multiprocessing`."""


class Exiting(_Event, frozen=True):
    """The process has begun an orderly exit."""


class Replaced(_Event, frozen=True):
    """The process has called `exec`, on a system where the program then goes on in a new process."""


class Ended(_Event, frozen=True):
    """The supervisor has seen that the process is gone."""


class Signalled(_Event, frozen=True):
    """The process has sent a signal that ends a process."""

    target: int  # a pid, or a negated process group id
    number: int


class Reaped(_Event, frozen=True):
    """The process has waited for a child that did not exit with 0."""

    child: int
    status: int  # the exit code, or the negated signal number


class UncaughtError(_Event, frozen=True, rename={"message": "words", "with_causes": "whole"}):
    message: str
    with_causes: str
    while_handling: str = ""  # the exceptions in whose handlers it was raised
    lines: tuple[str, ...] = ()  # of its traceback, innermost first


class Died(UncaughtError, frozen=True):
    """An exception has ended the process."""


class ThreadDied(UncaughtError, frozen=True):
    """An exception has ended a thread other than the main one."""

    who: str = ""  # such as "thread loader"
    ident: int = 0


class FailedTest(_Event, frozen=True):
    """The first test of a pytest run has failed."""

    test: str  # pytest's id for it


class Raised(_Event, frozen=True):
    """An op has raised an exception, which the program may have caught."""

    call: Call
    error: str


class Completed(_Event, frozen=True):
    """A call that the tracer was told to watch for has succeeded."""

    call: Call


class Value(_Event, frozen=True):
    """`--check` has found a bad value."""

    kind: Literal["wrong", "overflow", "undefined"]
    message: str = msgspec.field(name="words")
    call: Call
    fits: tuple[str, ...] = ()


class Reference(_Event, frozen=True):
    op: str
    checked: bool


class Unchecked(_Event, frozen=True):
    """The program has done work of a kind that `--check` cannot see into."""

    what: str


class Unsaved(_Event, frozen=True):
    why: str


_ProcessEvent = Began | EndingsLogged | WorkerBegan | Exiting | Ended | Signalled | Reaped | Died | ThreadDied
Event = _ProcessEvent | Replaced | Raised | Completed | FailedTest | Value | Reference | Unchecked | Unsaved
_Kind = TypeVar("_Kind", bound=Event)


class Program(msgspec.Struct, frozen=True):
    python: str | None = None
    flags: dict[str, str] = {}
    facts: dict[str, str] = {}  # the versions of its Python and its torch, by their names in `Machine`
    workarounds: tuple[str, ...] = ()  # the workarounds that were active in it


@dataclass(frozen=True)
class Recording:
    """All that the tracer recorded of one run. It is empty for a program that was not traced."""

    cases: tuple[Call, ...] = ()  # each distinct case, in the order in which it first ran
    rings: Mapping[int, tuple[Call, ...]] = field(default_factory=dict)  # each process's last ops, oldest first
    ranks: Mapping[int, Rank] = field(default_factory=dict)
    dumps: Mapping[int, str] = field(default_factory=dict)  # faulthandler's stack dumps, by pid
    program: Program = field(default_factory=Program)
    all_events: tuple[Event, ...] = ()
    exit_codes: Mapping[int, int] = field(default_factory=dict)  # by pid, as each process saved its own

    def events(self, kind: type[_Kind]) -> list[_Kind]:
        """Return the events of one kind, oldest first."""
        return list(self._events_by_kind.get(kind, ()))

    @functools.cached_property
    def _events_by_kind(self) -> dict[type, list[Any]]:
        grouped: dict[type, list[Any]] = {}
        for event in self.all_events:
            grouped.setdefault(type(event), []).append(event)
        return grouped

    @property
    def last_time(self) -> float:
        """The time of the latest event."""
        return max((event.time for event in self.all_events), default=0.0)

    def rank_of(self, pid: int) -> int | None:
        """Return the rank of a process: the one that it joined as, or else the one that its launcher gave it."""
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
    """Decode the tracer's files, given by name. What cannot be read is skipped, since a power cut tears files."""

    def by_pid(prefix: str) -> dict[int, bytes]:
        named = ((name.removeprefix(prefix), data) for name, data in files.items() if name.startswith(prefix))
        return {int(pid): data for pid, data in named if pid.isdecimal()}

    logs = [files.get(trace_files.EVENTS, b""), *by_pid(trace_files.VALUES).values()]
    events = tuple(_decoded(b"\n".join(logs), Event))
    # As on Linux, the ops of a process are gone once it has called exec.
    replaced = {event.pid for event in events if isinstance(event, Replaced)}
    return Recording(
        tuple(_cases(files.get(trace_files.CASES, b""))),
        {
            pid: tuple(sorted(_calls(pid, data), key=lambda call: call.began))
            for pid, data in by_pid(trace_files.OPS).items()
            if pid not in replaced
        },
        read_ranks(by_pid(trace_files.COLLECTIVES)),
        {pid: _dump_text(data) for pid, data in by_pid(trace_files.DUMP).items()},
        next(_decoded(files.get(trace_files.PROGRAM, b""), Program), Program()),
        events,
        {pid: data[0] for pid, data in by_pid(trace_files.STATUS).items() if data},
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


def _dump_text(data: bytes) -> str:
    """Return a faulthandler dump as it would read on Linux, keeping its escapes for letters outside ASCII."""
    text = re.sub(r"\\(?!x[89a-f][0-9a-f]|u[0-9a-f]{4})", "/", data.decode(errors="replace").replace("\r\n", "\n"))
    return with_one_crash_heading(text)
