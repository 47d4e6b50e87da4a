"""What the terminal and the bug report both say of a result, as plain text and rows."""

import re
from collections.abc import Iterable, Sequence

from hangbisect.model.outcome import FAILURES, KernelLog
from hangbisect.model.results import CaseResult, Comparison, Result

Lines = list[tuple[str, str]]  # each text with its label
Table = tuple[list[str], list[list[str]]]

_STARTUP = {"import": "at import", "init": "at GPU start-up", "setup": "in the setup file", "exit": "at exit"}
# How to name each phase. The op's own phase, and that of the check, go without saying.
_IN_PHASE = {
    "op": "",
    "check": "",
    "alloc": ", while making its inputs",
    "sync": ", while waiting for the GPU",
    "backward": ", in the backward pass",
    "follow-up": ", in the op that follows",
}


def printable(text: str) -> str:
    """Replace the control characters by which a program's output could drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]", "?", text)


def counted(number: int, noun: str) -> str:
    """Return the number with its noun: "1 probe", "2 probes"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def where(phase: str | None) -> str:
    """Return a clause such as ", in the backward pass" that says in which phase a script failed."""
    if phase is None:
        return ""
    return (
        f", {_STARTUP[phase]} (phase {phase})" if phase in _STARTUP else _IN_PHASE.get(phase, f", in phase {phase}")
    )


def with_text(lines: Iterable[tuple[str, str | None]]) -> Lines:
    """Return the labelled lines, without those whose text is empty."""
    return [(label, text) for label, text in lines if text]


def used_columns(rows: Sequence[Sequence[str]]) -> list[int]:
    """Return the numbers of the columns that are not empty."""
    return [number for number, column in enumerate(zip(*rows, strict=True)) if any(column)]


def notes_last(lines: Lines) -> Lines:
    return sorted(lines, key=lambda line: line[0] == "Note")


def known_issues(result: Result) -> Lines:
    """Return a labelled line for each known issue.

    Its URL loses `https://`, which the report would have to break up.
    """
    return [("Known issue", f"(likely) {issue.line.replace('https://', '')}") for issue in result.known_issues]


def passed(result: Result) -> str:
    return f"{sum(row.verdict == 'pass' for row in result.cases)} of {len(result.cases)} passed"


def kernel_text(log: KernelLog | None) -> str:
    if log is None:
        return "The kernel's log was not read."
    if log.source is None:
        return f"The kernel's log could not be read ({log.problem})."
    lines = "\n".join(log.lines) or f"The GPU driver logged nothing ({log.source})."
    return f"{lines}\n({log.problem})" if log.problem else lines


def cases(result: Result) -> Table:
    rows = [*result.cases, *filter(None, [result.together])]
    return ["case", "verdict", "time", "rate", ""], [_case_row(row) for row in rows]


def shared_process_note(result: Result) -> str:
    """Say how many of the passes were in a shared process, where they prove less. Empty if none was."""
    shared = sum(row.verdict == "pass" and row.shared for row in result.cases)
    if not shared:
        return ""
    return (
        f"{counted(shared, 'case')} passed in a shared process (--reuse-process), which hides a failure that shows "
        "only in a process's first op. To test that, run it again without --reuse-process."
    )


def spares_note(result: Result) -> str:
    """Warn that a list's passes may owe something to spares, unless its cases have also passed together, alone."""
    has_passes = len(result.cases) > 1 and any(row.verdict == "pass" for row in result.cases)
    if not (has_passes and result.isolation.beside_spares) or (
        result.together and result.together.verdict == "pass"
    ):
        return ""
    return (
        "Cases ran beside spare processes, which hides a failure that needs the device to itself: see --no-spares."
    )


def _case_row(row: CaseResult) -> list[str]:
    seconds = row.op_seconds or row.seconds
    time = "" if not seconds else f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
    rate = f"{row.tflops:.3g} TFLOP/s" if row.tflops else f"{row.gb_per_s:.1f} GB/s" if row.gb_per_s else ""
    verdict = f"{row.verdict}?" if row.assumed and row.seconds is None else row.verdict or "not run"
    return [row.name, verdict, time, rate, f"{row.message[:120]}{where(row.phase)}"]


def environments(comparison: Comparison) -> Table:
    """Return a row for each environment of `versions`, with its torch, runtime and verdict."""
    rows = []
    for target in comparison.targets:
        result, machine = target.result, target.result.machine
        verdict = "skipped" if target.skipped else result.verdict or result.status
        failed = next((row for row in result.cases if row.verdict == verdict != "pass"), None)
        detail = f"{failed.message[:120]}{where(failed.phase)}" if failed else result.reason
        if verdict == "pass" and (untested := sum(row.verdict != "pass" for row in result.cases)):
            detail = f"{untested} of its {len(result.cases)} cases could not be tested"
        if result.trace and verdict not in ("pass", "untestable"):
            detail = result.trace.message[:120]
        if verdict in FAILURES and comparison.first_bad_range and not target.shows_the_failure:
            detail = f"another failure: {detail}"
        if verdict == "pass" and not detail and shared_process_note(result):
            detail = "in a shared process"
        rows.append([target.name, machine.torch or "", machine.runtime or "", verdict, detail])
    return ["environment", "torch", "runtime", "verdict", ""], rows


def first_bad(comparison: Comparison) -> str:
    """Say which environment is the first to fail, or that none does. Empty if neither is known."""
    *unknown, bad = comparison.first_bad_range or [comparison.first_bad or ""]
    doubt = f", or one of the environments before it that are not known to be good: {', '.join(unknown)}"
    if bad:
        newest = ". The newest environment passes." if comparison.targets[-1].result.verdict == "pass" else ""
        return f"First bad: {bad}{doubt if unknown else ''}{newest}"
    if comparison.verdict != "pass":
        return ""
    hint = " --all tests the skipped ones too." if any(target.skipped for target in comparison.targets) else ""
    return f"No environment that could be tested fails.{hint}"
