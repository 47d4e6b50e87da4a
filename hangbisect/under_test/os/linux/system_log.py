"""The lines that the GPU driver logged during a probe, from /dev/kmsg or else from the journal."""

from __future__ import annotations

import os
import re
import signal
import time
from dataclasses import replace
from typing import Iterable, Mapping

from ...common.identity import without_identity
from ...common.protocol import KernelLog
from ...common.reading import read
from .starting import run_bounded

_DRIVER = re.compile(r"amdgpu|amdkfd|\bkfd\b|\[drm|NVRM|nvidia", re.IGNORECASE)
_RECORD = re.compile(r"\d+,\d+,(?P<microseconds>\d+)[^;]*;(?P<message>.*)")
_NO_JOURNAL = re.compile(r"No journal files|not seeing messages|insufficient permissions", re.IGNORECASE)
# A fault is one process's. A timeout, a reset or a card that fell off the bus (Xid 79) hits all, whomever it names.
_FAULT = re.compile(r"page fault|GPU fault detected|Xid \([^)]*\): (?!79\b)")
_DETAIL_OF_A_FAULT = re.compile(
    r"(?:amdgpu|\d): (?:\s|(?:in |for )?[Pp]rocess \S.* pid )|PROTECTION_FAULT|in page starting|VM fault"
)
_OWNER = re.compile(
    r"pid=(?P<pid>\d+)(?:, name=(?P<name>[^,]+))?|[Pp]rocess (?P<amd_name>\S.*?) pid (?P<amd_pid>[1-9]\d*)"
)
_THREAD_OF_TORCH = re.compile(r"pt_|cuda")  # NVIDIA may give a thread's name, and we know only the processes'
_HOSTS_PID_NAMESPACE = "pid:[4026531836]"  # PROC_PID_INIT_INO
_IN_A_CONTAINER = "the log has the host's process ids, so in a container a fault here may be another process's"
_MOST_LINES = 60
_MOST_RECORDS = 100_000


class _Follower:
    def __init__(self, path: str) -> None:
        self._problem = ""
        self._fd: int | None = None
        try:
            self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._fd, 0, os.SEEK_END)
        except OSError as error:
            self._fd, self._problem = None, f"{path}: {error.strerror}; "
        self.mark()

    def mark(self) -> None:
        self._since, self._oom_kills = time.time(), _oom_kills()
        if self._fd is not None:
            os.lseek(self._fd, 0, os.SEEK_END)

    def since_mark(self, own: Mapping[int, str]) -> KernelLog:
        log = _from_journal(self._since, problem=self._problem) if self._fd is None else _from_kmsg(self._fd)
        return _about(own, log)

    def killed_for_memory(self, status: int | None) -> bool:
        return status == -signal.SIGKILL and _oom_kills() != self._oom_kills


def follow(path: str = "/dev/kmsg") -> _Follower:
    return _Follower(path)


def of_boot(boot_id: str, since: float) -> KernelLog:
    return _shortened(_from_journal(since, boot_id))


def of_last(seconds: float, own: Mapping[int, str], path: str = "/dev/kmsg") -> KernelLog:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        return _about(own, _from_journal(time.time() - seconds, problem=f"{path}: {error.strerror}; "))
    try:
        return _about(own, _from_kmsg(fd, since=time.monotonic() - seconds))
    finally:
        os.close(fd)


def _about(own: Mapping[int, str], log: KernelLog) -> KernelLog:
    in_a_container = os.path.basename(os.path.realpath("/proc/self/ns/pid")) != _HOSTS_PID_NAMESPACE
    return _shortened(without_others_faults(log, own, in_a_container=in_a_container))


def without_others_faults(log: KernelLog, own: Mapping[int, str], *, in_a_container: bool) -> KernelLog:
    """Drop each fault that names another process: by its pid or, in a container, by its name."""
    kept: list[str] = []
    for entry in _entries(log.lines):
        owner = _OWNER.search("\n".join(entry)) if _FAULT.search(entry[0]) else None
        if owner and in_a_container:
            name = owner["name"] or owner["amd_name"]
            if name and name not in own.values() and not _THREAD_OF_TORCH.match(name):
                continue
            log = replace(log, problem=_IN_A_CONTAINER)
        elif owner and int(owner["pid"] or owner["amd_pid"]) not in own:
            continue
        kept += entry
    return replace(log, lines=tuple(kept))


def _entries(lines: Iterable[str]) -> list[list[str]]:
    """Group each fault's line with the details that follow it. Any other line is a group by itself."""
    entries: list[list[str]] = []
    for line in lines:
        if (
            entries
            and _FAULT.search(entries[-1][0])
            and _DETAIL_OF_A_FAULT.search(line)
            and not _FAULT.search(line)
        ):
            entries[-1].append(line)
        else:
            entries.append([line])
    return entries


def _oom_kills() -> list[str]:
    return re.findall(r"^oom_kill (\d+)", read("/proc/vmstat") or "", re.MULTILINE)


def _from_kmsg(fd: int, since: float = 0.0) -> KernelLog:
    """Return the driver's unread lines from /dev/kmsg, starting at the `time.monotonic` value `since`."""
    records = []
    for _ in range(_MOST_RECORDS):
        try:
            record = os.read(fd, 8192)
        except BrokenPipeError:
            continue  # the kernel's buffer overran, and reading goes on from what is left
        except OSError:
            break
        if not record:
            break
        records.append(record)
    lines = b"".join(records).decode(errors="replace").splitlines()
    matches = filter(None, map(_RECORD.match, lines))
    messages = (match["message"] for match in matches if int(match["microseconds"]) >= since * 1e6)
    return KernelLog(
        "/dev/kmsg", tuple(message.replace(r"\x09", "\t") for message in messages if _DRIVER.search(message))
    )


def _from_journal(since: float, boot: str = "", problem: str = "") -> KernelLog:
    argv = ["journalctl", "-k", "--no-pager", "-o", "cat", "--since", f"@{since:.3f}"]
    try:
        status, output = run_bounded(argv + (["-b", boot.replace("-", "")] if boot else []), 10)
    except OSError as error:
        status, output = 127, error.strerror or ""
    if status != 0 or _NO_JOURNAL.search(output):
        reason = output.strip().partition("\n")[0][:200] or "no answer"
        return KernelLog(None, problem=f"{problem}journalctl: {reason}")
    return KernelLog("journalctl", tuple(filter(_DRIVER.search, output.splitlines())))


def _shortened(log: KernelLog) -> KernelLog:
    """Keep the first and the last lines of a long log: the cause comes first and the reset's outcome last."""
    half = _MOST_LINES // 2
    lines = log.lines if len(log.lines) <= _MOST_LINES else log.lines[:half] + log.lines[-half:]
    return replace(log, lines=tuple(without_identity(line[:300]) for line in lines))
