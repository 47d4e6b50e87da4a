"""Recognises lines that show that a program or its GPU failed, but that give no sizes to make a case from."""

import re
from collections.abc import Callable

from hangbisect.model import messages

_KERNEL_LOG = re.compile(
    r"\b(?:amdgpu|amdkfd|kfd|NVRM|nvidia[-_]\w+)(?: [\da-f:.]+)?: |\[drm[:\]]|blocked for more than \d+ seconds"
)
_STACK = re.compile(r'most recent call (?:last|first)|File ".*", line \d+')
_WHAT_TO_RUN = (
    "run the program that failed as `hangbisect trace -- python app.py` to find its op, "
    "or as `hangbisect fix -- python app.py` to get it running"
)
# The most informative kinds come first, since a file with several is described by the first.
_KINDS: dict[str, Callable[[str], object]] = {
    "the kernel's log": _KERNEL_LOG.search,
    "a GPU's memory fault": messages.GPU_FAULT.search,
    "a GPU's hang": messages.GPU_HANG.search,
    "an error of the GPU's software": messages.is_gpu_error,
    "a Python stack": _STACK.search,
}


class SymptomLines:
    """Remembers where in one file each kind of failure message first appears."""

    def __init__(self) -> None:
        self._places: dict[str, str] = {}

    def add(self, place: str, line: str) -> bool:
        """Note the line if it shows a failure, and return whether it does."""
        kind = next((kind for kind, is_one in _KINDS.items() if is_one(line)), None)
        if kind:
            self._places.setdefault(kind, place)
        return kind is not None

    def refusal(self) -> str | None:
        """Return a message that says what the text is and which command to run, or None if no failure shows."""
        kind = next((kind for kind in _KINDS if kind in self._places), None)
        return kind and f"{self._places[kind]} shows {kind}, which gives no sizes to scan: {_WHAT_TO_RUN}"
