"""Finds the lock file that a Python thread is polling for, from the local variables in py-spy's dump."""

from __future__ import annotations

import os
import re
from typing import Any, Sequence

Frames = Sequence[Any]  # py-spy's, innermost first

_FILELOCK = re.compile(r"[/\\]filelock[/\\]")
_FILE_BATON = re.compile(r"[/\\]torch[/\\]utils[/\\]file_baton\.py$")


def is_polling(frames: Frames) -> bool:
    """Return whether the thread is inside the filelock package, or torch's own lock for building extensions."""
    return _is_in(_FILELOCK, frames) or _is_in(_FILE_BATON, frames)


def polled_path(frames: Frames) -> str | None:
    """Return the lock's path, from frames that were dumped with their local variables."""
    if _is_in(_FILELOCK, frames):
        return _local("lock_filename", frames)
    folder = _local("build_directory", frames)
    return folder and os.path.join(folder, "lock")


def _is_in(source: re.Pattern[str], frames: Frames) -> bool:
    return any(source.search(frame["filename"]) for frame in frames)


def _local(name: str, frames: Frames) -> str | None:
    shown = (local["repr"] or "" for frame in frames for local in frame["locals"] or () if local["name"] == name)
    return next((text.strip('"') for text in shown if text.startswith('"')), None)
