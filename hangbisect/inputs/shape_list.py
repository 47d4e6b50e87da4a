"""What every reader fills: distinct cases, and a count of what was left out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hangbisect.errors import UsageError
from hangbisect.ops.catalogue import build
from hangbisect.scripts.kinds import label
from hangbisect.settings import Entry

MOST_CASES = 20_000
OTHER_DTYPE = "has a dtype other than fp16, bf16 and fp32"
# A weight does not say how large its image is.
_IMAGE_SIDE = 64
_LARGEST_KERNEL = 32
_LONGEST_NAME = 120


@dataclass
class ShapeList:
    entries: list[Entry] = field(default_factory=list)
    timeout: float | None = None
    slow_after: float | None = None
    unit: str = "line"
    skipped: dict[str, tuple[int, str]] = field(default_factory=dict)  # reason to count and first place
    _seen: set[tuple[Any, ...]] = field(default_factory=set)

    def append(self, entry: Entry) -> None:
        if len(self.entries) == MOST_CASES:
            raise UsageError(f"over the limit of {MOST_CASES} distinct cases")
        # A name goes to terminals and reports, where a control character would act.
        name = "".join(c if c.isprintable() else " " for c in entry.name[:_LONGEST_NAME]).strip()
        self.entries.append(Entry(name or label(entry.case), entry.case))

    def add(self, place: str, name: str, op: str, shape: Sequence[int], options: Mapping[str, Any]) -> None:
        key = (op, *shape, *options.items())
        if key in self._seen:
            self.skip(place, "repeats an earlier case")
        else:
            self.append(Entry(name, build(op, shape, options)))
            self._seen.add(key)

    def add_weight(self, place: str, name: str, shape: Sequence[int], dtype: str | None) -> None:
        """The layer that has a weight of this shape."""
        if len(shape) == 2:
            self.add(place, name, "linear", shape, {"dtype": dtype})
        elif len(shape) == 4 and max(shape[2:]) <= _LARGEST_KERNEL:
            out, channels, height, width = shape
            window = {"kernel": f"{height}x{width}", "padding": f"{height // 2}x{width // 2}"}
            image = (1, channels, _IMAGE_SIDE, _IMAGE_SIDE)
            self.add(place, name, "conv", image, {"dtype": dtype, "out_channels": out, **window})
        elif len(shape) < 2:
            self.skip(place, "has fewer than two dims")
        else:
            self.skip(place, "is not the weight of a linear or a 2D convolution")

    def skip(self, place: str, reason: str) -> None:
        count, first = self.skipped.get(reason, (0, place))
        self.skipped[reason] = count + 1, first

    def skip_notes(self) -> list[str]:
        return [
            f"Skipped {count} {self.unit}{'s' * (count > 1)}: {first} {reason}{', and so on' * (count > 1)}."
            for reason, (count, first) in self.skipped.items()
        ]
