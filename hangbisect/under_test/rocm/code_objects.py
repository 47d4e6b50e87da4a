"""Finds kernels' names and arguments through the list of loaded code that the runtime keeps for debuggers."""

from __future__ import annotations

import functools
import os
import re
from urllib.parse import unquote

from .binary import PAGE, AddressSpace, Source, Unreadable
from .elf import Elf
from .metadata import arguments_of

_RUNTIME = "libhsa-runtime64"
_DESCRIPTOR = ".kd"  # a packet points to the symbol with the kernel's name and this ending
_MOST_CODE_OBJECTS = 2**15
_MOST_ARGUMENTS = 64
_NUMBER = r"(0x[0-9a-fA-F]{1,16}|0|[1-9][0-9]{0,19})"
_PLACE = re.compile(rf"(memory|file)://([^#?]*)(?:[#?]offset={_NUMBER}&size={_NUMBER})?")


class LoadedKernels:
    """Looks up kernels by the address that a packet gives for them. Each method may raise Unreadable."""

    def __init__(self, space: AddressSpace) -> None:
        self._space = space
        self._last_opened: tuple[int, Elf] | None = None

    def name(self, kernel: int) -> str:
        shift, code = self._code_with(kernel)
        symbol = code.name_at(kernel - shift)
        if not symbol.endswith(_DESCRIPTOR):
            raise Unreadable("no kernel is at its address")
        return symbol[: -len(_DESCRIPTOR)]

    def arguments(self, kernel: int, address: int) -> dict[str, int]:
        """Return the values of the kernel's arguments, which lie at that address."""
        symbol = self.name(kernel) + _DESCRIPTOR
        _, code = self._code_with(kernel)
        for notes in code.notes():
            if (listed := arguments_of(symbol, notes)) is not None:
                return {
                    name: int.from_bytes(self._space.read(address + offset, size), "little")
                    for name, offset, size in listed[:_MOST_ARGUMENTS]
                }
        raise Unreadable("its code does not list its arguments")

    def _code_with(self, kernel: int) -> tuple[int, Elf]:
        """Return the load offset and the contents of the code object that was loaded nearest below the address."""
        shift = max((shift for shift in self._places if shift <= kernel), default=None)
        if shift is None:
            raise Unreadable("its address is in no code that the runtime lists")
        if self._last_opened is None or self._last_opened[0] != shift:
            self._last_opened = shift, Elf(self._open(self._space.text(self._places[shift])))
        return self._last_opened

    def _open(self, uri: str) -> Source:
        place = _PLACE.fullmatch(uri)
        if not place:
            raise Unreadable("the place of its code is given in an unknown form")
        whole = self._space if place[1] == "memory" else self._space.file(unquote(place[2]))
        return whole.part(int(place[3], 0), int(place[4], 0)) if place[3] else whole

    @functools.cached_property
    def _places(self) -> dict[int, int]:
        """The address of each code object's URI, by its load offset.

        The runtime lists them as glibc's `link_map`s.
        """
        places: dict[int, int] = {}
        seen: set[int] = set()
        (link,) = self._space.unpack("<8xQ", self._list_address())
        while link:
            if link in seen or len(seen) == _MOST_CODE_OBJECTS:
                raise Unreadable("the runtime's list of its code has no end")
            seen.add(link)
            shift, uri, link = self._space.unpack("<QQ8xQ", link)
            places[shift] = uri
        return places

    def _list_address(self) -> int:
        for region in self._space.regions:
            if os.path.basename(region.path).startswith(_RUNTIME):
                library = self._space.file(region.path)
                if library.read(0, PAGE) != self._space.read(region.start, PAGE):
                    raise Unreadable(f"{_RUNTIME} has changed since it was loaded")
                return region.start + Elf(library).value_of("_amdgpu_r_debug")
        raise Unreadable(f"{_RUNTIME} is not loaded")
