"""The lines that the GPU driver logged during a probe."""

from __future__ import annotations

import os
import re
import time
from typing import Any, Iterable

from . import run_bounded

_DRIVER = re.compile(r"amdgpu|amdkfd|\bkfd\b|\[drm|NVRM|nvidia", re.IGNORECASE)
_NO_JOURNAL = re.compile(r"No journal files|not seeing messages|insufficient permissions", re.IGNORECASE)
_MOST_LINES = 60
_MOST_RECORDS = 100_000


class KernelLog:
    def __init__(self, path: str = "/dev/kmsg") -> None:
        self._since = time.time()
        self._problem = ""
        self._fd: int | None = None
        try:
            self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._fd, 0, os.SEEK_END)
        except OSError as error:
            self._fd, self._problem = None, f"{path}: {error.strerror}; "

    def mark(self) -> None:
        self._since = time.time()
        if self._fd is not None:
            os.lseek(self._fd, 0, os.SEEK_END)

    def since_mark(self) -> dict[str, Any]:
        if self._fd is None:
            return from_journal(self._since, problem=self._problem)
        records = []
        for _ in range(_MOST_RECORDS):
            try:
                record = os.read(self._fd, 8192)
            except BrokenPipeError:
                continue  # the ring overran, and reading goes on from what is left
            except OSError:
                break
            if not record:
                break
            records.append(record)
        lines = b"".join(records).decode(errors="replace").splitlines()
        messages = (line.partition(";")[2] for line in lines if not line.startswith(" "))
        return {"source": "/dev/kmsg", "lines": _driver_lines(messages)}


def from_journal(since: float, boot: str = "", problem: str = "") -> dict[str, Any]:
    argv = ["journalctl", "-k", "--no-pager", "-o", "cat", "--since", f"@{since:.3f}"]
    try:
        status, output = run_bounded(argv + (["-b", boot.replace("-", "")] if boot else []), 10)
    except OSError as error:
        status, output = 127, error.strerror or ""
    if status != 0 or _NO_JOURNAL.search(output):
        reason = output.strip().partition("\n")[0][:200] or "no answer"
        return {"source": None, "problem": f"{problem}journalctl: {reason}"}
    return {"source": "journalctl", "lines": _driver_lines(output.splitlines())}


def _driver_lines(messages: Iterable[str]) -> list[str]:
    lines = [message[:300] for message in messages if _DRIVER.search(message)]
    # The cause comes first and the reset's outcome last.
    return lines if len(lines) <= _MOST_LINES else lines[: _MOST_LINES // 2] + lines[-_MOST_LINES // 2 :]
