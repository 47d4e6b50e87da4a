"""Matches a pasted log against the known issues, by what the log says of its machine, which may not be this one."""

import re

from hangbisect.model import known_issues
from hangbisect.model.machine import Card, Machine

_FACTS = {
    "target": r"(gfx[0-9]{2,3}[0-9a-f])\b",
    "kernel": r"(?:Linux version|Linux-|[Kk]ernel:?) ?(\d+\.\d+\.\d+)",
    "rocm": r"(?:ROCm|rocm)[ -]?(\d+\.\d+)",
    "mes": r"(?:MES feature version: \d+, firmware version: |mes_fw_version=|MES (?:firmware )?)(0x[0-9a-f]+)",
}
_MOST_CLUES = 500
_LINES_AT_ONCE = 500  # one search of many lines is much quicker than many searches


class Clues:
    """Collects the parts of a log that a known issue could match.

    The rest is dropped: a log may have millions of lines.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._found: set[str] = set()

    def add(self, line: str) -> None:
        self._lines.append(line)
        if len(self._lines) == _LINES_AT_ONCE:
            self._search()

    def _search(self) -> None:
        text, self._lines = "\n".join(self._lines), []
        for pattern in (*_FACTS.values(), *known_issues.patterns()):
            if len(self._found) < _MOST_CLUES:
                self._found.update(match[0] for match in re.finditer(pattern, text))

    def notes(self) -> list[str]:
        self._search()
        target, mes = self._only("target"), self._only("mes")
        machine = Machine(
            targets=(target,) if target else (),
            cards=(Card(0, {"mes_fw_version": mes} if mes else {}),) if target else (),
            kernel=self._only("kernel"),
            rocm_release=self._only("rocm"),
        )
        issues = known_issues.matching(machine, sorted(self._found), failure=None)
        return [f"Known issue (likely): {issue.line}" for issue in issues]

    def _only(self, fact: str) -> str | None:
        """Return the fact's value, or None if the log gives none, or several."""
        values = {match[1] for clue in self._found if (match := re.fullmatch(_FACTS[fact], clue))}
        return values.pop() if len(values) == 1 else None
