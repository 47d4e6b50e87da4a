"""Our end of the pipes to a supervisor. Every wait has a bound."""

import contextlib
import json
import os
import secrets
import selectors
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec

from hangbisect.under_test.common import protocol
from hangbisect.under_test.common.stopwatch import Stopwatch
from hangbisect.under_test.os import linux

# ssh passes its command through a shell, while docker and srun do not. Python reads this as `0` and
# `exec(input())` either way: a shell only removes the two quotes, which are comments to Python.
_BOOTSTRAP = '0#"\nexec(input())#"'
_LOADER = """\
import os, sys
sys.path[:] = filter(None, sys.path)
import tempfile
home = tempfile.mkdtemp(prefix="hangbisect-")
for name, text in {files}.items():
    path = os.path.join(home, "hangbisect_remote", name)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)
sys.path.insert(0, home)
from hangbisect_remote.supervisor.server import serve
serve(home, {mark!r})
"""
# The supervisor speaks every second, but for a kill and a read of the kernel's log, which take 20 s at most.
_SILENCE_SECONDS = 30.0
_POLL_SECONDS = 0.1
_LONGEST_LINE = 2**26
_MESSAGES: dict[str, type] = {kind.__name__: kind for kind in (*protocol.ANSWERS, *protocol.NOTICES)}

Answer = TypeVar("Answer")
# Called with each notice, and with None about ten times a second. It may raise, to give up the wait.
Listener = Callable[[object], None]


class LinkLost(Exception):
    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status  # the launcher's exit code; None if it only fell silent


class Link(Protocol):
    def ask(self, request: protocol.Request[Answer], listener: Listener) -> Answer: ...

    def tell(self, interrupt: protocol.Interrupt) -> None: ...

    def close(self) -> None: ...


class Launch(msgspec.Struct, frozen=True):
    argv: Sequence[str]  # which ends with the interpreter
    env: Mapping[str, str]
    cwd: str
    keep_fds: Sequence[int]
    seconds: float  # for the supervisor's first word


LinkOpener = Callable[[Launch, Listener], Link]


def open_link(launch: Launch, listener: Listener) -> Link:
    link = _Pipes(launch)
    with contextlib.ExitStack() as on_error:
        on_error.callback(link.close)
        link.start_supervisor(launch.seconds, listener)
        on_error.pop_all()
    return link


class _Pipes:
    def __init__(self, launch: Launch) -> None:
        # Nothing that a launcher prints by chance can begin with this.
        self._mark = f"@hangbisect-{secrets.token_hex(8)} "
        self._incoming, self._outgoing, self._stderr = bytearray(), bytearray(), b""
        pipe = subprocess.PIPE
        try:
            # In a session of its own, so that what kills us leaves it alive to clean up.
            self._process = subprocess.Popen(
                [*launch.argv, "-c", _BOOTSTRAP],
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=launch.env,
                cwd=launch.cwd,
                pass_fds=launch.keep_fds,
                start_new_session=True,
            )
        except OSError as error:
            raise LinkLost(f"cannot start {launch.argv[0]}: {error.strerror}", 127) from error
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._pipes = self._process.stdin, self._process.stdout, self._process.stderr
        os.set_blocking(self._pipes[0].fileno(), False)
        self._selector = selectors.PollSelector()
        for output in self._pipes[1:]:
            self._selector.register(output, selectors.EVENT_READ)

    def start_supervisor(self, seconds: float, listener: Listener) -> None:
        root = Path(protocol.__file__).parent.parent
        files = {str(path.relative_to(root)): path.read_text("utf-8") for path in root.rglob("*.py")}
        self._outgoing += f"exec({_LOADER.format(files=files, mark=self._mark)!a})\n".encode()
        self._next_answer(seconds, listener)

    def tell(self, message: object) -> None:
        self._outgoing += protocol.encode(message) + b"\n"

    def ask(self, request: protocol.Request[Answer], listener: Listener) -> Answer:
        self.tell(request)
        answer: Answer = self._next_answer(_SILENCE_SECONDS, listener)
        return answer

    def _next_answer(self, silence: float, listener: Listener) -> Any:
        quiet = Stopwatch()
        while True:
            still_open = self._exchange()
            for message in self._messages():
                if isinstance(message, protocol.ANSWERS):
                    return message
                quiet = Stopwatch()
                listener(message)
            listener(None)
            if not still_open:
                self.close()
                said = self._stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise LinkLost(said or "the connection closed", self._process.returncode)
            if quiet.read() > silence:
                self.close()
                raise LinkLost(f"no answer in {silence:g} s")

    def _messages(self) -> list[object]:
        end = self._incoming.rfind(b"\n") + 1
        lines = self._incoming[:end].split(b"\n")
        del self._incoming[: max(end, len(self._incoming) - _LONGEST_LINE)]
        messages: list[object] = []
        for line in lines:
            text = line.partition(self._mark.encode())[2]
            with contextlib.suppress(ValueError, msgspec.ValidationError):  # a launcher's own output
                name, fields = json.loads(text)
                messages.append(msgspec.convert(fields, _MESSAGES[name]))
        return messages

    def _exchange(self) -> bool:
        """Write what the pipe will take and read what there is. False once stdout has closed."""
        stdin, stdout, _ = self._pipes
        if self._outgoing:
            try:
                del self._outgoing[: os.write(stdin.fileno(), self._outgoing)]
            except BlockingIOError:
                pass
            except OSError:
                self._outgoing.clear()  # it has gone, and its output will say why
        for key, _ in self._selector.select(0.001 if self._outgoing else _POLL_SECONDS):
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
        with contextlib.suppress(OSError):
            stdin.close()
        for signum, seconds in ((signal.SIGTERM, 2 * linux.REAP_SECONDS + 1), (signal.SIGKILL, 2), (0, 1)):
            try:
                self._process.wait(seconds)
                break
            except subprocess.TimeoutExpired:
                linux.send(-self._process.pid, signum)
        os.set_blocking(stderr.fileno(), False)
        self._stderr += stderr.read(4096) or b""
        for pipe in self._pipes:
            pipe.close()
