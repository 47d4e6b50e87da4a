"""The versions of an installed torch, found without importing it."""

from __future__ import annotations

import os
import re

from .reading import read

_TORCH_VERSIONS = {
    "__version__": "torch",
    "git_version": "torch_git",
    "hip": "rocm",
    "rocm": "rocm_release",
    "cuda": "cuda",
}


def torch_versions(folder: str | None) -> dict[str, str]:
    """Read the versions from the files in torch's folder, which works even where importing torch hangs."""
    source = read(os.path.join(folder, "version.py")) if folder else None
    found = re.findall(r"^(\w+)(?:: [^=]+)? = ['\"](.*)['\"]$", source or "", re.MULTILINE)
    return {_TORCH_VERSIONS[name]: value for name, value in found if name in _TORCH_VERSIONS}
