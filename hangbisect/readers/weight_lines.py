"""Reads a line of a plain list: a weight's shape with a few words beside it, or a pasted list of shapes."""

import re
from dataclasses import replace

from hangbisect.model.errors import UsageError
from hangbisect.ops.shapes import find_dtype, parse_shape
from hangbisect.readers.reader_types import OTHER_DTYPE, Reading, Skipped, Wanted
from hangbisect.readers.weights import read_narrow_weight, read_weight

NAMES_A_WEIGHT = re.compile(r"(?<![a-zA-Z])(?<!class.)weight\b(?!.decay)")

# The ways to write a shape. A bracket straight after a name is an index or a call, as in layers[0].
_BRACKETED = re.compile(r"(?:(?<![\w\]])|(?<=[Ss]ize)|(?<=weight))[(\[]\s*-?\d[^()\[\]]*[)\]]")
_CROSSED = re.compile(
    r"(?<![\w.,-])(?!0x[\da-f]*[a-f]|0x\w{6})-?\d[\d.,_]*(?:\s*[xX×*]\s*-?\d[\d._]*(?:,\d{3}\b)*)+\w*"
    r"|(?<=,)[1-9]\d*(?:[xX×*]\d+)+\w*"
)
_COLUMNS = re.compile(r'(?<![\w.:/=-])-?\d+(?:"?\s*[,;\t|]\s*"?-?\d+)+(?![\w.:/%])')
_FEATURES = re.compile(r"in_features=(\d+),? out_features=(\d+)")

# The ways to write a shape wrongly.
_UNCLOSED = re.compile(r"[(\[]\s*\d[\d,\s]*$")
_BROKEN = re.compile(r"(?<![\w.])[1-9]\d*[xX×](?:\d|[^\w\s]|\s*$)|^(?=.*\d[-\s.,]+\d)[-\d\s.,]+$")
_SPACED_DIGITS = re.compile(r"\d\s0\d\d\s*[xX×*]|\d\s*[xX×*]\s*\d{1,2}\s\d{3}\b")
_GROUPED_DIGITS = re.compile(r"\d,0\d\d\b|\d,\d{3}, \d|\d, \d{1,3},\d{3}\b")
_SPREADSHEET_NUMBER = r'(?<![^,;\t|]) ?(?:\d+(?:[ .]\d+|[eE][+-]\d+)+|"\d{1,3}(?:,\d{3})+")(?![^,;\t|])'
_FORMATTED_COLUMN = re.compile(rf'(?<=\d[,;\t|]){_SPREADSHEET_NUMBER}|{_SPREADSHEET_NUMBER}.[ "]?\d')
_IN_BEFORE_OUT = re.compile(
    r"(?<![^,;\t|])[ \"]?in(?:put|_\w+)?[ \"]?[,;\t|][ \"]?out(?:put|_\w+)?\b(?!=)", re.IGNORECASE
)
_UNDECODED = re.compile(r"\d\s*\ufffd+\s*[\dxX]")

# What may stand beside a shape.
_LABEL = re.compile(r"(?:torch\.Size|\.shape\b|\b(?:shape|size)\s*[=:(\[]).*", re.IGNORECASE)
_DTYPE = re.compile(r"\b(?:b?float\d+\w*|[bf][fp]\d\d?|b?f(?:16|32)|u?int\d+)\b", re.IGNORECASE)
_BETWEEN = re.compile(
    r"""[\s\[\](){},;:]*(?:["']([^"']*)["']|(?!torch\.Size)([\w.]+) )?[\s:,]*(?:torch\.Size\()?"""
)
_ONE_SIZE = re.compile(r"""(?:["'][\w.]*["'][:,] *)?(?:torch\.Size\()?[(\[]\d*[)\]]""")  # a bias's shape, in a list
_MOST_WORDS = 10
_MOST_WORDS_BEFORE_COLUMNS = 3
_LONGEST_NAME = 200

# Signs that a shape is not a weight's.
_MESSAGE = re.compile(
    r"(?:Error|Warning|Exception)\b|\b(?:INFO|DEBUG|WARN\w*|ERROR|[Ee]poch|[Ss]tep|[Ii]ter(?:ation)?)\b|\d:\d\d|\d%"
)
_OTHER_SIZES = re.compile(
    r"(?:^|[\s:\]])(?:(?:input|output|out|in|x|y)s?(?:[\s._](?:shape|size|tensor)|(?=\W*torch))"
    r"|logits|hidden_states?|latents?|images?|resolution|labels|batch|input_ids|pixel_values|grid"
    r"|\w+_(?:mults?|resolutions|channels|ratios|rates|sizes|dims|heads|strides)|depths|betas|strides"
    r"|kernel_size|stride|padding|total|params|parameters)(?:[\s._]*(?:shape|size))?\W*(?:torch\.Size\W*)?$",
    re.IGNORECASE,
)
_SETTING = re.compile(r"""["']: ?(?:[\d.]+|true|false|null),""")  # a setting in a JSON configuration
_CALLED = re.compile(r"(?:\b(?:torch|nn|F|np)\.[\w.]+|= *[\w.]+)(?<!Size)\($")


