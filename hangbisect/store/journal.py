"""The durable record of a run, which is also its cache: one JSON object a line, synced before the next probe."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from hangbisect.model.case import Case
from hangbisect.model.errors import UsageError
from hangbisect.model.settings import Job
from hangbisect.store import format_1, format_2
from hangbisect.store.folder import JOURNAL, cannot_write
from hangbisect.store.history import History
from hangbisect.store.records import FORMAT, End, Header, Record, Start
from hangbisect.under_test.os import disk
from hangbisect.version import VERSION


def read_records(folder: Path) -> Iterator[tuple[Record, int]]:
    """Yield each record in today's format, and the length of its line. A torn last line is left out."""
    path = folder / JOURNAL
    old: format_1.JournalReader | None = None
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    return
                try:
                    fields = msgspec.json.decode(line, type=dict[str, Any])
                    if fields.get("type") == "header":
                        header = _header(fields, path)
                        old = format_1.JournalReader(header.job) if header.format == 1 else None
                    record = old.record(fields) if old else msgspec.convert(fields, Record)
                    yield format_2.with_todays_verdict(record), len(line)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    if file.readline().endswith(b"\n"):
                        raise UsageError(f"{path}, line {number}: {error}") from None
    except OSError as error:
        raise UsageError(f"{folder} is not a run's folder: {JOURNAL}: {error.strerror}") from None


def _header(fields: dict[str, Any], path: Path) -> Header:
    found = msgspec.convert(fields.get("format"), int)
    if found > FORMAT:
        raise UsageError(f"{path} has format {found}, from a later hangbisect: upgrade to open it")
    return msgspec.convert(fields, Header)


def _replay(folder: Path) -> tuple[History, int]:
    """Read the journal. Return its history, and the length in bytes of its complete lines."""
    records = read_records(folder)
    header, length = next(records, (None, 0))
    if not isinstance(header, Header):
        raise UsageError(f"{folder / JOURNAL} has no header: the run never began, so start it again")
    history = History(header)
    for number, (record, size) in enumerate(records, 2):
        if isinstance(record, End) and not history.has_started(record.id):
            raise UsageError(f"{folder / JOURNAL}, line {number}: probe {record.id} ends but never started")
        history.add(record)
        length += size
    return history, length


class Journal:
    """The open journal of a run. It holds a lock, which keeps a second run out of the folder."""

    def __init__(self, folder: Path, job: Job | None = None) -> None:
        """Start a new journal for `job` or, if that is None, continue the journal in the folder."""
        self.path = folder / JOURNAL
        self._lock = threading.RLock()
        new = os.O_CREAT | os.O_EXCL if job else 0
        try:
            self._fd = os.open(self.path, os.O_WRONLY | os.O_APPEND | disk.BINARY | new, 0o666)
        except OSError as error:
            problem = "cannot be used for a run" if job else "is not a run's folder that can be resumed"
            raise UsageError(f"{folder} {problem}: {JOURNAL}: {error.strerror}") from None
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            if not disk.try_lock(self._fd):
                raise UsageError(f"another hangbisect is using {folder}")
            if job:
                self._begin(Header(FORMAT, VERSION, job))
            else:
                self.history, self._length = _replay(folder)
                os.ftruncate(self._fd, self._length)
            on_error.pop_all()

    def _begin(self, header: Header) -> None:
        self.history, self._length = History(header), 0
        try:
            self._write(header)
        except UsageError:
            self.path.unlink()
            raise
        disk.sync_folder(self.path.parent)
        disk.sync_folder(self.path.parent.parent)

    def append(self, record: Record) -> None:
        with self._lock:
            if self.history.last_format != FORMAT:
                self._write(Header(FORMAT, VERSION, self.history.job))
            self._write(record)

    def start(self, numbered: Callable[[int], Start]) -> int:
        """Append the `Start` record that `numbered` builds from the next free probe id, and return that id."""
        with self._lock:
            start = numbered(self.history.next_id)
            self.append(start)
        return start.id

    def case_to_continue(self, environment: int, row: int) -> Case | None:
        """Return the case with which 0.1.0 began this row of the result, or None.

        The current release may build another. A resumed run continues with the old case, so that what it showed,
        such as a machine going down, still counts.
        """
        if self.history.first_format != 1 or self.history.job.settings.assume_hangs:
            return None
        for record, _ in read_records(self.path.parent):
            if isinstance(record, Header) and record.format != 1:
                break
            if isinstance(record, Start) and (record.environment, record.entry) == (environment, row):
                return record.case
        return None

    def _write(self, record: Record) -> None:
        line = msgspec.json.encode(record) + b"\n"
        try:
            written = 0
            while written < len(line):
                written += os.write(self._fd, line[written:])
            # A pass in a shared process is not synced: thousands come in a row, and the next start syncs it anyway.
            if not (isinstance(record, End) and record.outcome.shared and record.outcome.passed):
                disk.sync_data(self._fd)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, self._length)
            raise cannot_write(self.path, error) from None
        self._length += len(line)
        self.history.add(record)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            disk.sync_data(self._fd)
        os.close(self._fd)
