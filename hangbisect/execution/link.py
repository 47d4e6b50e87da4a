"""Our end of the pipes to a supervisor. Every wait has a bound."""

import contextlib
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec

from hangbisect.under_test.common import framing, protocol
from hangbisect.under_test.common.stopwatch import Stopwatch
from hangbisect.under_test.os import pipes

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
# The supervisor speaks every second, except during a kill or a read of the kernel's log, which take 20 s at most.
_SILENCE_SECONDS = 30.0
_POLL_SECONDS = 0.1
_MOST_DAMAGED_ANSWERS = 3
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
    argv: Sequence[str]  # it ends with the interpreter
    env: Mapping[str, str]
    cwd: str
    keep_fds: Sequence[int]
    seconds: float  # how long to wait for the supervisor's first message


LinkOpener = Callable[[Launch, Listener], Link]


def open_link(launch: Launch, listener: Listener) -> Link:
    link = _PipeLink(launch)
    with contextlib.ExitStack() as on_error:
        on_error.callback(link.close)
        link.start_supervisor(launch.seconds, listener)
        on_error.pop_all()
    return link


class _PipeLink:
    def __init__(self, launch: Launch) -> None:
        # Nothing that a launcher prints by chance can begin with this.
        self._mark = f"@hangbisect-{secrets.token_hex(8)} "
        self._reassembler = framing.Reassembler(self._mark.encode())
        self._requests = 0
        try:
            self._pipes = pipes.to_supervisor(
                [*launch.argv, "-c", _BOOTSTRAP], launch.env, launch.cwd, launch.keep_fds
            )
        except OSError as error:
            raise LinkLost(f"cannot start {launch.argv[0]}: {error.strerror}", 127) from error

    def start_supervisor(self, seconds: float, listener: Listener) -> None:
        root = Path(protocol.__file__).parent.parent
        files = {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in root.rglob("*.py")}
        self._pipes.send(f"exec({_LOADER.format(files=files, mark=self._mark)!a})\n".encode())
        self._next_answer(seconds, listener)

    def tell(self, message: object) -> None:
        self._pipes.send(protocol.encode(message) + b"\n")

    def ask(self, request: protocol.Request[Answer], listener: Listener) -> Answer:
        self.tell(request)
        answer: Answer = self._next_answer(_SILENCE_SECONDS, listener)
        return answer

    def _next_answer(self, silence: float, listener: Listener) -> Any:
        """Wait for the answer to the request just sent. Only signs of work on that request prolong the wait."""
        self._requests += 1
        quiet, damaged = Stopwatch(), 0
        while (data := self._pipes.exchange(_POLL_SECONDS)) is not None:
            for name, fields, answered in map(json.loads, self._reassembler.feed(data)):
                message: object = msgspec.convert(fields, _MESSAGES[name])
                if isinstance(message, protocol.ANSWERS):
                    if answered == self._requests:  # else it is a second copy of an earlier one
                        return message
                elif answered == self._requests:  # the answer was sent before this notice, and has not arrived
                    damaged += 1
                    self.tell(protocol.AnswerAgain())
                elif message != protocol.Alive(is_idle=True):
                    quiet = Stopwatch()
                    listener(message)
            listener(None)
            if damaged > _MOST_DAMAGED_ANSWERS:
                self.close()
                raise LinkLost("the supervisor's answers arrive damaged: the launcher's own output gets into them")
            if quiet.read() > silence:
                self.close()
                raise LinkLost(f"no answer in {silence:g} s")
        self.close()
        last_line = self._pipes.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise LinkLost(last_line or "the connection closed", self._pipes.status)

    def close(self) -> None:
        self._pipes.close()
