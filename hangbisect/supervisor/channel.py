"""The supervisor's end of the link: JSON lines over stdin and stdout."""

from __future__ import annotations

import json
import os
import select
import signal
import time
from typing import Any

# A launcher may print on stdout too, so our lines are marked.
MARK = "@hangbisect "
HEARTBEAT_SECONDS = 1.0


class Closed(BaseException):
    """The other end is gone, so nothing may be left running."""


class Channel:
    def __init__(self) -> None:
        self._buffer = bytearray()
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

    def send(self, message: dict[str, Any]) -> None:
        data = f"\n{MARK}{json.dumps(message)}\n".encode()
        try:
            while data:
                data = data[os.write(1, data) :]
        except OSError as error:
            raise Closed from error
        self._last_sent = time.monotonic()

    def wait(self, fds: list[int], seconds: float) -> list[int]:
        """Sleep until one of `fds` is readable, a child ends or a request comes. The link is kept alive."""
        if time.monotonic() - self._last_sent >= HEARTBEAT_SECONDS:
            self.send({"alive": True})
        ready = select.select([0, self._signals, *fds], [], [], max(0, min(seconds, HEARTBEAT_SECONDS)))[0]
        if self._signals in ready:
            os.read(self._signals, 4096)
        if 0 in ready:
            data = os.read(0, 2**20)
            self._buffer += data
            self._closed |= not data
        if self._closed:
            raise Closed
        return [fd for fd in ready if fd in fds]

    def request(self) -> dict[str, Any] | None:
        end = self._buffer.find(b"\n")
        if end < 0:
            return None
        request: dict[str, Any] = json.loads(self._buffer[:end])
        del self._buffer[: end + 1]
        return request
