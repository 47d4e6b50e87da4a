"""The callbacks through which a caller follows a run's progress."""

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
    stage: str = ""  # the stage of the search, such as "shrinking"


@dataclass(frozen=True)
class Observer:
    """Callbacks for a run: `note` gets each line of narration, and `progress` the state of the running probe."""

    note: Callable[[str], None] = lambda text: None
    progress: Callable[[Progress], None] = lambda progress: None
    program_stdout: int = 1  # the file descriptor that a traced program writes to
    # Gets the diagnosis of a watched program that is left running.
    stuck: Callable[[Result], None] = lambda result: None
