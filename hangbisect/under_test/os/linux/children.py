"""A tree of processes that we started, and that none of them can leave.

The supervisor adopts orphans, so all that it starts stay its descendants. An orphan no longer shows whose it was,
so a child's tree is every descendant that is not known to be another's.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import select
import signal
import stat
import subprocess
import termios
import time
import tty
from typing import Callable, Collection, Mapping, Sequence

from ...common.protocol import ProcessState
from ..interface import STDERR, STDOUT, Task, Wakeup
from . import processes, this_process

KILL_SECONDS = 5.0
helpers: set[subprocess.Popen[bytes]] = set()
fork_server_pids: set[int] = set()
_open_children: set[int] = set()


def unclaimed(also: int | None = None) -> list[Task]:
    """Return our descendants, except helpers, the fork server, and the trees of open children but `also`."""
    helpers.difference_update([helper for helper in helpers if helper.returncode is not None])
    claimed = (_open_children - {also}) | {helper.pid for helper in helpers}
    found = []
    for task in processes.descendants(os.getpid()):
        if task.id in claimed or task.parent in claimed:
            claimed.add(task.id)
        elif task.id not in fork_server_pids:
            found.append(task)
    return found


def kill_all(find: Callable[[], list[Task]]) -> ProcessState | None:
    """Kill what `find` returns, again and again in case they fork. Return one that survives, if any."""
    deadline = time.monotonic() + KILL_SECONDS
    while left := find():
        if time.monotonic() > deadline:
            return processes.state_of(left[0].id)
        for task in left:
            processes.send_signal(task.id, signal.SIGKILL)
        time.sleep(0.005)
    return None


def exit_status(pid: int, *, wait: bool) -> int | None:
    """Return a child's exit code or negated signal number.

    It is left unreaped, so its status outlives our death.
    """
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | (0 if wait else os.WNOHANG))
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


class LinuxChild:
    def __init__(
        self,
        pid: int,
        outputs: Mapping[int, int],
        poll: Callable[[], int | None],
        *,
        fork_server_wakeups: Callable[[], list[Wakeup]] | None = None,
        users_stdout: int | None = None,
    ) -> None:
        """`outputs` are our ends of the child's STDOUT and STDERR.

        A fork's end is reported by its server, not SIGCHLD.
        """
        self.pid, self.forked, self._poll = pid, fork_server_wakeups is not None, poll
        self.output_paths: Collection[str] = {f"pipe:[{os.fstat(fd).st_ino}]" for fd in outputs.values()}
        self._streams = {fd: stream for stream, fd in outputs.items()}
        self._end_wakeups = fork_server_wakeups or list
        self._users_stdout = users_stdout
        self._stdout_began_at = _size_of_file(users_stdout)
        _open_children.add(pid)

    def poll(self) -> int | None:
        return self._poll()

    def processes(self) -> list[Task]:
        return unclaimed(also=self.pid)

    def wakeups(self, *, for_output: bool) -> list[Wakeup]:
        return [*self._streams, *self._end_wakeups()] if for_output else self._end_wakeups()

    def read_output(self) -> list[tuple[int, bytes]]:
        pieces = []
        for fd in select.select(list(self._streams), [], [], 0)[0]:
            try:
                data = os.read(fd, 2**16)
            except OSError:  # how a terminal ends
                data = b""
            if data:
                pieces.append((self._streams[fd], data))
            # Once the user's reader has gone, as `head` does, the program gets the SIGPIPE that it would have had.
            if not data or (self._streams[fd] == STDOUT and _has_no_reader(self._users_stdout)):
                del self._streams[fd]
                os.close(fd)
        return pieces

    def end_of_stdout_file(self, size: int) -> bytes:
        if _size_of_file(self._users_stdout) > self._stdout_began_at:
            with contextlib.suppress(OSError), open(f"/proc/self/fd/{self._users_stdout}", "rb") as file:
                file.seek(max(self._stdout_began_at, _size_of_file(self._users_stdout) - size))
                return file.read(size)
        return b""

    def interrupt(self) -> None:
        processes.send_signal(-self.pid, signal.SIGINT)

    def abort(self, pid: int) -> None:
        # A limit of 0 does not stop a core that is piped to a handler. A limit of 1 stops both kinds.
        with contextlib.suppress(OSError, ValueError):
            resource.prlimit(pid, resource.RLIMIT_CORE, (1, 1))
        processes.send_signal(pid, signal.SIGABRT)

    def kill(self) -> ProcessState | None:
        return kill_all(self.processes)

    def close(self) -> None:
        while self._streams:
            os.close(self._streams.popitem()[0])
        _open_children.discard(self.pid)
        for helper in helpers:
            helper.poll()
        if not _open_children:  # or the status of one of them could be lost
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass


def _size_of_file(fd: int | None) -> int:
    """Return the size of a regular file, and 0 for anything else."""
    return os.fstat(fd).st_size if fd is not None and stat.S_ISREG(os.fstat(fd).st_mode) else 0


def _has_no_reader(fd: int | None) -> bool:
    if fd is None:
        return False
    poller = select.poll()
    poller.register(fd, select.POLLERR)
    return bool(poller.poll(0))


def popen(
    argv: list[str], env: Mapping[str, str], stdio: list[int], keep: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Start a process in a session of its own, whose stacks our sampler may read."""
    supervisor = os.getpid()
    return subprocess.Popen(
        argv,
        env=env,
        stdin=stdio[0],
        stdout=stdio[1],
        stderr=stdio[2],
        pass_fds=keep,
        start_new_session=True,
        preexec_fn=lambda: this_process.allow_sampling_by(supervisor),
    )


def start(argv: list[str], env: Mapping[str, str], streams: Sequence[int] | None = None) -> LinuxChild:
    stdin, users_stdout = streams or (subprocess.DEVNULL, None)
    if users_stdout is not None and os.isatty(users_stdout):
        ends = {STDOUT: _terminal_like(users_stdout), STDERR: _terminal_like(users_stdout)}
    elif users_stdout is None or stat.S_ISFIFO(os.fstat(users_stdout).st_mode):
        ends = {STDOUT: os.pipe(), STDERR: os.pipe()}
    else:  # a file, in which the program may seek
        ends = {STDERR: os.pipe()}
    try:
        stdout = ends[STDOUT][1] if STDOUT in ends else users_stdout
        assert stdout is not None
        process = popen(argv, env, [stdin, stdout, ends[STDERR][1]])
    finally:
        for _, theirs in ends.values():
            os.close(theirs)
    outputs = {stream: ours for stream, (ours, _) in ends.items()}
    return LinuxChild(process.pid, outputs, process.poll, users_stdout=users_stdout)


def _terminal_like(fd: int) -> tuple[int, int]:
    """Return the two ends of a new terminal that is as wide as `fd`, and passes bytes on unchanged."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8)))
    return ours, theirs
