"""Logs the calls that succeed at chosen lines, so that `fix` knows that a call which failed was made again."""

from __future__ import annotations

import collections
import json
from typing import Any

from ..common import trace_files
from .descriptions import fitted

# One line, such as `trainer.train()`, may run a whole model. No op may crowd out the rest.
_MOST_CASES_OF_AN_OP = 2048
_MOST_CASES = 16_384
_MOST_PLACES = 8192


class WatchedCalls:
    """Logs one `completed` event for each distinct case at each watched line."""

    def __init__(self, config: trace_files.Config) -> None:
        self._folder = config.folder
        self._watched = frozenset(config.watched)
        self._lines_by_place: dict[bytes, frozenset[str]] = {}
        self._reported: set[Any] = set()
        self._cases_by_op: collections.Counter[str] = collections.Counter()

    def note(self, op: str, place: bytes, case: Any, record: bytes) -> None:
        """Log this call if it is watched, and `case` is new at its lines. `place` is its encoded call site."""
        lines = self._lines_by_place.get(place)
        if lines is None:
            lines = self._watched_lines_of(place)
        if not (lines or op in self._watched) or (lines, case) in self._reported:
            return
        if len(self._reported) < _MOST_CASES and self._cases_by_op[op] < _MOST_CASES_OF_AN_OP:
            self._reported.add((lines, case))
            self._cases_by_op[op] += 1
            trace_files.log_event(self._folder, "completed", needed=False, call=json.loads(fitted(record)))

    def _watched_lines_of(self, place: bytes) -> frozenset[str]:
        if len(self._lines_by_place) >= _MOST_PLACES:
            self._lines_by_place.clear()
        fields = json.loads(b'{"op":null' + place)
        lines = self._watched.intersection([*fields["lines"], *fields.get("forward_lines", ())])
        if fields.get("region", {}).get("function") in self._watched:
            lines |= {str(fields["region"])}  # each size and direction is reported by itself
        self._lines_by_place[place] = lines
        return lines
