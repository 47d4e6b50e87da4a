"""An index of a journal's records so far. It stores no cases, so its memory does not grow with their size."""

import dataclasses
import threading
from collections import defaultdict

from msgspec.structs import replace

from hangbisect.model.case import Case
from hangbisect.model.outcome import LoopCount, Outcome
from hangbisect.store import format_2
from hangbisect.store.records import ANY_SCRIPT, Counted, End, Facts, Header, Record, Role, Start, Void, Wedge


@dataclasses.dataclass(frozen=True, slots=True)
class Probe:
    id: int
    environment: int
    role: Role
    entry: int | None
    script: str | None
    boot_id: str
    time: float
    alone: bool

    def ran(self, script: str) -> bool:
        """Return whether this probe's outcome applies to the script with this digest."""
        return self.script in (script, ANY_SCRIPT)

    @property
    def is_a_check(self) -> bool:
        """Whether the probe only checks the device's health.

        Such a probe is not counted, and is never blamed for a wedge.
        """
        return self.role in ("control", "health")


class History:
    """The probes and outcomes of a journal, indexed. Several threads may add to it and read it at once."""

    def __init__(self, header: Header) -> None:
        self._header, self.job = header, header.job
        self.first_format = self.last_format = header.format
        self.failures = 0  # counts cases and programs, not health checks
        self._lock = threading.RLock()
        self._facts: dict[int, Facts] = {}
        self._probes: dict[int, Probe] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._counts: dict[int, LoopCount] = {}
        self._in_flight: set[int] = set()
        self._failure_times: dict[str, list[float]] = defaultdict(list)  # by boot
        self._by_case: dict[tuple[int, bytes], list[int]] = defaultdict(list)

    def add(self, record: Record) -> None:
        with self._lock:
            match record:
                case Header():
                    self.last_format = record.format
                case Facts():
                    self._facts[record.environment] = record
                case Start():
                    self._add_start(record)
                case Counted():
                    self._counts[record.id] = record.count
                case End():
                    self._add_end(record)
                case Void():
                    self._in_flight.discard(record.id)
                    self.failures -= self._counts_as_failure(record.id)
                    self._outcomes.pop(record.id, None)
                case Wedge() if record.id in self._outcomes:
                    self._outcomes[record.id] = replace(self._outcomes[record.id], wedged=True)

    def _add_start(self, start: Start) -> None:
        self._probes[start.id] = Probe(
            start.id,
            start.environment,
            start.role,
            start.entry,
            start.script,
            start.boot_id,
            start.time,
            start.alone,
        )
        self._in_flight.add(start.id)
        if start.role != "health":
            self._by_case[start.environment, start.case.key].append(start.id)

    def _add_end(self, end: End) -> None:
        self._in_flight.discard(end.id)
        self._outcomes[end.id] = end.outcome
        self.failures += self._counts_as_failure(end.id)
        probe = self._probes[end.id]
        if end.outcome.failed:
            self._failure_times[probe.boot_id].append(probe.time + end.outcome.wall)
        if probe.role == "case" and format_2.holds_for_todays_script(self._header, end.outcome):
            self._probes[end.id] = dataclasses.replace(probe, script=ANY_SCRIPT)

    def _counts_as_failure(self, probe: int) -> bool:
        return probe in self._outcomes and self._outcomes[probe].failed and not self._probes[probe].is_a_check

    @property
    def next_id(self) -> int:
        return len(self._probes) + 1

    def has_started(self, probe: int) -> bool:
        return probe in self._probes

    def facts(self, environment: int) -> Facts | None:
        return self._facts.get(environment)

    def outcome(self, probe: int) -> Outcome:
        return self._outcomes[probe]

    def count(self, probe: int) -> LoopCount | None:
        """Return the last count that was journalled while this probe looped."""
        return self._counts.get(probe)

    def in_flight(self) -> list[Probe]:
        with self._lock:
            return [self._probes[probe] for probe in sorted(self._in_flight)]

    def finished(self) -> list[tuple[Probe, Outcome]]:
        with self._lock:
            return [(self._probes[probe], outcome) for probe, outcome in self._outcomes.items()]

    def failure_times(self, boot_id: str) -> list[float]:
        """Return when each probe that failed in that boot ended, health checks included."""
        with self._lock:
            return list(self._failure_times[boot_id])

    def runs_of(self, environment: int, case: Case) -> list[tuple[Probe, Outcome]]:
        """Return the finished probes of this case, oldest first."""
        key = environment, case.key
        with self._lock:
            return [(self._probes[n], self._outcomes[n]) for n in self._by_case.get(key, ()) if n in self._outcomes]
