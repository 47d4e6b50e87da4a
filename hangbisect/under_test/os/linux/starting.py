"""Starting processes: the supervisor's own two, its children and helpers, and short commands."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from typing import IO, Callable, Iterator, Mapping, Sequence

from ...common.reading import read
from ..interface import ForkServer
from . import children, processes, this_process
from .children import KILL_SECONDS as KILL_SECONDS
from .children import start as start

IMPORT_SECONDS = 20.0


def contain(supervise: Callable[[], None], clean_up: Callable[[], None]) -> None:
    # There are two processes, so that whichever is killed, the other is left to kill the probes.
    this_process.adopt_orphans()
    try:
        if worker := os.fork():
            for signum in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
                signal.signal(signum, lambda *_: processes.send_signal(worker, signal.SIGTERM))
            children.exit_status(worker, wait=True)
        else:
            os.setsid()
            this_process.terminate_when_parent_dies()
            this_process.adopt_orphans()
            supervise()
    finally:
        children.kill_all(lambda: processes.descendants(os.getpid()))
        clean_up()


def containing_pid() -> int:
    return os.getppid()


def start_helper(argv: list[str], output: IO[bytes], pauses: int | None = None) -> subprocess.Popen[bytes]:
    helper = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    children.helpers.difference_update([old for old in children.helpers if old.poll() is not None])
    children.helpers.add(helper)
    return helper


def interrupt_helper(helper: subprocess.Popen[bytes]) -> None:
    helper.send_signal(signal.SIGINT)


def start_fork_server(command: Callable[[int], list[str]], env: Mapping[str, str]) -> ForkServer:
    from .forks import LinuxForkServer  # here, so that `socket` is not imported into a traced program

    return LinuxForkServer(command, env)


def serve_forks(handle: int, objection: str) -> str:
    from . import forks

    return forks.serve_forks(handle, objection)


def stands_in_for_a_console(streams: Sequence[int] | None) -> bool:
    return False


def usable_cores() -> int:
    quota = re.match(r"(\d+) (\d+)", read("/sys/fs/cgroup/cpu.max") or "")  # a container's limit
    cores = len(os.sched_getaffinity(0))
    return min(cores, max(1, int(quota[1]) // int(quota[2]))) if quota else cores


def free_memory() -> int:
    def number(pattern: str, path: str, default: int) -> int:
        match = re.search(pattern, read(path) or "", re.MULTILINE)
        return int(match[1]) if match else default

    limit = number(r"^(\d+)$", "/sys/fs/cgroup/memory.max", 2**60)
    in_use = number(r"^anon (\d+)", "/sys/fs/cgroup/memory.stat", 0)
    return min(limit - in_use, number(r"^MemAvailable:\s*(\d+) kB", "/proc/meminfo", 0) * 1024)


class _Fifo:
    def __init__(self, path: str) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(path)
        self.path, self._fd = path, os.open(path, os.O_RDWR)

    def send_line(self) -> None:
        os.write(self._fd, b"\n")

    def close(self) -> None:
        os.close(self._fd)


def line_pipe(folder: str) -> _Fifo:
    return _Fifo(os.path.join(folder, ".lines"))


@contextlib.contextmanager
def shared_streams(fds: Sequence[int]) -> Iterator[list[int]]:
    with contextlib.ExitStack() as opened:
        copies = []
        for fd in fds:
            try:
                copies.append(os.dup(fd))
            except OSError:  # it is closed
                copies.append(os.open(os.devnull, os.O_RDWR))
            opened.callback(os.close, copies[-1])
        yield copies


def shell_command(line: str) -> list[str]:
    return ["sh", "-c", line]


def text_of(output: bytes) -> str:
    return output.decode(errors="replace")


def run_bounded(
    argv: list[str], seconds: float, cwd: str | None = None, give_up: Callable[[], bool] = lambda: False
) -> tuple[int | None, str]:
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryFile() as output:
        command = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=cwd, start_new_session=True
        )
        while command.poll() is None and time.monotonic() < deadline and not give_up():
            time.sleep(0.005)
        status = command.poll()
        if status is None:
            processes.send_signal(-command.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                command.wait(1)
        output.seek(max(0, output.tell() - 2**20))
        return status, output.read(2**20).decode(errors="replace")
