"""Reads a text file: as a log if it has any library's call, and otherwise as printed layers and weight shapes."""

import codecs
import functools
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from hangbisect.model.errors import UsageError
from hangbisect.readers import forms, printed, weight_lines
from hangbisect.readers.clues import Clues
from hangbisect.readers.forms import FoundPassage, Kind
from hangbisect.readers.reader_types import Ending, Reading, Skipped, Wanted
from hangbisect.readers.shape_list import ShapeList, TooManyCases
from hangbisect.readers.symptoms import SymptomLines

MOST_LINES = 5_000_000
LARGEST_FILE = 2**31
_LONGEST_LINE = 2**16

_NULS = re.compile("\0+")
_UNSEEN = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\ufeff")  # colour codes, and byte order marks left by joining files
_OF_A_LOG = (Kind.CALL, Kind.UNREAD)
_NO_CALL = Skipped("is not a logged call")
_NO_SHAPE = Skipped("has no weight's shape in it")
_NOT_IN_A_LIST = Skipped("has sizes, but this is no list of shapes and the line does not name a weight")


def read(path: Path) -> ShapeList:
    if path.stat().st_size > LARGEST_FILE:
        raise UsageError("over the limit of 2 GiB for a text file")
    clues = Clues()
    try:
        shapes = _read(path, clues)
    except UsageError as error:
        raise UsageError("\n".join([str(error), *clues.notes()])) from None
    shapes.file_notes += clues.notes()
    return shapes


def _read(path: Path, clues: Clues) -> ShapeList:
    log, listing, is_log = ShapeList(), _Listing(), False
    with path.open("rb") as raw:
        is_utf_16 = raw.peek(2).startswith(codecs.BOM_UTF16_LE)  # PowerShell's `>` writes UTF-16
        file = io.TextIOWrapper(raw, "utf-16" if is_utf_16 else "utf-8-sig", "replace")
        for number, found in forms.find(_lines(file)):
            place, kind = f"line {number}", found.form and found.form.kind
            is_log = is_log or kind is Kind.CALL
            _add(log, place, found.read() if kind in _OF_A_LOG else _NO_CALL)
            if kind is None:
                clues.add(found.text)
            if not is_log:
                listing.add(place, found)
    return log if is_log else listing.result()


def _add(shapes: ShapeList, place: str, reading: Reading) -> None:
    try:
        shapes.add(place, reading)
    except TooManyCases:
        raise
    except UsageError:
        shapes.skip(place, "has sizes that make no case")


class _Listing:
    """Reads a file that is not a log both as a list and as a program's output, until its end shows which it is.

    In a list, every shape is a weight's. In a program's output, most shapes are not.
    """

    def __init__(self) -> None:
        self.as_list, self.as_output = ShapeList(), ShapeList()
        self.broken: UsageError | None = None  # the error for the first line that is invalid in a list
        self.shape_lines = self.other_lines = 0
        self.unread: str | None = None  # the message for the first line in a recognised but unsupported format
        self.symptoms = SymptomLines()
        self.paths = printed.Paths()

    def add(self, place: str, found: FoundPassage) -> None:
        if not found.form:
            self._add_line(place, found.text.partition("#")[0].strip())
            return
        reading = found.read()
        name = self.paths.of(found.text, found.column) if found.form.kind is Kind.LAYER else ""
        if found.form.kind is Kind.UNREAD and isinstance(reading, Skipped):
            self.unread = self.unread or f"{place} {reading.reason}"
        self.other_lines += isinstance(reading, Skipped) and bool(name)
        for shapes in (self.as_list, self.as_output):
            _add(shapes, place, replace(reading, name=name) if isinstance(reading, Wanted) else reading)

    def _add_line(self, place: str, line: str) -> None:
        if not line.strip("()[]{},; \t"):
            return
        if self.symptoms.add(place, line):
            self.other_lines += 1
            for shapes in (self.as_list, self.as_output):
                shapes.add(place, _NO_SHAPE)
            return
        readings: list[Reading] = []
        try:
            readings = weight_lines.read_line(line)
            self.other_lines += not readings and any(map(str.isdigit, line))
            self.shape_lines += bool(readings)
            for reading in (readings or [_NO_SHAPE]) if not self.broken else ():
                self.as_list.add(place, reading)
        except UsageError as error:
            self.broken = self.broken or UsageError(f"{place}: {error}")
            self.shape_lines += not readings
        for reading in readings or [_NO_SHAPE]:
            is_unsure = isinstance(reading, Wanted) and not weight_lines.NAMES_A_WEIGHT.search(reading.name)
            _add(self.as_output, place, _NOT_IN_A_LIST if is_unsure else reading)

    def result(self) -> ShapeList:
        if self.unread and not self.as_output.entries:
            raise UsageError(self.unread)
        is_a_list = not self.unread and self.other_lines <= self.shape_lines
        if is_a_list and self.broken:
            raise self.broken
        shapes = self.as_list if is_a_list else self.as_output
        if not shapes.entries and (refusal := self.symptoms.refusal()):
            raise UsageError(refusal)
        return shapes


def _lines(file: TextIO) -> Iterator[tuple[int, str, Ending]]:
    """Yield each line with its number and how it ends, except blank lines and comments."""
    endings = {True: Ending.CUT, False: Ending.LINE}  # looked up once, since an enum's members are slow
    for number, line in enumerate(iter(functools.partial(file.readline, _LONGEST_LINE), ""), 1):
        if number > MOST_LINES:
            raise UsageError(f"over the limit of {MOST_LINES} lines")
        if "\0" in line:
            # A power cut leaves a run of NULs where a line broke off. UTF-16 has one in every other byte.
            *broken, line = _whole_line(file, line, number).split("\0")
            if number == 1 and sum(map(bool, broken)) > 1:
                raise UsageError("line 1 is not UTF-8 text: save the file as UTF-8")
            yield from ((number, piece, Ending.CUT) for piece in broken if piece)
        text = line.removesuffix("\n")
        if len(text) >= _LONGEST_LINE:
            raise _too_long(number)
        ending = endings[text == line]
        if "\x1b" in text or not text.isascii():
            text = _UNSEEN.sub("", text).replace("\xa0", " ")
        if text.lstrip()[:1] not in ("", "#"):
            yield number, text, ending


def _whole_line(file: TextIO, line: str, number: int) -> str:
    """Read on to the end of the line and return all of it, with each run of NULs collapsed to one."""
    line = _NULS.sub("\0", line)
    while not line.endswith("\n") and (more := file.readline(_LONGEST_LINE)):
        line = _NULS.sub("\0", line + more)
        if len(line) > _LONGEST_LINE:
            raise _too_long(number)
    return line


def _too_long(number: int) -> UsageError:
    return UsageError(f"line {number} is over the limit of {_LONGEST_LINE} characters")
