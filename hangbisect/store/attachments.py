"""Files that belong to a case, such as saved inputs or a workaround. Each is stored under its digest."""

import hashlib
import re
import shutil
from pathlib import Path

from hangbisect.model.errors import UsageError
from hangbisect.store import folder


def digest_of(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()


def attach(run: Path, data: bytes) -> str:
    """Store the data in the run's folder, and return the digest by which a case's `files` refer to it."""
    digest = digest_of(data)
    if not _path(run, digest).exists():
        folder.write(_path(run, digest), data)
    return digest


def read(run: Path, digest: str) -> bytes:
    try:
        return _path(run, digest).read_bytes()
    except OSError as error:
        raise UsageError(f"{_path(run, digest)}: {error.strerror}") from None


def remove_all(run: Path) -> None:
    """Delete the run's attachments. A resumed run makes them again, and the result has its own copies."""
    shutil.rmtree(run / folder.ATTACHMENTS, ignore_errors=True)


def _path(run: Path, digest: str) -> Path:
    if not re.fullmatch("[0-9a-f]+", digest):
        raise UsageError(f"{digest!r} does not name a file of the run")
    return run / folder.ATTACHMENTS / digest
