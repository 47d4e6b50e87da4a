"""Markdown in which a user's text stays plain text, with their home folder and host name removed."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from hangbisect.report.formatting import Lines, used_columns
from hangbisect.report.shown_script import without_home
from hangbisect.under_test.common.identity import without_identity

_MOST_ROWS = 200


def escaped(text: str) -> str:
    """Escape text so that it shows as it is: no markup, no HTML, no mention and no link."""
    plain = re.sub(
        r"[\\`*|#]|^\[|(?<=\])\(|(?<![^\W_])_|_(?![^\W_])|~(?!/)",
        r"\\\g<0>",
        " ".join(without_identity(text).split()),
    )
    return plain.replace("&", "&amp;").replace("<", "&lt;").replace("@", "@&#8203;").replace("://", ":&#8203;//")


def fenced(text: str, language: str = "text") -> str:
    text = without_home(text) if language == "python" else without_identity(text)  # a script has to run
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def bullets(lines: Lines) -> str:
    """Return a bullet for each label. Lines that follow each other with one label share it."""
    return "\n".join(
        f"- **{label}:** {escaped(functools.reduce(_one_after_another, (text for _, text in alike)))}"
        for label, alike in itertools.groupby(lines, key=lambda line: line[0])
    )


def _one_after_another(first: str, second: str) -> str:
    return f"{first}{'' if first.endswith('.') else ';'} {second}"


def table(headers: Sequence[str], rows: Sequence[Sequence[str]], most: int = _MOST_ROWS) -> str:
    used = used_columns(rows)
    headers, cells = [headers[n] for n in used], [[escaped(row[n]) for n in used] for row in rows[:most]]
    more = f"\n\nAnd {len(rows) - most} more." if len(rows) > most else ""
    return tabulate(cells, headers, "github", disable_numparse=True) + more if cells else ""


def joined(blocks: Iterable[str | None]) -> str:
    return "\n\n".join(filter(None, blocks))


def folded(title: str, blocks: Iterable[str | None]) -> str:
    """Return the blocks in a collapsible section with this title, or "" if there are none."""
    body = joined(blocks)
    return body and f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"
