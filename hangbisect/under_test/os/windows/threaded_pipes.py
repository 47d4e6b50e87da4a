"""Pipes that never block their user. Windows cannot wait for an ordinary pipe, so each has a thread."""

from __future__ import annotations

import _winapi
import contextlib
import os
import queue
import threading

from . import win32

_MOST_WAITING = 2**16  # then the writer has to wait, as on a full pipe


class Reader:
    """Reads a descriptor to its end, and closes it.

    The event `ready` is set while `take` has data or the end to return.
    """

    def __init__(self, fd: int) -> None:
        self.ready = win32.checked(win32.CreateEvent(None, True, False, None))
        self._data = b""
        self._has_ended = self._is_closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._read, args=(fd,), name="hangbisect reader", daemon=True).start()

    def _read(self, fd: int) -> None:
        while not self._has_ended:
            try:
                data = os.read(fd, 2**16)
            except OSError:
                data = b""
            with self._changed:
                if self._is_closed:
                    break
                self._data, self._has_ended = self._data + data, not data
                win32.SetEvent(self.ready)
                self._changed.wait_for(lambda: self._is_closed or len(self._data) < _MOST_WAITING)
        os.close(fd)

    def take(self) -> bytes | None:
        """Return the data that has arrived, or None at the end."""
        with self._changed:
            data, self._data = self._data, b""
            self._changed.notify()
            if self._has_ended:
                return data or None
            win32.ResetEvent(self.ready)
            return data

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
            _winapi.CloseHandle(self.ready)


class Writer:
    """Writes pieces to a descriptor in order, and closes it after the last."""

    def __init__(self, fd: int) -> None:
        self.is_broken = False
        self._queued = self._written = 0
        self._pieces: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._write, args=(fd,), name="hangbisect writer", daemon=True).start()

    @property
    def backlog(self) -> int:
        return self._queued - self._written

    def _write(self, fd: int) -> None:
        with contextlib.suppress(OSError), open(fd, "wb") as pipe:
            for piece in iter(self._pieces.get, None):
                pipe.write(piece)
                pipe.flush()
                self._written += len(piece)
        self.is_broken = True

    def send(self, piece: bytes) -> None:
        self._queued += len(piece)
        self._pieces.put(piece)

    def close(self) -> None:
        self._pieces.put(None)
