"""A run's folder, and the files in it other than the journal."""

import contextlib
import itertools
import os
import re
import time
from pathlib import Path

import msgspec

from hangbisect.errors import UsageError
from hangbisect.results import SCHEMA, Comparison, Result
from hangbisect.store.journal import JOURNAL, cannot_write, sync_folder

RESULT = "result.json"
REPORT = "report.md"
_OURS = re.compile(
    r"journal\.jsonl|result\.json|report\.md|repro(-\d+)?\.py|shapes\.toml|plot\.png|trace|stack-\d+"
)


def create(out: str | None, name: str) -> Path:
    """A folder that holds nothing which this run would write over."""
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
    """Replace the file whole and durably: after a power cut it is the old one or the new one."""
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
    sync_folder(path.parent)


class _Peek(msgspec.Struct):
    schema: int
    targets: list[msgspec.Raw] | None = None


def read_result(folder: Path) -> Result | Comparison:
    path = folder / RESULT
    try:
        data = path.read_bytes()
        peek = msgspec.json.decode(data, type=_Peek)
        if peek.schema > SCHEMA:
            raise UsageError(f"{path} has schema {peek.schema}, from a later hangbisect: upgrade to open it")
        if peek.targets is None:
            return msgspec.json.decode(data, type=Result)
        return msgspec.json.decode(data, type=Comparison)
    except OSError as error:
        hint = "; resume the run to get one" if (folder / JOURNAL).exists() else ""
        raise UsageError(f"{folder} holds no result: {RESULT}: {error.strerror}{hint}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path}: {error}") from None
