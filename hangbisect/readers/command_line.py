"""Parses the command lines of rocblas-bench, hipblaslt-bench and MIOpenDriver, as logged, typed or wrapped."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from hangbisect.readers.reader_types import Ending, Passage, Skipped

UNFINISHED = Skipped("is a logged call that seems cut short (if it is whole, end its line)")

_OPTION = r"--?(?:[A-Za-z]\w*|[!@#$%^_])"
_VALUE = r"(?:-?\d|[A-Za-z./])[\w./+-]*"
_PAIR = re.compile(rf"\s+({_OPTION})(?:(?:\s+|=)({_VALUE}))?(?!\S)")
_FIRST_OPTION = re.compile(r"\s-")
# What a shell or a document puts after a command.
_AFTER = re.compile(r"\s#|\s\d?>|[`|;&,]")
_QUOTING = str.maketrans("", "", "\"'\\")
_FRAGMENT = re.compile(r"\s*[\w.!@$%^-]", re.ASCII)


@dataclass(frozen=True)
class ParsedCommand:
    head: list[str]  # the words before the first option
    options: dict[str, str]  # in order, by their long names. One that takes no value has ""
    ending: Ending

    def may_be_cut(self, logged_openings: Iterable[str]) -> bool:
        """Return whether the command may be truncated: its options show a logged line, which has no end."""
        names = " ".join(self.options)
        opens_so = any(names.startswith(opening) or opening.startswith(names) for opening in logged_openings)
        return opens_so and self.ending is not Ending.LINE


def parse(passage: Passage, long_names: Mapping[str, str], known: Collection[str]) -> ParsedCommand:
    """Split a command line into its head and options. Raise ValueError if it is no command."""
    text, *after = _AFTER.split(passage.text.translate(_QUOTING), maxsplit=1)
    head, pairs, rest = _split(text)
    ending = Ending.INTERRUPTED if rest.strip() else Ending.LINE if after else passage.ending
    names = [long_names.get(option.lstrip("-"), option.lstrip("-")) for option, _ in pairs]
    if len(set(names)) < len(names) or re.search(rf"\s{_OPTION}\s", rest):
        raise ValueError
    options = dict(zip(names, (value for _, value in pairs), strict=True))
    if ending is Ending.CUT and pairs and not pairs[-1][1] and names[-1] not in known:
        del options[names[-1]]  # the truncated start of an option's name
    return ParsedCommand(head, options, ending)


def _split(text: str) -> tuple[list[str], list[tuple[str, str]], str]:
    """Return the words before the options, each option with its value, and what follows them."""
    position = first.start() if (first := _FIRST_OPTION.search(text)) else len(text)
    head, pairs = text[:position].split(), []
    while pair := _PAIR.match(text, position):
        pairs.append((pair[1], pair[2] or ""))
        position = pair.end()
    return head, pairs, text[position:]


def joined(known: Collection[str], text: str, line: str) -> str | None:
    """Join the next line to the command if it continues it, or return None. A wrap may fall within a word."""
    last = text.rsplit(None, 1)[-1]
    ends_in_option = last.startswith("-") and not last[1:2].isdigit()
    has_option = line.startswith("-") or " -" in line
    if not (has_option or ends_in_option or last == "\\") or not _FRAGMENT.match(line):
        return None
    name, first = last.lstrip("-"), line.split()[0]
    starts_option = first.startswith("-") and not last.endswith("-")
    starts_value = ends_in_option and name in known and name + first not in known
    whole = text.removesuffix("\\") + " " * (starts_option or starts_value) + line
    _, pairs, rest = _split(_AFTER.split(whole.translate(_QUOTING))[0])
    is_command = len(dict(pairs)) == len(pairs) and not rest.strip(" \t-")
    return whole if is_command and not _AFTER.search(text) else None
