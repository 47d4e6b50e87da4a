"""Finds the known issues that a result matches, by its machine and its failures' messages, stacks and logs."""

from collections.abc import Iterable, Iterator, Sequence

from hangbisect.model import known_issues
from hangbisect.model.known_issues import FailureKind, KnownIssue
from hangbisect.model.outcome import Verdict
from hangbisect.model.results import Result
from hangbisect.under_test.common.protocol import KernelLog, ProcessStacks

_KINDS: dict[Verdict | None, FailureKind] = {
    "hang": "hang",
    "slow": "hang",
    "crash": "error",
    "error": "error",
    "wrong": "wrong",
}
_LOOK_AT_THE_MACHINE = ("doctor", "attach")


def likely_issues(result: Result, clues: Iterable[str] = ()) -> tuple[KnownIssue, ...]:
    """Return the known issues that the result matches. If nothing failed, only `doctor` and `attach` get any."""
    verdicts = [result.verdict, *(finding.verdict for finding in result.findings)]
    kinds: list[FailureKind | None] = list(dict.fromkeys(_KINDS[one] for one in verdicts if one in _KINDS))
    if not kinds and result.command not in _LOOK_AT_THE_MACHINE and result.status != "wedged":
        return ()
    gpu = result.trace.stall.gpu if result.trace and result.trace.stall else None
    text = list(dict.fromkeys([*_texts(result), *clues]))
    found = {
        issue.url: issue
        for kind in kinds or [None]
        for issue in known_issues.matching(result.machine, text, failure=kind, gpu=gpu)
    }
    return tuple(found.values())


def _texts(result: Result) -> Iterator[str]:
    yield result.reason
    yield from (row.message for row in result.cases)
    for finding in result.findings:
        yield from (finding.message, finding.stack, *_evidence(finding.kernel_log, finding.processes))
    if trace := result.trace:
        yield from (trace.message, *trace.notes, *trace.stderr, *(op.error or "" for op in trace.caught))
        yield from _evidence(trace.kernel_log, trace.stall.processes if trace.stall else ())


def _evidence(log: KernelLog | None, processes: Sequence[ProcessStacks]) -> Iterator[str]:
    yield from log.lines if log else ()
    yield from (frame for process in processes for thread in process.threads for frame in thread.native)
