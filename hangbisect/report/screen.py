"""Laying text out on one terminal screen, of 80 columns and 24 lines."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import tabulate

from hangbisect.report.formatting import used_columns

COLUMNS = 80
ROWS = 23  # the shell's prompt takes the last
_ROWS_OF_A_HEADLINE, _ROWS_OF_A_LINE, _ROWS_OF_A_TABLES_ROW = 4, 4, 2
_WIDEST_FIRST_COLUMN = 34


@dataclass(frozen=True)
class Block:
    """Entries that belong together, the most important first. An entry may take several rows."""

    entries: Sequence[str]
    least: int = 1  # this many entries are shown, however little room there is
    counts_the_rest: bool = False

    def text(self, shown: int) -> str:
        rest = len(self.entries) - shown
        more = [f"and {rest} more"] if rest and self.counts_the_rest else []
        return "\n".join([*self.entries[:shown], *more])


def fitted(blocks: Sequence[Block]) -> str:
    """Return the blocks as paragraphs on one screen.

    Until they fit, the longest that may shrink loses its last entry.
    """
    blocks = [block for block in blocks if block.entries]
    shown = [min(len(block.entries), ROWS) for block in blocks]
    while True:
        texts = [block.text(count) for block, count in zip(blocks, shown, strict=True)]
        whole = "\n\n".join(texts)
        can_spare = [n for n, block in enumerate(blocks) if shown[n] > block.least]
        if rows_of(whole) <= ROWS or not can_spare:
            return whole
        shown[max(can_spare, key=lambda n: rows_of(texts[n]))] -= 1


def rows_of(text: str) -> int:
    """Return how many rows the text takes, once the terminal has wrapped it."""
    return sum(-(-len(line) // COLUMNS) or 1 for line in text.split("\n"))


def wrapped(text: str, indent: int = 0, rows: int = _ROWS_OF_A_HEADLINE, first: str = "") -> str:
    """Wrap the text after the prefix `first`, in at most `rows` rows.

    A path stays whole, so that it can be copied.
    """
    return textwrap.fill(
        text,
        COLUMNS,
        initial_indent=first,
        subsequent_indent=" " * indent,
        max_lines=rows,
        placeholder=" ...",
        break_on_hyphens=False,
        break_long_words=any(len(word) > COLUMNS - indent and "/" not in word for word in text.split()),
    )


def headline(word: str, text: str) -> Block:
    return Block([wrapped(text, len(word) + 2, first=f"{word}  ")])


def paragraphs(texts: Sequence[str]) -> Block:
    return Block([wrapped(text) for text in texts if text])


def labelled(lines: Sequence[tuple[str, str]], least: int = 1) -> Block:
    """Lay out labelled lines in two columns. Consecutive lines with the same label show it once."""
    width = max((len(label) for label, _ in lines), default=0) + 2
    labels = ["" if n and label == lines[n - 1][0] else label for n, (label, _) in enumerate(lines)]
    texts = (text for _, text in lines)
    return Block(
        [
            wrapped(text, width, _ROWS_OF_A_LINE, label.ljust(width))
            for label, text in zip(labels, texts, strict=True)
        ],
        least,
    )


def table_text(headers: Sequence[str], rows: Sequence[Sequence[str]], align: Sequence[str] | None = None) -> str:
    text = tabulate(rows, headers, "plain", disable_numparse=True, colalign=align) if rows else ""
    return "\n".join(map(str.rstrip, text.splitlines()))


def table(headers: Sequence[str], rows: Sequence[Sequence[str]], align: Sequence[str] | None = None) -> Block:
    """Lay out a table, without its empty columns. A row that is too wide continues on the next line."""
    used = used_columns(rows)
    cells = [[" ".join((row[n] if n else _narrowed(row[n])).split()) for n in used] for row in rows]
    lines = table_text([headers[n] for n in used], cells, align and [align[n] for n in used]).splitlines()
    entries = [wrapped(line, 4, _ROWS_OF_A_TABLES_ROW) for line in lines]
    return Block(["\n".join(entries[:2]), *entries[2:]] if entries else [], counts_the_rest=True)


def _narrowed(text: str) -> str:
    """Leave out the middle of a long name, since names often differ at their end."""
    half = _WIDEST_FIRST_COLUMN // 2 - 2
    return text if len(text) <= _WIDEST_FIRST_COLUMN else f"{text[:half]}...{text[-half - 1 :]}"
