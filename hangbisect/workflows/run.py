"""What every part of one run shares: its job, folder, journal, budgets and audience."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from hangbisect.errors import BudgetSpent, Interrupted, Stop, UsageError
from hangbisect.settings import Job, Settings
from hangbisect.store.journal import Journal
from hangbisect.workflows.seats import Seats


@dataclass(frozen=True)
class Progress:
    probes: int
    failures: int
    best: str | None
    running: str
    phase: str | None = None
    spent: float = 0.0
    limit: float | None = None


@dataclass(frozen=True)
class Observer:
    """Hears of a run as it goes: `note` gets a line of narration, and `progress` the running probe."""

    note: Callable[[str], None] = lambda text: None
    progress: Callable[[Progress], None] = lambda progress: None
    program_stdout: int = 1  # the file descriptor that a traced program writes to


@dataclass
class Run:
    job: Job
    folder: Path
    journal: Journal
    observer: Observer
    interrupt: threading.Event = field(default_factory=threading.Event)
    seats: Seats = field(default_factory=Seats)
    began: float = field(default_factory=time.monotonic)
    launched: int = 0  # probes started by this process: until the first, a resumed run is only replaying
    wedged: bool = False  # a wedge or a reboot has been met
    best: str | None = None

    @property
    def settings(self) -> Settings:
        return self.job.settings

    def check_budget(self) -> None:
        settings = self.settings
        if settings.max_hangs is not None and self.journal.history.failures >= settings.max_hangs:
            raise BudgetSpent(f"--max-hangs {settings.max_hangs} is spent")
        if settings.max_time is not None and self.launched and time.monotonic() - self.began > settings.max_time:
            raise BudgetSpent(f"--max-time {settings.max_time:g} is spent")

    def sleep(self, seconds: float) -> None:
        if self.interrupt.wait(seconds):
            raise Interrupted("interrupted")

    def at_once(self, tasks: Iterable[Callable[[], None]]) -> None:
        """Run the tasks in threads. One that stops the run stops the others, and its reason is the run's."""
        reasons: list[BaseException] = []

        def guarded(task: Callable[[], None]) -> None:
            try:
                task()
            except (Stop, UsageError) as reason:
                reasons.append(reason)
                if not isinstance(reason, BudgetSpent):
                    self.interrupt.set()

        waiting = list(tasks)
        with ThreadPoolExecutor(max(1, len(waiting))) as pool:
            list(pool.map(guarded, waiting))
        if reasons:
            raise max(reasons, key=lambda reason: not isinstance(reason, BudgetSpent))
