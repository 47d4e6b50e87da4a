"""Finding, describing and ending processes. No function here waits without a bound."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import tempfile
import time
from typing import Any, Callable, Iterable

REAP_SECONDS = 5.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Keep every descendant in our tree, even one that calls setsid and outlives its parent."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def forbid_core_dumps() -> None:
    # A limit of 0 does not stop a core that is piped to a handler. A limit of 1 stops both kinds.
    hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.setrlimit(resource.RLIMIT_CORE, (1 if hard else 0, hard))


def read(path: str) -> str | None:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return None


def listdir(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def _stat(path: str) -> list[str]:
    """The fields after the name, which may itself hold spaces and brackets. Empty if the process is gone."""
    return (read(f"{path}/stat") or "").rpartition(")")[2].split()


def describe(pid: int) -> dict[str, Any] | None:
    """A live process, by the thread that is most stuck. A zombie leader can still have one in the driver."""
    tasks = [f"/proc/{pid}/task/{task}" for task in sorted(listdir(f"/proc/{pid}/task"), key=int)]
    live = [(stat[0], task) for task in tasks for stat in [_stat(task)] if stat and stat[0] not in "ZX"]
    leader = _stat(f"/proc/{pid}")
    if not live or not leader:
        return None
    state, task = min(live, key=lambda thread: thread[0] != "D")
    wchan = read(f"{task}/wchan")
    return {"pid": pid, "born": int(leader[19]), "state": state, "wchan": None if wchan == "0" else wchan or None}


def descendants(spared: Iterable[int] = ()) -> list[int]:
    """Our live descendants, parents first."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, listdir("/proc")):
        stat = _stat(f"/proc/{name}")
        if stat:
            children.setdefault(int(stat[1]), []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found.extend(children.pop(pid, ()))
    return [pid for pid in found[1:] if pid not in spared and describe(pid)]


def send(pid: int, signum: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, signum)


def kill_descendants(spared: Iterable[int] = ()) -> dict[str, Any] | None:
    """SIGKILL them all, again for any that were forked meanwhile. Returns one that would not go."""
    deadline = time.monotonic() + REAP_SECONDS
    while True:
        left = descendants(spared)
        if not left:
            return None
        if time.monotonic() > deadline:
            return describe(left[0])
        for pid in left:
            send(pid, signal.SIGKILL)
        time.sleep(0.005)


def run_bounded(
    argv: list[str], seconds: float, cwd: str | None = None, give_up: Callable[[], bool] = lambda: False
) -> tuple[int | None, str]:
    """A helper command's status (None if it had to be killed) and the end of its output."""
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=cwd, start_new_session=True
        )
        while process.poll() is None and time.monotonic() < deadline and not give_up():
            time.sleep(0.005)
        status = process.poll()
        if status is None:
            send(-process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
        output.seek(max(0, output.tell() - 2**20))
        return status, output.read(2**20).decode(errors="replace")
