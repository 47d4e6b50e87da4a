"""A text file: a library's log if any line of one is in it, and otherwise one weight shape a line."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from hangbisect.errors import UsageError
from hangbisect.inputs import logs
from hangbisect.inputs.shape_list import ShapeList
from hangbisect.ops.shapes import find_dtype, parse_shape

MOST_LINES = 5_000_000
LARGEST_FILE = 2**31
_LONGEST_LINE = 2**16

# A bracket straight after a name is an index, as in layers[0].
_BRACKETED = re.compile(r"(?:(?<![\w\]])|(?<=Size)|(?<=size))[(\[]\s*-?\d[^()\[\]]*[)\]]")
_CROSSED = re.compile(
    r"(?<![\w.,-])-?\d[\d.,_]*(?:\s*[xX×*]\s*-?\d[\d._]*(?:,\d{3}\b)*)+\w*|(?<=,)\d+(?:[xX×*]\d+)+\w*"
)
_LISTED = re.compile(r"(?<![\w.-])-?\d+(?:\s*[,;\t]\s*-?\d+)+(?![\w.])")
_MODULE = re.compile(r"in_features=(\d+), out_features=(\d+)")
_UNCLOSED = re.compile(r"[(\[]\s*\d[\d,\s]*$")
_BROKEN = re.compile(r"(?<![\w.])\d+[xX×](?:\S|\s*$)|^[-\d\s.,]*\d[-\s.,]+\d[-\d\s.,]*$")
_SPACED_DIGITS = re.compile(r"\d\s0\d\d\s*[xX×*]|\d\s*[xX×*]\s*\d{1,2}\s\d{3}\b")
_DTYPE = re.compile(r"\b(?:b?float16|float32|[bf][fp](?:16|32))\b")


def read(path: Path) -> ShapeList:
    if path.stat().st_size > LARGEST_FILE:
        raise UsageError("over the limit of 2 GiB for a text file")
    log, plain = ShapeList(), ShapeList()
    is_log = False
    broken: UsageError | None = None  # it counts only if this turns out not to be a log
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in _lines(file):
            place = f"line {number}"
            line = line.strip().lstrip("\ufeff")
            if not line or line.startswith("#"):
                continue
            if logs.add_line(log, place, line):
                is_log = True
            elif not is_log and not broken:
                try:
                    _add_plain(plain, place, line.partition("#")[0].strip())
                except UsageError as error:
                    broken = UsageError(f"{place}: {error}")
    if is_log:
        return log
    if broken:
        raise broken
    return plain


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(functools.partial(file.readline, _LONGEST_LINE), ""), 1):
        if number > MOST_LINES:
            raise UsageError(f"over the limit of {MOST_LINES} lines")
        if number == 1 and "\0" in line:
            raise UsageError("line 1 is not UTF-8 text: save the file as UTF-8")
        if len(line) == _LONGEST_LINE and not line.endswith("\n"):
            raise UsageError(f"line {number} is over the limit of {_LONGEST_LINE} characters")
        yield number, line


def _add_plain(shapes: ShapeList, place: str, line: str) -> None:
    dtype = find_dtype(named[0]) if (named := _DTYPE.search(line)) else None
    if module := _MODULE.search(line):
        name = line.partition(":")[0].strip("()") if ":" in line else ""
        shapes.add_weight(place, name, parse_shape(f"{module[2]}x{module[1]}"), dtype)
        return
    if _SPACED_DIGITS.search(line):
        raise UsageError(f"{line!a:.80} may have a space within a number: write it as 3840x2560")
    found = _shapes_in(line)
    if _UNCLOSED.search(line) or (not found and _BROKEN.search(line)):
        raise UsageError(f"{line!a:.80} is not a shape such as 3840x2560 or (3840, 2560)")
    if not found:
        shapes.skip(place, "has no shape in it")
    for match in found:
        before = re.sub(r"(?:torch\.Size|\b(?:shape|size)\s*[=:]).*", "", line[: match.start()][-200:])
        name = before.strip(" \t\"'([{:=,;|-") if len(found) == 1 else ""
        shapes.add_weight(place, name, parse_shape(re.sub("[;\t]", ",", match[0].rstrip(",."))), dtype)


def _shapes_in(line: str) -> list[re.Match[str]]:
    """A pasted Python list can have several. Otherwise what comes before the last one is its name."""
    if re.search(r"\b(?:kernel_size|eps)=", line):  # a printed module, whose tuples are not weights
        return []
    bracketed = list(_BRACKETED.finditer(line))
    if several := [match for match in bracketed if re.search(r"\d\s*[,xX×*]", match[0])]:
        return several
    crossed = list(_CROSSED.finditer(line))
    if crossed and not _CROSSED.sub("", line).strip(" \t,;"):
        return crossed
    sized = [match for match in bracketed if not line[match.end() :].strip(" \t),]") or "Size" in line]
    return (sized or crossed or list(_LISTED.finditer(line)))[-1:]
