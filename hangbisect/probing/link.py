"""Our end of the link to a supervisor. Every wait has a bound, and notices an interrupt."""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hangbisect.errors import Interrupted
from hangbisect.supervisor import processes
from hangbisect.supervisor.channel import MARK

# ssh passes its command through a shell, while docker and srun do not. Python reads this as `0` and
# `exec(input())` either way: a shell only removes the two quotes, which are comments to Python.
_BOOTSTRAP = '0#"\nexec(input())#"'
_LOADER = """\
import os, sys
sys.path[:] = filter(None, sys.path)
import tempfile
home = tempfile.mkdtemp(prefix="hangbisect-")
os.mkdir(home + "/hangbisect_far")
for name, text in {files}.items():
    with open(home + "/hangbisect_far/" + name, "w", encoding="utf-8") as file:
        file.write(text)
sys.path.insert(0, home)
from hangbisect_far.supervisor import serve
serve(home)
"""
# The supervisor speaks every second, but for a kill and a read of the kernel's log, which take 20 s at most.
SILENCE_SECONDS = 30.0
_POLL_SECONDS = 0.1
_LONGEST_LINE = 2**22

Message = dict[str, Any]


class LinkLost(Exception):
    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status  # the launcher's exit code; None if it only fell silent


class Link:
    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        interrupt: threading.Event,
        keep_fds: Sequence[int] = (),
    ) -> None:
        """`argv` ends with the interpreter. Nothing is known to work until `open` returns."""
        self._interrupt = interrupt
        self._incoming = self._outgoing = self._stderr = b""
        pipe = subprocess.PIPE
        try:
            # In a session of its own, so that what kills us leaves it alive to clean up.
            self._process = subprocess.Popen(
                [*argv, "-c", _BOOTSTRAP],
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=env,
                cwd=cwd,
                pass_fds=keep_fds,
                start_new_session=True,
            )
        except OSError as error:
            raise LinkLost(f"cannot start {argv[0]}: {error.strerror}", 127) from error
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._pipes = self._process.stdin, self._process.stdout, self._process.stderr
        os.set_blocking(self._pipes[0].fileno(), False)
        self._selector = selectors.PollSelector()
        for output in self._pipes[1:]:
            self._selector.register(output, selectors.EVENT_READ)

    def open(self, seconds: float) -> None:
        files = {path.name: path.read_text("utf-8") for path in Path(processes.__file__).parent.glob("*.py")}
        self._outgoing += f"exec({_LOADER.format(files=files)!a})\n".encode()
        self._answer(seconds, lambda progress: None)

    def tell(self, verb: str, **fields: Any) -> None:
        self._outgoing += json.dumps({"do": verb, **fields}).encode() + b"\n"

    def ask(self, verb: str, waiting: Callable[[Message], None] = lambda _: None, **fields: Any) -> Message:
        """`waiting` is called about ten times a second, with the probe's progress when there is any."""
        self.tell(verb, **fields)
        return self._answer(SILENCE_SECONDS, waiting)

    def _answer(self, silence: float, waiting: Callable[[Message], None]) -> Message:
        heard = time.monotonic()
        while True:
            still_open = self._exchange()
            *lines, self._incoming = self._incoming.split(b"\n")
            self._incoming = self._incoming[-_LONGEST_LINE:]
            progress: Message = {}
            for line in lines:
                _, marked, text = line.partition(MARK.encode())
                with contextlib.suppress(ValueError):
                    message = json.loads(text) if marked else None
                    if message and "answer" in message:
                        return dict(message["answer"])
                    if message:
                        heard, progress = time.monotonic(), message.get("progress", progress)
            waiting(progress)
            if self._interrupt.is_set():
                raise Interrupted("interrupted")
            if not still_open:
                self.close()
                said = self._stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise LinkLost(said or "the connection closed", self._process.returncode)
            if time.monotonic() - heard > silence:
                self.close()
                raise LinkLost(f"no answer in {silence:g} s")

    def _exchange(self) -> bool:
        """Write what the pipe will take and read what there is. False once stdout has closed."""
        stdin, stdout, _ = self._pipes
        if self._outgoing:
            try:
                self._outgoing = self._outgoing[os.write(stdin.fileno(), self._outgoing) :]
            except BlockingIOError:
                pass
            except OSError:
                self._outgoing = b""  # it has gone, and its output will say why
        for key, _ in self._selector.select(0.002 if self._outgoing else _POLL_SECONDS):
            data = os.read(key.fd, 2**16)
            if not data:
                self._selector.unregister(key.fileobj)
            elif key.fileobj is stdout:
                self._incoming += data
            else:
                self._stderr = (self._stderr + data)[-4096:]
        return stdout in (key.fileobj for key in self._selector.get_map().values())

    def close(self) -> None:
        """Closing stdin tells the supervisor to kill all that it started."""
        stdin, _, stderr = self._pipes
        if stdin.closed:
            return
        stdin.close()
        for signum, seconds in ((signal.SIGTERM, processes.REAP_SECONDS + 1), (signal.SIGKILL, 2), (0, 1)):
            try:
                self._process.wait(seconds)
                break
            except subprocess.TimeoutExpired:
                processes.send(-self._process.pid, signum)
        os.set_blocking(stderr.fileno(), False)
        self._stderr += stderr.read(4096) or b""
        for pipe in self._pipes:
            pipe.close()
