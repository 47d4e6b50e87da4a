"""One result in the making: a job's cases, on the stations that share them, saved as it grows."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from hangbisect.case import Case
from hangbisect.errors import Status, Wedged
from hangbisect.machine.facts import Machine
from hangbisect.ops.catalogue import rates
from hangbisect.outcome import STARTUP_PHASES
from hangbisect.results import CaseResult, Counts, Finding, Result, Trace
from hangbisect.scripts.kinds import describe
from hangbisect.settings import Entry
from hangbisect.store import folder
from hangbisect.workflows.inquiry import Inquiry
from hangbisect.workflows.launch import control_case
from hangbisect.workflows.reporting import write_result
from hangbisect.workflows.run import Run
from hangbisect.workflows.station import Station

# The journal's numbers for what is not one of the job's own cases.
TOGETHER = -1
BASELINE = -2


@dataclass
class _Row:
    name: str
    case: Case
    inquiry: Inquiry | None = None
    covered_by: Inquiry | None = None


class Survey:
    def __init__(self, run: Run, path: Path, entries: Sequence[Entry], *, shrink: bool) -> None:
        self.run, self.path, self.shrink = run, path, shrink
        self.rows = {index: _Row(entry.name, entry.case) for index, entry in enumerate(entries)}
        self.stations: list[Station] = []
        self.trace: Trace | None = None
        self.unexplained: Finding | None = None  # a traced failure that no replay shows
        self._followed: list[Inquiry] = []
        self._lock = threading.RLock()

    def add(self, index: int, name: str, case: Case) -> None:
        self.rows[index] = _Row(name, case)

    def examine(self, index: int, station: Station, *, assume: bool = False) -> None:
        row = self.rows[index]
        row.case = start = station.starting(row.case)
        earlier = [inquiry for inquiry in self._followed if inquiry.station.machine == station.machine]
        if station.baseline is not None and earlier:
            row.covered_by = earlier[0]
            return
        if station.baseline is not None and self._control_is_the_failure(station):
            return
        row.covered_by = next((inquiry for inquiry in earlier if inquiry.predicts(start)), None)
        if row.covered_by:
            return
        row.inquiry = inquiry = Inquiry(station, index, start, assume=assume and self.shrink)
        with self._repro_on_disk(inquiry):
            if not inquiry.reproduce():
                return
            outcome = inquiry.outcome
            row.covered_by = next((e for e in earlier if outcome and e.accounts_for(start, outcome)), None)
            if row.covered_by:
                return
            self._followed.append(inquiry)
        if outcome:
            self.run.observer.note(f"{describe(start)}: {outcome.verdict} ({outcome.message})")
        self._progressed(inquiry)
        if self.shrink:
            inquiry.follow(lambda: self._progressed(inquiry))

    def _control_is_the_failure(self, station: Station) -> bool:
        """If even the tiny copy fails, no size is to blame: a flag cures it, or the device is wedged."""
        if self.run.journal.history.outcomes[station.baseline or 0].phase in STARTUP_PHASES:
            return False
        inquiry = Inquiry(station, BASELINE, station.starting(control_case(None, self.rows[0].case.env)))
        self._followed.append(inquiry)
        inquiry.reproduce()
        inquiry.search.find_cures()
        if not inquiry.search.cure_search.cures:
            self._followed.remove(inquiry)
            raise Wedged("even the control, a tiny copy and add, fails here, and no flag cures it")
        return True

    @contextlib.contextmanager
    def _repro_on_disk(self, inquiry: Inquiry) -> Iterator[None]:
        """Should the first run of a case take the machine down, its script is there after the reboot."""
        path = self._repro_path(len(self._followed))
        alone = len(self.stations) == 1 and not path.exists()
        if alone:
            folder.write(path, inquiry.script(inquiry.start))
        yield
        if alone and inquiry not in self._followed:
            path.unlink()

    def _repro_path(self, number: int) -> Path:
        return self.path / (f"repro-{number + 1}.py" if number else "repro.py")

    def _progressed(self, inquiry: Inquiry) -> None:
        self.run.best = describe(inquiry.search.evidence.best)
        if self.run.launched:  # a replay passes through states that are older than what is on disk
            self.save("running")

    def line(self, index: int) -> str:
        """How one case went, for the narration."""
        row = self.rows[index]
        outcome = row.inquiry.outcome if row.inquiry else None
        return f"[{index + 1}/{len(self.rows)}] {row.name}: {outcome.verdict if outcome else 'not run'}"

    def save(self, status: Status, reason: str = "") -> Result:
        with self._lock:
            result = self.result(status, reason)
            for finding in result.findings:
                if finding.repro:
                    folder.write(Path(finding.repro), finding.script)
            if status == "finished":
                kept = {finding.repro for finding in result.findings}
                for stale in map(self._repro_path, range(len(self._followed) + 1)):
                    if str(stale) not in kept:
                        stale.unlink(missing_ok=True)
            write_result(self.path, result)
            return result

    def result(self, status: Status, reason: str = "") -> Result:
        history = self.run.journal.history
        found = {inquiry: finding for inquiry in list(self._followed) if (finding := inquiry.finding())}
        findings = [replace(f, repro=str(self._repro_path(n))) for n, f in enumerate(found.values())]
        inquiries = {*self._followed, *(row.inquiry for row in self.rows.values() if row.inquiry)}
        served = {probe for inquiry in inquiries for probe in list(inquiry.bench.served)}
        outcomes = [history.outcomes[probe] for probe in served]
        machine = next((s.machine for s in self.stations if s.index in history.facts), None)
        machine = machine or next((station.machine for station in self.stations), Machine())
        if self.stations and self.rows:
            machine = replace(machine, flags=machine.flags | self.rows[min(self.rows, key=abs)].case.env)
        rows = {index: _case_result(row, found) for index, row in self.rows.items()}
        return Result(
            run=str(self.path),
            command=self.run.job.kind,
            status=status,
            reason=reason,
            machine=machine,
            warnings=tuple(machine.warnings()),
            timeout=self.run.settings.full_timeout,
            probes=Counts(len(outcomes), sum(outcome.failed for outcome in outcomes)),
            seconds=round(time.monotonic() - self.run.began, 1),
            cases=tuple(row for index, row in rows.items() if index != TOGETHER),
            together=rows.get(TOGETHER),
            findings=(*findings, *([self.unexplained] if self.unexplained else [])),
            trace=self.trace,
        )


def _case_result(row: _Row, found: dict[Inquiry, Finding]) -> CaseResult:
    source = row.covered_by or row.inquiry
    finding = found.get(source) if source else None
    number = list(found).index(source) if source and finding else None
    result = CaseResult(name=row.name, case=row.case, finding=number)
    outcome = row.inquiry.outcome if row.inquiry else None
    if outcome is None:
        if finding is None or number is None:
            return result
        why = f"finding {number + 1} explains it" if row.covered_by else "--assume-hangs"
        return replace(result, verdict=finding.verdict, assumed=True, message=f"not run: {why}")
    in_control = row.inquiry is not None and row.inquiry.station.baseline is not None
    tflops, gb_per_s = rates(row.case, outcome.op_seconds)
    return replace(
        result,
        verdict=finding.verdict if finding else outcome.verdict,
        seconds=round(outcome.wall if outcome.phase in STARTUP_PHASES else outcome.seconds, 3),
        phase=outcome.phase,
        message=outcome.message + ("; seen in the control, which starts the same way" if in_control else ""),
        assumed=in_control,
        op_seconds=outcome.op_seconds,
        tflops=tflops,
        gb_per_s=gb_per_s,
    )
