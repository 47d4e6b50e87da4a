"""A program that runs in our place: on our terminal and in our process group, and needing nothing of us."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
from typing import IO, Any, Callable, Mapping

from ...common.protocol import ProcessState
from ..interface import STDERR, STDOUT, Task
from . import children, processes, this_process

_TAIL = 32 * 1024
_SECONDS_TO_END = 5.0
_SECONDS_TO_DRAIN = 1.0
_PASSED_ON = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGWINCH,
)
# A terminal, a shell and Slurm signal the program as well as us, and a second Ctrl-C often means "do not save". A
# signal does not say who else got it, so this helper sits in our process group and reports whether it got it too.
_GROUP_MEMBER = """\
import signal, sys
for line in sys.stdin:
    print(int(signal.sigtimedwait([int(line)], 0.1) is not None), flush=True)
"""
# Copies the program's stderr in a process that outlives us, since a pipe that nobody reads would end the program.
_COPIER = f"""\
import os, select
tail = b""
while data := os.read(0, 65536):
    tail = (tail + data)[-{_TAIL}:]
    try:
        os.pwrite(1, tail, 0)
    except OSError:
        pass
    while data:
        select.select([], [2], [])
        try:
            data = data[os.write(2, data):]
        except BlockingIOError:
            pass
"""


def _start_script(source: str, **streams: Any) -> subprocess.Popen[bytes]:
    """Start a small Python that no signal but SIGKILL ends."""
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", source],
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()),
        **streams,
    )


def _without_pythons_locale(env: Mapping[str, str]) -> Mapping[str, str]:
    """Undo the LC_CTYPE that Python gives itself in the C locale."""
    was_given = "LC_CTYPE" in processes.environment(os.getpid())
    return {name: value for name, value in env.items() if was_given or (name, value) != ("LC_CTYPE", "C.UTF-8")}


class _Program:
    def __init__(self, argv: list[str], env: Mapping[str, str], stdout: int) -> None:
        self._opened = contextlib.ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._copier: subprocess.Popen[bytes] | None = None
        self._tail: IO[bytes] | None = None
        self._stderr_began_at = os.fstat(STDERR).st_size
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            self._start(argv, env, stdout)
            on_error.pop_all()

    def _start(self, argv: list[str], env: Mapping[str, str], stdout: int) -> None:
        pipe, us = subprocess.PIPE, os.getpid()
        is_main_thread = threading.current_thread() is threading.main_thread()
        # While SIGCHLD is ignored, the kernel throws a child's status away.
        ignores_children = is_main_thread and signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN
        if ignores_children:
            self._opened.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))

        def prepare() -> None:
            this_process.allow_sampling_by(us)
            if ignores_children:
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)

        self._member = _start_script(_GROUP_MEMBER, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0)
        self._opened.enter_context(self._member)
        self._opened.callback(self._member.kill)
        mode, stderr = os.fstat(STDERR).st_mode, STDERR
        with contextlib.ExitStack() as until_started:
            if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                self._tail = self._opened.enter_context(tempfile.TemporaryFile())
                self._copier = _start_script(_COPIER, stdin=pipe, stdout=self._tail, start_new_session=True)
                assert self._copier.stdin
                stderr = until_started.enter_context(self._copier.stdin).fileno()
            start: Callable[[list[str]], Any] = functools.partial(
                subprocess.Popen,
                env=_without_pythons_locale(env),
                stdout=stderr if os.path.sameopenfile(stdout, STDERR) else stdout,  # one pipe keeps their order
                stderr=stderr,
                close_fds=False,  # the user's other descriptors are the program's. Ours are not inherited
                preexec_fn=prepare,
            )
            try:
                self._process = start(argv)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                self._process = start(["sh", shutil.which(argv[0]) or argv[0], *argv[1:]])  # as a shell would
        assert self._process
        self.pid = self._process.pid
        if is_main_thread:
            for signum in _PASSED_ON:
                before = signal.signal(signum, self._pass_on)
                self._opened.callback(signal.signal, signum, before or signal.SIG_DFL)

    def _pass_on(self, signum: int, _: object) -> None:
        assert self._process and self._member.stdin and self._member.stdout
        with contextlib.suppress(OSError):
            self._member.stdin.write(b"%d\n" % signum)
            if self._member.stdout.read(2) == b"1\n":
                return
        self._process.send_signal(signum)

    def poll(self) -> int | None:
        assert self._process
        return self._process.poll()

    def roots(self) -> list[int]:
        return [self.pid]

    def end_of_stderr(self) -> str | None:
        if self._copier and self._tail:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._copier.wait(_SECONDS_TO_DRAIN)
            return os.pread(self._tail.fileno(), _TAIL, 0).decode(errors="replace")
        if stat.S_ISREG(os.fstat(STDERR).st_mode):
            with contextlib.suppress(OSError), open(f"/proc/self/fd/{STDERR}", "rb") as file:
                file.seek(max(self._stderr_began_at, os.fstat(STDERR).st_size - _TAIL))
                return file.read(_TAIL).decode(errors="replace")
        return None

    def end(self) -> ProcessState | None:
        assert self._process
        root = processes.find(self.pid) if self._process.returncode is None else None
        known = {root.id: root.born} if root else {}  # an orphan no longer shows whose it was

        def left() -> list[Task]:
            live = [task for task in map(processes.find, list(known)) if task and task.born == known[task.id]]
            found = {t.id: t for task in live for t in (task, *processes.descendants(task.id))}
            known.update({task.id: task.born for task in found.values()})
            return [task for task in found.values() if processes.state_of(task.id)]

        for task in left():
            processes.send_signal(task.id, signal.SIGTERM)
        deadline = time.monotonic() + _SECONDS_TO_END
        while left() and time.monotonic() < deadline:
            time.sleep(0.05)
        return children.kill_all(left)

    def close(self) -> None:
        self._opened.close()


def start(argv: list[str], env: Mapping[str, str], stdout: int = STDOUT) -> _Program:
    return _Program(argv, env, stdout)
