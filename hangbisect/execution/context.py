"""What every environment of one run shares."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path

from hangbisect.execution.gpu_locks import GpuLocks
from hangbisect.execution.link import LinkOpener, open_link
from hangbisect.execution.stop_signal import StopSignal
from hangbisect.model.errors import BudgetSpent
from hangbisect.model.observer import Observer, Progress
from hangbisect.model.settings import Job, Settings
from hangbisect.store.journal import Journal
from hangbisect.under_test.common.secrets import Secrets


class Meter:
    """Counts what this process has done so far.

    Until its first probe, a resumed run is only rereading its journal.
    """

    def __init__(self) -> None:
        self.probes = 0
        self.best: str | None = None
        self.stage = ""
        self._began = time.monotonic()
        self._topics: set[str] = set()
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def count_probe(self) -> None:
        with self._lock:
            self.probes += 1

    def enter(self, stage: str) -> None:
        self.stage = stage

    def is_first(self, topic: str) -> bool:
        """Return True the first time that a topic is given."""
        with self._lock:
            first = topic not in self._topics
            self._topics.add(topic)
        return first


@dataclass(frozen=True)
class RunContext:
    job: Job
    folder: Path
    journal: Journal
    observer: Observer
    open_link: LinkOpener = open_link  # tests put a fake supervisor here
    stop: StopSignal = field(default_factory=StopSignal)
    gpu_locks: GpuLocks = field(default_factory=GpuLocks)
    meter: Meter = field(default_factory=Meter)
    # The values that the job's placeholders stand for.
    secrets: Secrets = field(default_factory=lambda: Secrets({}))

    @property
    def settings(self) -> Settings:
        return self.job.settings

    def note_once(self, text: str, topic: str | None = None) -> None:
        if self.meter.is_first(topic or text):
            self.observer.note(text)

    def progress(
        self, running: str, phase: str | None = None, spent: float = 0, limit: float | None = None
    ) -> None:
        meter, failures = self.meter, self.journal.history.failures
        self.observer.progress(
            Progress(meter.probes, failures, meter.best, running, phase, spent, limit, meter.stage)
        )

    def check_budget(self) -> None:
        settings, meter = self.settings, self.meter
        if settings.max_hangs is not None and self.journal.history.failures >= settings.max_hangs:
            raise BudgetSpent(f"--max-hangs {settings.max_hangs} is spent")
        if settings.max_time is not None and meter.probes and meter.seconds > settings.max_time:
            raise BudgetSpent(f"--max-time {settings.max_time:g} is spent")

    def at_once(self, tasks: Iterable[Callable[[], None]]) -> None:
        """Run the tasks in threads. One that raises stops the others, and its exception is raised here."""
        raised: list[BaseException] = []

        def guarded(task: Callable[[], None]) -> None:
            try:
                task()
            except BaseException as error:
                raised.append(error)
                if not isinstance(error, BudgetSpent):  # a spent budget lets the others finish their current probe
                    self.stop.request("failure")

        waiting = list(tasks)
        with ThreadPoolExecutor(max(1, len(waiting))) as pool:
            running = [pool.submit(guarded, task) for task in waiting]
            while wait(running, 0.1).not_done:  # on Windows no signal is handled during a wait
                pass
        if raised:
            raise next((error for error in raised if not isinstance(error, BudgetSpent)), raised[0])
