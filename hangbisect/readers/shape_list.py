"""The result of reading a file: its distinct cases, and notes on what was left out."""

from dataclasses import dataclass, field

from hangbisect.codegen.kinds import label
from hangbisect.model.errors import UsageError
from hangbisect.model.settings import Entry
from hangbisect.ops.catalogue import build
from hangbisect.readers.reader_types import Reading, Skipped

MOST_CASES = 20_000
_LONGEST_NAME = 120
_MOST_NAMED = 60  # the most kinds named in one note, and the most subjects of remarks


class TooManyCases(UsageError):
    pass


@dataclass
class ShapeList:
    entries: list[Entry] = field(default_factory=list)
    timeout: float | None = None
    slow_after: float | None = None
    unit: str = "line"
    skipped: dict[str, tuple[int, str]] = field(default_factory=dict)  # by reason: how many, and the first location
    remarks: dict[str, tuple[int, str]] = field(default_factory=dict)  # by subject: how many, and the first remark
    file_notes: list[str] = field(default_factory=list)  # about the files of a folder
    _skipped_names: dict[str, list[str]] = field(default_factory=dict)
    _seen: set[str] = field(default_factory=set)

    def append(self, entry: Entry) -> None:
        if len(self.entries) == MOST_CASES:
            raise TooManyCases(f"over the limit of {MOST_CASES} distinct cases")
        self.entries.append(Entry(_printable(entry.name[:_LONGEST_NAME]).strip() or label(entry.case), entry.case))

    def add(self, place: str, reading: Reading) -> None:
        if isinstance(reading, Skipped):
            self.skip(place, reading.reason, reading.name)
            return
        if reading.key in self._seen:
            self.skip(place, "repeats an earlier case")
        else:
            self.append(Entry(reading.name, build(reading.op, reading.shape, reading.options)))
            self._seen.add(reading.key)
        # A duplicate's remarks count too: it may differ from the earlier case only in what was dropped.
        for subject, remark in reading.remarks.items():
            if subject not in self.remarks and len(self.remarks) >= _MOST_NAMED:
                subject = "others"
            count, first = self.remarks.get(subject) or (0, f"{place} {remark}")
            self.remarks[subject] = count + 1, first

    def skip(self, place: str, reason: str, name: str = "") -> None:
        count, first = self.skipped.get(reason, (0, place))
        self.skipped[reason] = count + 1, first
        if name and name not in (names := self._skipped_names.setdefault(reason, [])) and len(names) < _MOST_NAMED:
            names.append(name)

    def skip_notes(self) -> list[str]:
        """Return a note on each thing that was left out, dropped or assumed."""
        notes = [
            self._note("Skipped", count, f"{first} {reason}", self._skipped_names.get(reason, []))
            for reason, (count, first) in self.skipped.items()
        ]
        notes += [self._note("Not exact for", count, first, []) for count, first in self.remarks.values()]
        return [_printable(note) for note in (*notes, *self.file_notes)]

    def _note(self, verb: str, count: int, first: str, names: list[str]) -> str:
        kinds = f" ({', '.join(names)})" if names else ""
        if count == 1:
            return f"{verb} 1 {self.unit}: {first}{kinds}."
        return f"{verb} {count} {self.unit}s: {first}, and so on{kinds}."


def _printable(text: str) -> str:
    """Replace control characters, which would act on the terminal that shows a file's text."""
    return "".join(c if c.isprintable() else " " for c in text)
