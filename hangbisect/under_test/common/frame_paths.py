"""Normalises the path in a stack frame, whatever system and Python it comes from."""

from __future__ import annotations

import os
import re
import sys

_STANDARD_MODULES = getattr(sys, "stdlib_module_names", ())


def is_zipped_stdlib(path: str) -> bool:
    """Return whether this is a standard library file of Windows' embedded Python, whose paths have no folder."""
    return os.name == "nt" and re.split(r"\\|\.py$", path)[0] in _STANDARD_MODULES


def frame_path(path: str) -> str:
    """Return the path with forward slashes, and under /Lib/ if it is in an embedded Python's standard library."""
    return ("/Lib/" if is_zipped_stdlib(path) else "") + path.replace(os.sep, "/")
