"""Every call that is particular to Linux: /proc, prctl, signals, sessions and locks. None waits without a bound."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import resource
import signal
import subprocess
import tempfile
import termios
import time
import tty
from typing import Callable, Iterable, Iterator, NamedTuple

from ...common.protocol import ProcessState

REAP_SECONDS = 5.0
TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_libc = ctypes.CDLL(None)
_older_than_us: set[tuple[str, int]] = set()


class Task(NamedTuple):
    """A process or a thread."""

    id: int
    name: str
    state: str
    parent: int
    born: int  # in the kernel's ticks since boot
    faults_of_ended_children: int


def adopt_orphans() -> None:
    """Keep every descendant in our tree, even one that calls setsid and outlives its parent."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def signal_when_parent_dies(signum: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signum), 0, 0, 0)


def allow_sampling_by(supervisor: int) -> None:
    """Ubuntu lets only a process's ancestors read its stacks, and the sampler is its sibling."""
    _libc.prctl(_PR_SET_PTRACER, ctypes.c_ulong(supervisor), 0, 0, 0)


def try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def terminal_like(fd: int) -> tuple[int, int]:
    """The two ends of a new terminal that is as wide as `fd`, and passes bytes on unchanged."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8)))
    return ours, theirs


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


def _task(path: str) -> Task | None:
    # The name may itself hold spaces and brackets.
    head, _, tail = (read(f"{path}/stat") or "").rpartition(")")
    fields = tail.split()
    if not fields:
        return None
    number, _, name = head.partition(" (")
    return Task(int(number), name, fields[0], int(fields[1]), int(fields[19]), int(fields[8]))


def process(pid: int) -> Task | None:
    return _task(f"/proc/{pid}")


def threads(pid: int) -> list[Task]:
    """Its live threads. A process whose first thread is a zombie can still have one in the driver."""
    tasks = (_task(f"/proc/{pid}/task/{tid}") for tid in sorted(listdir(f"/proc/{pid}/task"), key=int))
    return [task for task in tasks if task and task.state not in "ZX"]


def wait_channel(pid: int, tid: int) -> str | None:
    wchan = read(f"/proc/{pid}/task/{tid}/wchan")
    return None if wchan == "0" else wchan or None


def describe(pid: int) -> ProcessState | None:
    """A live process, by the thread that is most stuck."""
    live, leader = threads(pid), process(pid)
    if not live or not leader:
        return None
    thread = min(live, key=lambda thread: thread.state != "D")
    return ProcessState(pid, leader.born, thread.state, wait_channel(pid, thread.id))


def _processes_since_our_birth() -> Iterator[Task]:
    """An older one is no descendant, so it is read only once. A new process with its pid has a new inode."""
    us = process(os.getpid())
    for entry in os.scandir("/proc"):
        key = entry.name, entry.inode()
        task = _task(entry.path) if entry.name.isdigit() and key not in _older_than_us else None
        if task and us and task.born < us.born:
            _older_than_us.add(key)
        elif task:
            yield task


def descendants(spared: Iterable[int] = (), of: int | None = None) -> list[Task]:
    """Our live descendants, or those of one of them, parents first."""
    children: dict[int, list[Task]] = {}
    for task in _processes_since_our_birth():
        children.setdefault(task.parent, []).append(task)
    found = children.pop(of or os.getpid(), [])
    for task in found:
        found.extend(children.pop(task.id, ()))
    return [task for task in found if task.id not in spared and (task.state not in "ZX" or threads(task.id))]


def ticks_since_boot() -> int:
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * TICKS_A_SECOND)


def bytes_written(pid: int, tid: int | None = None) -> tuple[int, int]:
    """To anything at all, and to disks. A process's counts include those of the children that it has reaped."""
    text = read(f"/proc/{pid}/io" if tid is None else f"/proc/{pid}/task/{tid}/io") or ""
    counts = dict(line.split(": ") for line in text.splitlines())
    return int(counts.get("wchar", 0)), int(counts.get("write_bytes", 0))


def open_files(pid: int) -> dict[int, str]:
    paths = {}
    for fd in listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            paths[int(fd)] = os.readlink(f"/proc/{pid}/fd/{fd}")
    return paths


def size_of_open_file(pid: int, fd: int) -> int:
    try:
        return os.stat(f"/proc/{pid}/fd/{fd}").st_size
    except OSError:
        return 0


def has_unmapped(pid: int, name: str) -> bool:
    maps = read(f"/proc/{pid}/maps")
    return bool(maps) and name not in (maps or "")


def sync_folder(path: str | os.PathLike[str]) -> None:
    """Make a new name in it durable. Some network and WSL file systems cannot."""
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def send(pid: int, signum: int) -> None:
    """A negative pid is a process group."""
    with contextlib.suppress(OSError):
        os.kill(pid, signum)


def abort_without_core(pid: int) -> None:
    # A limit of 0 does not stop a core that is piped to a handler. A limit of 1 stops both kinds.
    with contextlib.suppress(OSError, ValueError):
        resource.prlimit(pid, resource.RLIMIT_CORE, (1, 1))
    send(pid, signal.SIGABRT)


def kill_descendants(spared: Iterable[int] = ()) -> ProcessState | None:
    """SIGKILL them all, again for any that were forked meanwhile. Returns one that would not go."""
    deadline = time.monotonic() + REAP_SECONDS
    while True:
        left = descendants(spared)
        if not left:
            return None
        if time.monotonic() > deadline:
            return describe(left[0].id)
        for task in left:
            send(task.id, signal.SIGKILL)
        time.sleep(0.005)


def reap_orphans() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def exit_status(pid: int, *, wait: bool) -> int | None:
    """A child's exit code, or minus its signal. It is left unreaped, so its status outlives our death."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | (0 if wait else os.WNOHANG))
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def run_bounded(
    argv: list[str], seconds: float, cwd: str | None = None, give_up: Callable[[], bool] = lambda: False
) -> tuple[int | None, str]:
    """A helper command's status (None if it had to be killed) and the end of its output."""
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryFile() as output:
        command = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=cwd, start_new_session=True
        )
        while command.poll() is None and time.monotonic() < deadline and not give_up():
            time.sleep(0.005)
        status = command.poll()
        if status is None:
            send(-command.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                command.wait(1)
        output.seek(max(0, output.tell() - 2**20))
        return status, output.read(2**20).decode(errors="replace")
