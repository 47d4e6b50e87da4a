"""A run's folder: making one, and writing a file into it."""

import contextlib
import itertools
import os
import re
import time
from pathlib import Path

from hangbisect.model.errors import UsageError
from hangbisect.under_test.os import disk

JOURNAL = "journal.jsonl"
ATTACHMENTS = "attachments"
_OURS = re.compile(
    r"journal\.jsonl|result\.json|report\.md|repro(-\d+)?\.py|workaround(_\d+)?\.py|shapes\.toml|plot\.png"
    r"|attachments|trace(-\d+)?|stack-\d+"
)


def create(out: str | None, name: str) -> Path:
    """Make the run's folder and return it. Refuse an `out` that holds files which the run would write over."""
    try:
        if out is None:
            return _new_folder(Path("hangbisect-runs"), name)
        folder = Path(out)
        folder.mkdir(parents=True, exist_ok=True)
        taken = sorted(path.name for path in folder.iterdir() if _OURS.fullmatch(path.name))
    except OSError as error:
        raise UsageError(f"cannot make the run's folder {out or 'hangbisect-runs'}: {error.strerror}") from None
    if taken:
        raise UsageError(f"{folder} already holds {taken[0]}: give another --out, or resume the run that is there")
    return folder


def _new_folder(parent: Path, name: str) -> Path:
    parent.mkdir(exist_ok=True)
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9]+', '-', name).strip('-')[:40]}"
    for number in itertools.count(1):
        folder = parent / (stem if number == 1 else f"{stem}-{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder
    raise AssertionError("unreachable")


def write(path: Path, content: str | bytes) -> None:
    """Replace the file atomically and durably: after a power cut it is either the old one or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise cannot_write(path, error) from None
    disk.sync_folder(path.parent)


def cannot_write(path: Path, error: OSError) -> UsageError:
    return UsageError(f"cannot write {path}: {error.strerror}. What is journalled is kept: fix that, then resume")