def read_line(line: str) -> list[Reading]:
    """Return a reading for each shape in the line. Raise UsageError if it is meant as a shape, but broken."""
    line = line.partition("tensor(")[0]  # drop a printed tensor's values
    if _MESSAGE.search(line) and not NAMES_A_WEIGHT.search(line):
        return []
    found = _shapes_in(line)
    if mistake := _mistake(line, found):
        raise UsageError(f"{line!a:.80} {mistake}")
    if not found:
        return []
    return _one_shape(line, found[0]) if len(found) == 1 else _several_shapes(line, found)


def _mistake(line: str, shapes: list[re.Match[str]]) -> str | None:
    if _UNDECODED.search(line):
        return "is not UTF-8 (it may be Windows-1252): save the file as UTF-8"
    if _SPACED_DIGITS.search(line):
        return "may have a space within a number: write it as 3840x2560"
    if any(_GROUPED_DIGITS.search(shape[0]) for shape in shapes):
        return "may have a comma within a number: write it as 3840x2560"
    if _UNCLOSED.search(line) or (not shapes and _BROKEN.search(line)):
        return "is not a shape such as 3840x2560 or (3840, 2560)"
    if not shapes and _IN_BEFORE_OUT.search(line):
        return "has the column `in` before `out`, and a weight's shape is OUTxIN: swap them"
    formatted = _FORMATTED_COLUMN.search(line)
    if formatted and (not shapes or (shapes[0].re is _COLUMNS and formatted.start() < shapes[0].end())):
        return "has a number with a point, a separator or an exponent: write its sizes as plain digits"
    return None


def _shapes_in(line: str) -> list[re.Match[str]]:
    """Find the line's shapes: all of a pasted Python list, or else the last, since what comes before is a name."""
    if features := _FEATURES.search(line):
        return [features]
    bracketed = list(_BRACKETED.finditer(line))
    if several := [match for match in bracketed if re.search(r"\d\s*[,xX×*]", match[0])]:
        return several
    crossed = list(_CROSSED.finditer(line))
    if crossed and not _CROSSED.sub("", line).strip(" \t,;"):
        return crossed
    end, has_sizes = len(line.rstrip(" \t),]")), "Size" in line
    sized = [match for match in bracketed if has_sizes or match.end() >= end]
    return (sized or crossed or list(_COLUMNS.finditer(line)))[-1:]


def _one_shape(line: str, shape: re.Match[str]) -> list[Reading]:
    before, after = line[: shape.start()][-_LONGEST_NAME:], line[shape.end() :]
    name = _LABEL.sub("", before).strip(" \t\"'`([{:=,;|-")
    ends_a_sentence = shape.re is _COLUMNS and not before.rstrip(' "').endswith(tuple(",;\t|"))
    most_words = _MOST_WORDS_BEFORE_COLUMNS if ends_a_sentence else _MOST_WORDS
    is_prose = len(name.split()) > most_words and not NAMES_A_WEIGHT.search(name)
    if is_prose or _SETTING.search(before) or _OTHER_SIZES.search(before) or _CALLED.search(before):
        return []
    sizes = _sizes(shape)
    if shape.re is _COLUMNS and len(sizes) % 2:
        return [Skipped("has an odd number of columns of sizes: write its shape as 3840x2560")]
    dtype = named[0] if (named := _DTYPE.search(line)) else ""
    if re.match("fp8|float8", dtype, re.IGNORECASE):
        return [read_narrow_weight(name, sizes)]
    if dtype and not find_dtype(dtype):
        return [OTHER_DTYPE]
    reading = read_weight(name, sizes, find_dtype(dtype))
    if isinstance(reading, Wanted) and "bias=False" in after:
        reading = replace(reading, options={**reading.options, "bias": False})
    return [reading]


def _several_shapes(line: str, shapes: list[re.Match[str]]) -> list[Reading]:
    """Read a pasted list of shapes, if only names lie between them. Any text may come before its bracket."""
    start = max(line.rfind(bracket, 0, shapes[0].start()) for bracket in "[{")
    dtype = find_dtype(named[0]) if (named := _DTYPE.search(line)) else None
    readings = []
    for shape in shapes:
        before = _ONE_SIZE.sub("", line[max(start, 0) : shape.start()])
        between = _BETWEEN.fullmatch(before) if len(before) <= _LONGEST_NAME else None
        if not between or _OTHER_SIZES.search(before) or between[2] in ("and", "vs", "to", "got", "expected"):
            return []
        readings.append(read_weight(between[1] or between[2] or "", _sizes(shape), dtype))
        start = shape.end()
    return readings


def _sizes(shape: re.Match[str]) -> tuple[int, ...]:
    text = f"{shape[2]}x{shape[1]}" if shape.re is _FEATURES else shape[0].rstrip(",.").replace('"', "")
    return parse_shape(re.sub("[;\t|]", ",", text))
