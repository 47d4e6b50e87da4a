"""The symbols and notes of a 64-bit ELF file: the runtime's library, or a code object with kernels."""

from __future__ import annotations

import struct
from typing import Iterator, NamedTuple

from .binary import Source, Unreadable

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_NOTES, _DYNAMIC_SYMBOLS = 7, 11
_SECTION = struct.Struct("<4xI16xQQI20x")
_SYMBOL = struct.Struct("<I4xQ8x")  # the offset of its name, and its value
_MOST_NOTE_SECTIONS = 4


class _Section(NamedTuple):
    kind: int
    offset: int
    size: int
    link: int


class Elf:
    def __init__(self, source: Source) -> None:
        magic, table, count = source.unpack("<6s34xQ12xH", 0)
        if magic != _MAGIC:
            raise Unreadable("its code is not an ELF file")
        self._source = source
        self._sections = list(map(_Section._make, _SECTION.iter_unpack(source.read(table, count * _SECTION.size))))
        symbols = next((section for section in self._sections if section.kind == _DYNAMIC_SYMBOLS), None)
        if symbols is None or symbols.link >= count or symbols.size % _SYMBOL.size:
            raise Unreadable("its code has no table of symbols")
        self._symbols = source.read(symbols.offset, symbols.size)
        names = self._sections[symbols.link]
        self._names = source.part(names.offset, names.size)

    def value_of(self, name: str) -> int:
        names, wanted = self._names.read(0, self._names.size), name.encode() + b"\0"
        for name_at, value in _SYMBOL.iter_unpack(self._symbols):
            if names.startswith(wanted, name_at):
                return int(value)
        raise Unreadable(f"there is no symbol {name}")

    def name_at(self, value: int) -> str:
        for name_at, found in _SYMBOL.iter_unpack(self._symbols):
            if found == value:
                return self._names.text(name_at)
        raise Unreadable("no symbol is at its address")

    def notes(self) -> Iterator[bytes]:
        """Yield the contents of each section of notes."""
        sections = [section for section in self._sections if section.kind == _NOTES]
        for section in sections[:_MOST_NOTE_SECTIONS]:
            yield self._source.read(section.offset, section.size)
