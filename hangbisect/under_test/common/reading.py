"""Reading files and folders that may vanish at any moment."""

from __future__ import annotations

import os


def read(path: str) -> str | None:
    """Return the file's text, stripped, or None if it cannot be read."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read().strip()
    except OSError:
        return None


def listdir(path: str) -> list[str]:
    """Return the sorted names in the folder, or none if it cannot be read."""
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []
