"""How a caller hears of a run as it goes."""

from collections.abc import Callable
from dataclasses import dataclass

from hangbisect.model.results import Result


@dataclass(frozen=True)
class Progress:
    probes: int
    failures: int
    best: str | None
    running: str
    phase: str | None = None
    spent: float = 0.0
    limit: float | None = None
    stage: str = ""  # of the search, such as "shrinking"


@dataclass(frozen=True)
class Observer:
    """`note` gets a line of narration, and `progress` the running probe."""

    note: Callable[[str], None] = lambda text: None
    progress: Callable[[Progress], None] = lambda progress: None
    program_stdout: int = 1  # the file descriptor that a traced program writes to
    stuck: Callable[[Result], None] = lambda result: None  # gets the diagnosis of a watched program that is left on
