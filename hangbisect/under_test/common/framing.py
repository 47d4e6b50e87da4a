"""Messages on a stdout that a launcher may print on too.

A message travels as short marked lines, each written at once, so other output falls between them. A relay may still
put something into the middle of one, so the message has a checksum.
"""

from __future__ import annotations

import zlib
from typing import Iterator

_PART_BYTES = 4000  # with its mark, a line fits into one atomic write
_LONGEST_LINE = 2**16
_MORE, _LAST = b"+", b"."
_CHECKSUM_BYTES = 8


def _checksum(message: bytes) -> bytes:
    return b"%08x" % zlib.crc32(message)


def lines_of(message: bytes, mark: bytes) -> Iterator[bytes]:
    """Yield the lines that carry a message, which must hold no line break."""
    whole = _checksum(message) + message
    for start in range(0, len(whole), _PART_BYTES):
        end = start + _PART_BYTES
        yield b"\n" + mark + (_MORE if end < len(whole) else _LAST) + whole[start:end] + b"\n"


class Reassembler:
    def __init__(self, mark: bytes) -> None:
        self._mark = mark
        self._unfinished_line = b""
        self._parts: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        """Take more output, and return the messages that it completes.

        Damaged messages and other text are dropped.
        """
        *lines, rest = (self._unfinished_line + data).split(b"\n")
        self._unfinished_line = rest[-_LONGEST_LINE:]
        messages = []
        for line in lines:
            marked = line.partition(self._mark)[2].rstrip(b"\r")
            if marked:
                self._parts.append(marked[1:])
            if marked.startswith(_LAST):
                whole, self._parts = b"".join(self._parts), []
                if whole[:_CHECKSUM_BYTES] == _checksum(whole[_CHECKSUM_BYTES:]):
                    messages.append(whole[_CHECKSUM_BYTES:])
        return messages
