"""The supervisor's end of the connection to hangbisect. Secrets are hidden here, in all that it sends."""

from __future__ import annotations

import json
import os
import time
from typing import Any, Sequence

from ..common import framing, protocol
from ..common.secrets import Secrets
from ..os import pipes
from ..os.interface import Wakeup

_HEARTBEAT_SECONDS = 1.0
_FULL_BACKLOG = 2**20
_REQUESTS = {request.__name__: request for request in protocol.REQUESTS}


class Channel:
    def __init__(self, mark: str) -> None:
        """Take over stdin and stdout. A launcher may print on stdout too, so our lines begin with `mark`."""
        self.secrets = Secrets(os.environ)
        self._mark, self._pipes = mark.encode(), pipes.to_parent()
        self._incoming = bytearray()
        self._last_sent = time.monotonic()
        self._answers = 0
        self._last_answer: object = None

    @property
    def congested(self) -> bool:
        return self._pipes.backlog > _FULL_BACKLOG

    def send(self, message: object) -> None:
        """Queue a message, with the number of requests answered so far, by which a lost answer is noticed."""
        # A greeting is sent unmasked: hangbisect replaces its secrets with placeholders, for which it needs the
        # values.
        fields = vars(message) if isinstance(message, protocol.Greeting) else self.secrets.hide_in(message)
        encoded = json.dumps([type(message).__name__, fields, self._answers]).encode()
        for line in framing.lines_of(encoded, self._mark):
            self._pipes.send(line)
        self._last_sent = time.monotonic()

    def answer(self, message: object) -> None:
        self._answers += 1
        self._last_answer = message
        self.send(message)

    def offer(self, message: object) -> None:
        """Send a message that may safely be lost, unless earlier ones are still waiting to be written."""
        if not self._pipes.backlog:
            self.send(message)

    def wait(self, seconds: float, wakeups: Sequence[Wakeup] = (), *, is_idle: bool = False) -> None:
        """Sleep until a wakeup or a request comes, sending heartbeats to keep the connection alive."""
        if time.monotonic() - self._last_sent >= _HEARTBEAT_SECONDS:
            self.offer(protocol.Alive(is_idle and not self._incoming))
        self._incoming += self._pipes.wait(wakeups, min(seconds, _HEARTBEAT_SECONDS))

    def request(self) -> Any:
        """Return the next whole request, or None."""
        while (end := self._incoming.find(b"\n")) >= 0:
            name, fields = json.loads(self._incoming[:end])
            del self._incoming[: end + 1]
            if _REQUESTS[name] is not protocol.AnswerAgain:
                return _REQUESTS[name](**fields)
            self.send(self._last_answer)
        return None
