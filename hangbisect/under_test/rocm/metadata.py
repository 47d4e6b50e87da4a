"""Reads the offsets and sizes of a kernel's arguments from the msgpack in its code object's notes."""

from __future__ import annotations

import re
from typing import NamedTuple

from .binary import Unreadable

_LONGEST_ENTRY = 2**17  # the most bytes in one kernel's entry
_DEEPEST = 8
_TEXT_HEADER = rb"(?:[\xa0-\xbf]|\xd9.|\xda..)"
_NUMBER_SIZES, _ARRAY_SIZES = (1, 2, 4, 8), range(12, 36, 4)
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
# By a value's first byte: its type, and the width of the number (its value or length) that follows.
_SIZED = {
    **{0xCC + power: ("number", 2**power) for power in range(4)},
    **{0xD0 + power: ("signed", 2**power) for power in range(4)},
    **{0xD9 + power: ("text", 2**power) for power in range(3)},
    0xDC: ("list", 2),
    0xDD: ("list", 4),
    0xDE: ("map", 2),
    0xDF: ("map", 4),
}


class Argument(NamedTuple):
    name: str  # or its position, as in "#3", since the compiler names none
    offset: int
    size: int


def arguments_of(symbol: str, notes: bytes) -> list[Argument] | None:
    """Return the kernel's own arguments, or None if these notes do not describe it.

    Notes can describe thousands of kernels, so only this one's entry is decoded. Its keys are sorted, which puts
    `.args` before `.symbol`. If what lies between them is not the rest of one entry, nothing is returned.
    """
    found = re.search(rb"\xa7\.symbol" + _TEXT_HEADER + re.escape(symbol.encode()), notes, re.DOTALL)
    if not found:
        return None
    end = found.end()
    start = notes.rfind(b"\xa5.args", max(0, end - _LONGEST_ENTRY), end)
    if start < 0:
        raise Unreadable("its code does not list its arguments")
    decoder = _Decoder(notes[start:end])
    entry: dict[str, object] = {}
    while ".symbol" not in entry:
        key = decoder.key()
        entry[key] = decoder.value()
    listed = entry[".args"]
    if entry[".symbol"] != symbol or not isinstance(listed, list):
        raise Unreadable("its code does not list its arguments")
    return [argument for number, fields in enumerate(listed) for argument in _numbers_in(number, fields)]


def _numbers_in(number: int, fields: object) -> list[Argument]:
    """Return the numbers in one argument: itself, or each element of an array.

    A struct or a hidden argument has none.
    """
    if not isinstance(fields, dict):
        raise Unreadable("the list of its arguments is damaged")
    name, offset, size = fields.get(".name", f"#{number}"), fields.get(".offset"), fields.get(".size")
    if not (isinstance(name, str) and name.isprintable() and isinstance(offset, int) and isinstance(size, int)):
        raise Unreadable("the list of its arguments is damaged")
    if size in _ARRAY_SIZES and fields.get(".value_type") == f"u{8 * size}":  # as Tensile declares its sizes
        return [Argument(f"{name}{index}", offset + 4 * index, 4) for index in range(size // 4)]
    is_hidden = str(fields.get(".value_kind")).startswith("hidden_")
    return [] if is_hidden or size not in _NUMBER_SIZES else [Argument(name, offset, size)]


class _Decoder:
    """Decodes the part of msgpack that these notes use. Each value takes at least a byte, which bounds the work."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def key(self, depth: int = 0) -> str:
        key = self.value(depth)
        if not isinstance(key, str):
            raise Unreadable("its notes have a key that is not text")
        return key

    def value(self, depth: int = 0) -> object:
        if depth > _DEEPEST:
            raise Unreadable("its notes are nested too deeply")
        (first,) = self._take(1)
        if first in _CONSTANTS:
            return _CONSTANTS[first]
        kind, number = self._kind_and_number(first)
        if kind == "text":
            return self._take(number).decode(errors="replace")
        if kind == "list":
            return [self.value(depth + 1) for _ in range(number)]
        if kind == "map":
            return {self.key(depth + 1): self.value(depth + 1) for _ in range(number)}
        return number

    def _kind_and_number(self, first: int) -> tuple[str, int]:
        if first in _SIZED:
            kind, size = _SIZED[first]
            return kind, int.from_bytes(self._take(size), "big", signed=kind == "signed")
        if first >= 0xE0:
            return "signed", first - 0x100
        if first >= 0xC0:
            raise Unreadable("its notes have a value of an unknown type")
        if first >= 0xA0:
            return "text", first - 0xA0
        if first >= 0x90:
            return "list", first - 0x90
        return ("map", first - 0x80) if first >= 0x80 else ("number", first)

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > len(self._data):
            raise Unreadable("its notes end too soon")
        return self._data[start : self._position]
