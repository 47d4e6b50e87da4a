"""What a run found. These values are the JSON: docs/api.md describes each key."""

import msgspec

from hangbisect.case import Case, Change
from hangbisect.errors import Status
from hangbisect.machine.facts import Machine
from hangbisect.outcome import FAILURES, KernelLog, Process, Verdict

SCHEMA = 1


class Counts(msgspec.Struct, frozen=True):
    total: int = 0
    failing: int = 0


class CaseResult(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    case: Case
    verdict: Verdict | None = None  # None until it has run
    seconds: float | None = None
    phase: str | None = None
    message: str = ""
    op_seconds: float | None = None
    tflops: float | None = None
    gb_per_s: float | None = None
    assumed: bool = False  # it was not run, to spare a hang: the message says on what grounds
    finding: int | None = None  # the index of the finding that covers it


class OtherFailure(msgspec.Struct, frozen=True):
    verdict: Verdict
    phase: str | None
    message: str
    case: Case


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    verdict: Verdict
    phase: str | None
    message: str = ""
    start: Case
    smallest: Case
    boundary: tuple[Case, ...] = ()
    cures: tuple[Change, ...] = ()
    confirmed: bool = False
    complete: bool = False
    repro: str | None = None
    workaround: str | None = None
    rule: str | None = None
    condition: str | None = None  # the rule as a Python expression over `dims`
    matters: tuple[str, ...] = ()
    does_not_matter: tuple[str, ...] = ()
    nearest_working: Case | None = None
    did_not_help: tuple[Change, ...] = ()
    also_seen: tuple[OtherFailure, ...] = ()
    failure_rate: float | None = None  # None unless the fault was seen to come and go
    failures: int = 0
    runs: int = 0
    skipped: tuple[str, ...] = ()  # "start" and "confirmation"
    notes: tuple[str, ...] = ()
    stack: str = ""
    process: Process | None = None
    kernel_log: KernelLog | None = None
    script: str = ""
    probe_ids: tuple[int, ...] = ()  # its evidence, in the journal


class TracedOp(msgspec.Struct, frozen=True):
    op: str
    call: str  # the op with its shapes, dtypes and scalars
    line: str | None  # the innermost line outside torch
    callers: tuple[str, ...] = ()  # lines further out, as far as the first outside installed packages


class Trace(msgspec.Struct, frozen=True, kw_only=True):
    program: tuple[str, ...]
    verdict: Verdict | None  # None if it was interrupted
    message: str = ""
    suspect: TracedOp | None = None
    last_ops: tuple[TracedOp, ...] = ()
    reproduced: bool | None = None  # None unless the replays ran to their end
    shapes: str | None = None
    distinct_cases: int = 0


class Result(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    run: str
    command: str = "case"
    status: Status = "finished"
    reason: str = ""  # why it stopped, if it did not finish
    machine: Machine = msgspec.field(default_factory=Machine)
    warnings: tuple[str, ...] = ()
    timeout: float | None = None
    probes: Counts = Counts()
    seconds: float = 0.0
    cases: tuple[CaseResult, ...] = ()
    together: CaseResult | None = None  # a scan's cases, in order in one process
    findings: tuple[Finding, ...] = ()
    trace: Trace | None = None

    @property
    def verdict(self) -> Verdict | None:
        """The first failure; else a pass, if something passed and nothing is left; else why nothing could run."""
        verdicts = [*(finding.verdict for finding in self.findings), *(case.verdict for case in self.cases)]
        verdicts += [self.trace.verdict] if self.trace else []
        failure = next((verdict for verdict in verdicts if verdict in FAILURES), None)
        if failure or self.status != "finished":
            return failure
        return "pass" if "pass" in verdicts else next(iter(verdicts), None)

    @property
    def exit_code(self) -> int:
        return _exit_code(self.status, [self.verdict])


class Target(msgspec.Struct, frozen=True):
    name: str
    result: Result
    skipped: bool = False  # the bisection had no need of it


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    run: str
    status: Status = "finished"
    reason: str = ""
    targets: tuple[Target, ...]
    first_bad: str | None = None

    @property
    def first_bad_result(self) -> Result | None:
        bad = (target.result for target in self.targets if target.result.verdict in FAILURES)
        return next(bad, None) if self.first_bad is not None else None

    @property
    def exit_code(self) -> int:
        verdicts = [target.result.verdict for target in self.targets]
        return _exit_code(self.status, [v for v in verdicts if v != "pass" or self.status == "finished"])


def _exit_code(status: Status, verdicts: list[Verdict | None]) -> int:
    if status in ("interrupted", "wedged"):
        return 130 if status == "interrupted" else 3
    if any(verdict in FAILURES for verdict in verdicts):
        return 1
    return 0 if "pass" in verdicts else 125


def to_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()
