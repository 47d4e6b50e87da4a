"""The types that the readers share: a passage of text goes in, and a case or a reason to skip it comes out."""

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Ending(enum.IntEnum):
    LINE = enum.auto()  # its line ends
    INTERRUPTED = enum.auto()  # another writer's text follows on its line
    CUT = enum.auto()  # the file breaks off, perhaps within a number


class Passage(NamedTuple):
    """A piece of text in one known format, joined with any lines that it was wrapped onto."""

    text: str
    ending: Ending


@dataclass(frozen=True)
class Wanted:
    """A case that a reader asks for, as the arguments of `catalogue.build`."""

    op: str
    shape: tuple[int, ...]
    options: Mapping[str, Any]
    name: str = ""
    # How the case differs from its source, by subject. Each message is printed after the location, such as "line
    # 3".
    remarks: Mapping[str, str] = field(default_factory=dict)

    @functools.cached_property
    def key(self) -> str:
        """A string that is equal for equal cases. It is cached, since a log needs it at every line."""
        return repr((self.op, self.shape, self.options))


class Skipped(NamedTuple):
    reason: str  # printed after the location, such as "line 3"
    name: str = ""  # the kind of thing skipped, if one reason covers many kinds


Reading = Wanted | Skipped

OTHER_DTYPE = Skipped("has a dtype other than fp16, bf16 and fp32")
GARBLED = Skipped("is a logged call that is cut short or garbled")


def dropped(options: Mapping[str, object]) -> dict[str, str]:
    return {name: f"has {f'{name} {value}'.strip():.80}, which is dropped" for name, value in options.items()}
