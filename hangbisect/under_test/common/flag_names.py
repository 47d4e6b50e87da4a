"""Telling which environment variables are flags, in the same way in hangbisect, the supervisor and the tracer."""

from __future__ import annotations

import fnmatch
from typing import Iterable


def is_among(name: str, patterns: Iterable[str]) -> bool:
    """Return whether the variable's name matches one of the patterns, such as `HSA_*`."""
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
