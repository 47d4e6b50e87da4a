"""A result under construction. Each environment's thread hands it frozen values, and any of them may save it."""

import threading
import time
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from hangbisect.diagnosis.likely_issues import likely_issues
from hangbisect.execution.context import RunContext
from hangbisect.model.errors import Status
from hangbisect.model.machine import Machine
from hangbisect.model.outcome import Outcome
from hangbisect.model.results import CaseResult, Counts, Finding, Fix, Isolation, Result, Trace
from hangbisect.search.conclusion import Conclusion
from hangbisect.store.repros import Repros
from hangbisect.store.result_files import write_result

Row = int | Literal["together"]

# A long result is slow to write, and the journal has all of it anyway. So saving gets at most this share of the
# time.
_SHARE_FOR_SAVING = 0.05


class Explained(NamedTuple):
    """A failure that has been searched as far as the job asks."""

    key: Hashable
    machine: Machine
    conclusion: Conclusion


class ResultDraft:
    def __init__(self, run: RunContext, path: Path) -> None:
        self.run, self.path = run, path
        self.repros = Repros(run.folder, path)
        self.machine = Machine()
        self.trace: Trace | None = None
        self.fix: Fix | None = None
        self.explained: tuple[Explained, ...] = ()
        self._lock = threading.RLock()
        self._rows: dict[Row, tuple[CaseResult, Hashable]] = {
            index: (CaseResult(name=entry.name, case=entry.case), None)
            for index, entry in enumerate(run.job.entries)
        }
        self._findings: dict[Hashable, Finding] = {}
        self._served: dict[int, Outcome] = {}
        self._next_save = 0.0

    @property
    def next_row(self) -> int:
        return len(self._rows)

    @property
    def has_met_a_wedge(self) -> bool:
        with self._lock:
            return any(outcome.wedged or outcome.fatal for outcome in self._served.values())

    def set_row(self, row: Row, result: CaseResult, finding: Hashable = None) -> None:
        """Set the result of one row. `finding` is the key of the finding that covers it, if any."""
        with self._lock:
            self._rows[row] = result, finding

    def row(self, row: Row) -> CaseResult:
        with self._lock:
            return self._case_result(*self._rows[row])

    def set_finding(self, key: Hashable, finding: Finding | None) -> None:
        with self._lock:
            if finding:
                self._findings[key] = finding
            else:
                self._findings.pop(key, None)

    def finding(self, key: Hashable) -> Finding | None:
        return self._findings.get(key)

    @property
    def finding_count(self) -> int:
        return len(self._findings)

    def add_explained(self, explained: Explained) -> None:
        with self._lock:
            self.explained += (explained,)

    def count(self, served: Mapping[int, Outcome]) -> None:
        with self._lock:
            self._served.update(served)

    def save_progress(self) -> None:
        """Save the unfinished result, or only its repros if the last save was too recent.

        A resumed run saves nothing before its first new probe, since until then the result on disk is newer.
        """
        with self._lock:
            if not self.run.meter.probes:
                return
            if time.monotonic() < self._next_save:
                self.repros.write(self._numbered_findings())
                return
            began = time.thread_time()
            self.save("running")
            spent = time.thread_time() - began
            self._next_save = time.monotonic() + (spent / _SHARE_FOR_SAVING if len(self._rows) > 1 else 0)

    def save(self, status: Status, reason: str = "") -> Result:
        with self._lock:
            result = self.result(status, reason)
            self.repros.write(result.findings)
            if status == "finished":
                self.repros.remove_all_but([finding for finding in result.findings if finding.repro])
            write_result(self.path, result)
            return result

    def result(self, status: Status, reason: str = "") -> Result:
        with self._lock:
            rows = {row: self._case_result(*known) for row, known in self._rows.items()}
            together = rows.pop("together", None)
            served = self._served.values()
            result = Result(
                run=str(self.path),
                command=self.run.job.kind,
                status=status,
                reason=reason,
                machine=self.machine,
                warnings=tuple(self.machine.warnings()),
                timeout=self.run.settings.full_timeout,
                probes=Counts(len(served), sum(outcome.failed for outcome in served)),
                isolation=Isolation(sum(not one.alone for one in served), sum(one.shared for one in served)),
                seconds=round(self.run.meter.seconds, 1),
                cases=tuple(rows.values()),
                together=together,
                findings=self._numbered_findings(),
                trace=self.trace and replace(self.trace, options=self.run.settings.options_of_a_trace),
                fix=self.fix,
            )
            clues = (clue for outcome in self._served.values() for clue in outcome.clues)
            return replace(result, known_issues=likely_issues(result, clues))

    def _numbered_findings(self) -> tuple[Finding, ...]:
        """Return the findings in order, each with the paths of its scripts. Those with a repro come first."""
        findings = map(self._findings.__getitem__, self._keys())
        return tuple(self.repros.with_paths(finding, index) for index, finding in enumerate(findings))

    def _keys(self) -> list[Hashable]:
        return sorted(self._findings, key=lambda key: not self._findings[key].script)

    def _case_result(self, result: CaseResult, key: Hashable) -> CaseResult:
        if key not in self._findings:
            return result
        index = self._keys().index(key)
        result = replace(result, finding=index, verdict=self._findings[key].verdict)
        if result.seconds is None and not result.assumed:
            return replace(result, assumed=True, message=f"not run: finding {index + 1} explains it")
        return result
