"""What a run found. These values are the JSON: docs/api.md describes each key."""

from typing import Literal

import msgspec
from msgspec.structs import asdict, replace

from hangbisect.model.case import Case, Change
from hangbisect.model.errors import Status
from hangbisect.model.known_issues import KnownIssue
from hangbisect.model.machine import Machine
from hangbisect.model.outcome import FAILURES, Verdict
from hangbisect.under_test.common.gpu_state import CardState, GpuQueue, GpuState
from hangbisect.under_test.common.protocol import KernelLog, ProcessStacks, ProcessState
from hangbisect.version import VERSION

SCHEMA = 1


class Counts(msgspec.Struct, frozen=True):
    total: int = 0
    failing: int = 0


class Isolation(msgspec.Struct, frozen=True):
    """How many probes ran beside spare processes, and how many shared a process with other cases."""

    beside_spares: int = 0
    shared: int = 0


class CaseResult(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    case: Case
    verdict: Verdict | None = None  # None until it has run
    seconds: float | None = None
    phase: str | None = None
    message: str = ""
    step: int | None = None  # the step of a sequence in which it failed
    op_seconds: float | None = None
    tflops: float | None = None
    gb_per_s: float | None = None
    assumed: bool = False  # it was not run, to avoid a hang: the message says why it is assumed to fail
    finding: int | None = None  # the index of the finding that covers it
    shared: bool = False  # it ran in a process that other cases may have used before it
    repeats: int | None = None  # how many times it ran in loops, if it was looped


class OtherFailure(msgspec.Struct, frozen=True):
    verdict: Verdict
    phase: str | None
    message: str
    case: Case


Pattern = Literal["count", "chance", "unknown"]


class LateFault(msgspec.Struct, frozen=True):
    """A fault that shows only when a case is repeated in a loop: at which repeats, and in what pattern."""

    pattern: Pattern
    failed_at: tuple[int, ...]  # for each loop that failed, the repeat at which it did
    repeats: int  # the total over all loops
    interval: tuple[int, int] | None  # for a random fault: the 90% confidence interval of the repeats per failure
    clean_repeats: dict[str, int]  # the repeats that passed with each cure, and with the workaround
    grew: dict[str, tuple[int, int]]  # bytes of memory, and handles: after the first repeat, and at the failure
    sentences: tuple[str, ...]  # all of this in words


class RuleEvidence(msgspec.Struct, frozen=True):
    """How many distinct sizes were run on each side of a rule. For any other size, the rule is a guess."""

    failing: int
    passing: int
    failed_at: dict[str, tuple[int, ...]]  # for each dim that the rule names, the sizes that failed


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    verdict: Verdict
    phase: str | None
    message: str = ""
    start: Case
    smallest: Case
    boundary: tuple[Case, ...] = ()
    cures: tuple[Change, ...] = ()
    confirmed: bool = False
    cures_confirmed: bool = False  # luck has been ruled out for the cures and the workaround
    complete: bool = False
    repro: str | None = None
    short_repro: str | None = None  # None unless that exact script was run and failed
    workaround: str | None = None
    workaround_words: str | None = None
    data: str | None = None  # a description of the saved inputs that remain after shrinking
    programs_mistake: bool = False
    rule: str | None = None
    condition: str | None = None  # the rule as a Python expression over `dims`
    rule_evidence: RuleEvidence | None = None
    matters: tuple[str, ...] = ()
    does_not_matter: tuple[str, ...] = ()
    nearest_working: Case | None = None
    did_not_help: tuple[Change, ...] = ()
    also_seen: tuple[OtherFailure, ...] = ()
    late: LateFault | None = None  # for a fault that took a loop to show
    failure_rate: float | None = None  # None unless the fault was seen to be intermittent
    failures: int = 0
    runs: int = 0
    skipped: tuple[str, ...] = ()  # the steps that were skipped: "start", "confirmation"
    notes: tuple[str, ...] = ()
    stack: str = ""
    process: ProcessState | None = None
    processes: tuple[ProcessStacks, ...] = ()  # for a hang, their stacks at the deadline
    stacks_problem: str = ""  # why their native stacks are missing
    kernel_log: KernelLog | None = None
    script: str = ""
    short_script: str = ""
    probe_ids: tuple[int, ...] = ()  # the probes in the journal that are its evidence


class TracedOp(msgspec.Struct, frozen=True):
    op: str
    call: str  # the op with its shapes, dtypes and scalars
    line: str | None  # the innermost line outside torch
    callers: tuple[str, ...] = ()  # lines further out, as far as the first outside installed packages
    module: str | None = None
    forward_line: str | None = None
    rank: int | None = None
    error: str | None = None
    passed_before: int = 0  # how often that case had already succeeded in that process

    @property
    def own_line(self) -> str | None:
        return self.callers[-1] if self.callers else self.line


StallState = Literal["stuck", "busy", "idle"]


class Stall(msgspec.Struct, frozen=True):
    summary: str
    line: str | None  # the place to look first
    processes: tuple[ProcessStacks, ...]
    stacks_problem: str = ""
    silent_for: float = 0.0
    state: StallState | None = None  # under `attach` and `watch`
    queues: tuple[GpuQueue, ...] = ()
    cards: tuple[CardState, ...] = ()
    evicted_ms: dict[str, int] = {}
    queue_problems: tuple[str, ...] = ()
    unanswered: dict[str, str] = {}  # the machines that did not answer, each with the reason

    @property
    def gpu(self) -> GpuState:
        return GpuState(self.queues, self.cards, self.evicted_ms, self.queue_problems)

    def with_gpu(self, gpu: GpuState) -> "Stall":
        return replace(
            self, queues=gpu.queues, cards=gpu.cards, evicted_ms=gpu.evicted_ms, queue_problems=gpu.problems
        )


class LastCollective(msgspec.Struct, frozen=True):
    op: str
    shape: str | None
    line: str | None
    pending: bool


class RankRow(msgspec.Struct, frozen=True):
    rank: int
    collectives: int  # how many it began
    last: LastCollective | None
    last_words: str | None = None


class Checked(msgspec.Struct, frozen=True):
    """What `--check` covered, counted in distinct cases."""

    compared: int
    without_reference: int
    ops_without_reference: tuple[str, ...]
    fits: tuple[str, ...] = ()  # the dtypes in which an overflowing value would fit
    not_checked: tuple[str, ...] = ()  # the work that it could not see, such as graph replays


class RunCount(msgspec.Struct, frozen=True):
    runs: int = 0
    failures: int = 0


class FixEvidence(msgspec.Struct, frozen=True):
    """The runs of the program and of its replays, without the workaround and with it."""

    without: RunCount = RunCount()
    with_it: RunCount = msgspec.field(default=RunCount(), name="with")


FixState = Literal["fixed", "works", "passes", "unverified", "intermittent", "fails"]


class Fix(msgspec.Struct, frozen=True):
    works: bool
    command: str | None
    runs: int
    changes: tuple[str, ...]
    confirmed: bool = False  # luck has been ruled out, and the last run was `command` itself
    evidence: FixEvidence = FixEvidence()
    state: FixState | None = None  # None in a result from an older version
    tried: tuple[str, ...] = ()  # the remedies that did not help
    notes: tuple[str, ...] = ()
    speed: str = ""  # the program's time with the workarounds and without, where both were measured


class Trace(msgspec.Struct, frozen=True, kw_only=True):
    program: tuple[str, ...]
    options: tuple[str, ...] = ()  # this run's options that another `trace` or `fix` of the program would need
    verdict: Verdict | None  # None if it was interrupted
    message: str = ""
    suspect: TracedOp | None = None
    last_ops: tuple[TracedOp, ...] = ()
    reproduced: bool | None = None  # None unless the replays ran to their end
    shapes: str | None = None
    distinct_cases: int = 0
    stall: Stall | None = None
    ranks: tuple[RankRow, ...] = ()
    caught: tuple[TracedOp, ...] = ()
    checked: Checked | None = None
    kernel_log: KernelLog | None = None
    notes: tuple[str, ...] = ()
    seconds: float | None = None  # how long the program had run
    exit_status: int | None = None  # of a watched program that ended by itself, as a shell gives it
    signal: str | None = None  # what ended it, such as SIGINT or a Windows exception, if it did not exit
    killed: bool = False  # by `watch --kill`
    stderr: tuple[str, ...] = ()  # the last lines of a watched program that failed


class Result(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    version: str = VERSION
    run: str
    command: str = "case"
    status: Status = "finished"
    reason: str = ""  # why it stopped, if it did not finish
    machine: Machine = msgspec.field(default_factory=Machine)
    warnings: tuple[str, ...] = ()
    timeout: float | None = None
    probes: Counts = Counts()
    isolation: Isolation = Isolation()
    seconds: float = 0.0
    cases: tuple[CaseResult, ...] = ()
    together: CaseResult | None = None  # the result of running a scan's cases in order in one process
    findings: tuple[Finding, ...] = ()
    trace: Trace | None = None
    fix: Fix | None = None
    known_issues: tuple[KnownIssue, ...] = ()

    @property
    def verdict(self) -> Verdict | None:
        """The run's overall verdict: that of its first failure.

        With no failure it is None if the run is unfinished, "pass" if any case passed, or else why nothing could
        run.
        """
        # The cases of a trace are replays, whose passes say nothing of the program.
        own = [self.trace.verdict] if self.trace else [case.verdict for case in self.cases]
        verdicts = [*(finding.verdict for finding in self.findings), *own]
        failure = next((verdict for verdict in verdicts if verdict in FAILURES), None)
        if failure or self.status != "finished":
            return failure
        return "pass" if "pass" in verdicts else next(iter(verdicts), None)

    @property
    def exit_code(self) -> int:
        if self.fix and self.status in ("finished", "budget"):
            return 0 if self.fix.works else 1
        if self.trace and self.trace.exit_status is not None:
            return self.trace.exit_status
        return _exit_code(self.status, [self.verdict])


class Target(msgspec.Struct, frozen=True):
    name: str
    result: Result
    skipped: bool = False  # the bisection did not need to run it
    shows_the_failure: bool = False  # it shows the failure that is being bisected, and not another


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    version: str = VERSION
    run: str
    status: Status = "finished"
    reason: str = ""
    targets: tuple[Target, ...]
    first_bad: str | None = None  # None unless the stack before it is known to be good
    first_bad_range: tuple[str, ...] = ()  # the stacks that may be the first bad one

    @property
    def first_bad_result(self) -> Result | None:
        """The result of the first stack that is known to be bad, or None."""
        bad = (target for target in self.targets if target.shows_the_failure or target.name == self.first_bad)
        return next((target.result for target in bad), None)

    @property
    def verdict(self) -> Verdict | None:
        results = [*filter(None, [self.first_bad_result]), *(target.result for target in self.targets)]
        failure = next((result.verdict for result in results if result.verdict in FAILURES), None)
        return failure or ("pass" if self.exit_code == 0 else None)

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
    return msgspec.json.format(msgspec.json.encode(_with_verdicts(value))).decode()


def _with_verdicts(value: object) -> object:
    """Return the value with `verdict` and `exit_code` added to each result.

    They are derived, so are never read back.
    """
    if isinstance(value, Target):
        return asdict(value) | {"result": _with_verdicts(value.result)}
    if not isinstance(value, Result | Comparison):
        return value
    targets = {"targets": list(map(_with_verdicts, value.targets))} if isinstance(value, Comparison) else {}
    return {
        "schema": value.schema,
        "verdict": value.verdict,
        "exit_code": value.exit_code,
        **asdict(value),
        **targets,
    }
