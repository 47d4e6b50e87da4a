"""The durable record of a run, which is also its cache: one JSON object a line, synced as it is written."""

import contextlib
import fcntl
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hangbisect.case import Case
from hangbisect.errors import UsageError
from hangbisect.machine.facts import Machine
from hangbisect.outcome import Outcome
from hangbisect.settings import Job

JOURNAL = "journal.jsonl"
FORMAT = 1


class _Record(msgspec.Struct, frozen=True, tag=str.lower):
    pass


class Header(_Record, frozen=True):
    format: int
    hangbisect: str
    job: Job


class Facts(_Record, frozen=True):
    """A stack as it was first seen. `baseline` is the probe in which its control failed, if it did."""

    stack: int
    machine: Machine
    baseline: int | None = None


class Start(_Record, frozen=True):
    id: int
    stack: int
    entry: int | None  # the case of the job that it serves; None for a check of the device's health
    case: Case
    deadline: float
    boot_id: str
    time: float


class End(_Record, frozen=True):
    id: int
    outcome: Outcome


class Void(_Record, frozen=True):
    """The probe showed nothing, and may run again."""

    id: int
    why: str


class Wedge(_Record, frozen=True):
    """The device was bad after this probe."""

    id: int


Record = Header | Facts | Start | End | Void | Wedge
_DECODER: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


class _Format(msgspec.Struct):
    format: int


class History:
    """What the records say so far."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.facts: dict[int, Facts] = {}
        self.starts: dict[int, Start] = {}
        self.outcomes: dict[int, Outcome] = {}
        self.in_flight: set[int] = set()
        self.failures = 0  # not counting checks of health
        self._by_case: dict[tuple[int, bytes], list[int]] = defaultdict(list)

    def add(self, record: Record) -> None:
        match record:
            case Facts():
                self.facts[record.stack] = record
            case Start():
                self.starts[record.id] = record
                self.in_flight.add(record.id)
                if record.entry is not None:
                    self._by_case[record.stack, record.case.key].append(record.id)
            case End():
                self.in_flight.discard(record.id)
                self.outcomes[record.id] = record.outcome
                self.failures += self._is_failure(record.id)
            case Void():
                self.in_flight.discard(record.id)
                self.failures -= self._is_failure(record.id)
                self.outcomes.pop(record.id, None)
            case Wedge() if record.id in self.outcomes:
                self.outcomes[record.id] = replace(self.outcomes[record.id], wedged=True)

    def _is_failure(self, probe: int) -> bool:
        return probe in self.outcomes and self.outcomes[probe].failed and self.starts[probe].entry is not None

    def runs_of(self, stack: int, case: Case) -> list[int]:
        """The finished probes of this case, oldest first."""
        return [probe for probe in self._by_case.get((stack, case.key), ()) if probe in self.outcomes]


def read_history(folder: Path) -> History:
    return _replay(folder / JOURNAL)[0]


def _replay(path: Path) -> tuple[History, int]:
    """The history, and the length of the whole lines that hold it. A torn last line is left out."""
    try:
        lines = path.read_bytes().split(b"\n")[:-1]
    except OSError as error:
        raise UsageError(f"{path.parent} is not a run's folder: {path.name}: {error.strerror}") from None
    records = list(_records(path, lines))
    if not records or not isinstance(records[0], Header):
        raise UsageError(f"{path} has no header: the run never began, so start it again")
    history = History(records[0].job)
    for number, record in enumerate(records, 1):
        if isinstance(record, End) and record.id not in history.starts:
            raise UsageError(f"{path}, line {number}: probe {record.id} ends but never started")
        history.add(record)
    return history, sum(len(line) + 1 for line in lines[: len(records)])


def _records(path: Path, lines: list[bytes]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        try:
            if number == 1 and (found := msgspec.json.decode(line, type=_Format).format) > FORMAT:
                raise UsageError(f"{path} has format {found}, from a later hangbisect: upgrade to open it")
            yield _DECODER.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if number < len(lines):
                raise UsageError(f"{path}, line {number}: {error}") from None


class Journal:
    """The open journal of a run. Holding it is what keeps a second run out of the folder."""

    def __init__(self, folder: Path, header: Header | None = None) -> None:
        """Begin a journal with `header`, or with none go on with the one that is there."""
        self.path = folder / JOURNAL
        self._lock = threading.RLock()
        try:
            self._fd = os.open(
                self.path, os.O_WRONLY | os.O_APPEND | (os.O_CREAT | os.O_EXCL if header else 0), 0o666
            )
        except OSError as error:
            problem = "cannot be used for a run" if header else "is not a run's folder that can be resumed"
            raise UsageError(f"{folder} {problem}: {JOURNAL}: {error.strerror}") from None
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            try:
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"another hangbisect is using {folder}") from None
            if header:
                self.history, self._length = History(header.job), 0
                with contextlib.ExitStack() as never_began:
                    never_began.callback(self.path.unlink)
                    self.append(header)
                    never_began.pop_all()
                sync_folder(folder)
                sync_folder(folder.parent)
            else:
                self.history, self._length = _replay(self.path)
                os.ftruncate(self._fd, self._length)
            on_error.pop_all()

    def append(self, record: Record) -> None:
        line = msgspec.json.encode(record) + b"\n"
        with self._lock:
            try:
                written = 0
                while written < len(line):
                    written += os.write(self._fd, line[written:])
                os.fsync(self._fd)
            except OSError as error:
                with contextlib.suppress(OSError):
                    os.ftruncate(self._fd, self._length)
                raise cannot_write(self.path, error) from None
            self._length += len(line)
            self.history.add(record)

    def start(self, stack: int, entry: int | None, case: Case, deadline: float, boot_id: str, time: float) -> int:
        with self._lock:
            probe = len(self.history.starts) + 1
            self.append(Start(probe, stack, entry, case, round(deadline, 3), boot_id, round(time, 3)))
        return probe

    def close(self) -> None:
        os.close(self._fd)


def sync_folder(folder: Path) -> None:
    """Make a new name in it durable. Some network and WSL file systems cannot."""
    with contextlib.suppress(OSError):
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def cannot_write(path: Path, error: OSError) -> UsageError:
    return UsageError(f"cannot write {path}: {error.strerror}. What is journalled is kept: mend that, then resume")
