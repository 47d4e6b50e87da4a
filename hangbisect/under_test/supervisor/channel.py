"""The supervisor's end of the link, over stdin and stdout. It never blocks, so deadlines hold if nobody reads."""

from __future__ import annotations

import json
import os
import select
import signal
import time
from typing import Any

from ..common import protocol

_HEARTBEAT_SECONDS = 1.0
_FULL_BACKLOG = 2**20
_REQUESTS = {request.__name__: request for request in protocol.REQUESTS}


class Closed(BaseException):
    """The other end is gone, so nothing may be left running."""


class Channel:
    def __init__(self, mark: str) -> None:
        """A launcher may print on stdout too, so our lines begin with `mark`."""
        self._mark = mark.encode()
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._last_sent = time.monotonic()
        self._closed = False
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for signum in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(signum, self._close)

    def _close(self, *_: object) -> None:
        self._closed = True

    @property
    def congested(self) -> bool:
        return len(self._outgoing) > _FULL_BACKLOG

    def send(self, message: object) -> None:
        self._outgoing += b"\n" + self._mark + protocol.encode(message) + b"\n"
        self._last_sent = time.monotonic()
        self._write()

    def offer(self, message: object) -> None:
        """Send what may as well be lost, unless earlier messages still wait."""
        if not self._outgoing:
            self.send(message)

    def _write(self) -> None:
        # A pipe that select calls writable takes this much without blocking.
        while self._outgoing and select.select([], [1], [], 0)[1]:
            try:
                del self._outgoing[: os.write(1, self._outgoing[: select.PIPE_BUF])]
            except OSError as error:
                raise Closed from error

    def wait(self, fds: list[int], seconds: float) -> list[int]:
        """Sleep until one of `fds` is readable, a child ends or a request comes. The link is kept alive."""
        if time.monotonic() - self._last_sent >= _HEARTBEAT_SECONDS:
            self.offer(protocol.Alive())
        writers = [1] if self._outgoing else []
        ready = select.select([0, self._signals, *fds], writers, [], max(0, min(seconds, _HEARTBEAT_SECONDS)))[0]
        self._write()
        if self._signals in ready:
            os.read(self._signals, 4096)
        if 0 in ready:
            data = os.read(0, 2**20)
            self._incoming += data
            self._closed |= not data
        if self._closed:
            raise Closed
        return [fd for fd in ready if fd in fds]

    def request(self) -> Any:
        """The next whole request, or None."""
        end = self._incoming.find(b"\n")
        if end < 0:
            return None
        name, fields = json.loads(self._incoming[:end])
        del self._incoming[: end + 1]
        return _REQUESTS[name](**fields)
