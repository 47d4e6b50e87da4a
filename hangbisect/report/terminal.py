"""A result as a person sees it: one screen with the verdict, the cause, the remedy and the next command."""

from pathlib import Path

from hangbisect.codegen.kinds import describe
from hangbisect.model.outcome import FAILURES
from hangbisect.model.results import Comparison, Finding, Fix, Result, Trace
from hangbisect.report import findings, fix_result, formatting, live, screen, traced
from hangbisect.report.formatting import Lines
from hangbisect.report.machine_facts import environment_name, facts
from hangbisect.report.next_step import next_step
from hangbisect.report.screen import Block
from hangbisect.report.summary import first_replayed

_MOST_LAST_OPS = 3
_LEAST_LINES = 3


def render(found: Result | Comparison) -> str:
    """Return the text that a command prints at its end. Only `doctor` prints more: the facts, above its screen."""
    blocks = _comparison(found) if isinstance(found, Comparison) else _result(found)
    step = next_step(found)
    ending = [screen.wrapped(step.advice), *([f"  {step.command}"] if step.command else [])] if step else []
    text = screen.fitted([*blocks, _files(found), Block(ending, least=len(ending))])
    if isinstance(found, Result) and found.command == "doctor":
        known = screen.table_text((), [*facts(found.machine), *(("Warning", f"{w}.") for w in found.warnings)])
        text = f"{known}\n\n{text}"
    return formatting.printable(text)


def _result(result: Result) -> list[Block]:
    if result.fix and result.trace:
        return _fix(result.fix, result.trace, result)
    if result.trace:
        return _program(result.trace, result)
    first = first_replayed(result)
    if first is None:
        return _cases(result)
    subject = f"{describe(first.start)} on {environment_name(result.machine)}"
    return [
        screen.headline(first.verdict.upper(), f"{subject}: {findings.what_happened(first)}"),
        _labelled(_finding(first, result), result),
        _table_of_cases(result) if result.command != "case" else Block([]),
        screen.paragraphs([formatting.spares_note(result)]),
    ]


def _labelled(lines: Lines, result: Result) -> Block:
    return screen.labelled(formatting.notes_last([*lines, *formatting.known_issues(result)]), _LEAST_LINES)


def _finding(finding: Finding, result: Result) -> Lines:
    others = sum(bool(other.repro) for other in result.findings) - 1
    return [
        *([("Smallest", describe(finding.smallest))] if finding.smallest != finding.start else []),
        *findings.main_lines(finding, traced.place_of(finding, result)),
        *([("Also", f"{formatting.counted(others, 'other failure')}, in the report")] if others else []),
    ]


def _cases(result: Result) -> list[Block]:
    if not any(row.verdict for row in result.cases):
        return [_labelled([], result)]
    first_calls = any(row.op_seconds and not row.case.params.get("warmup") for row in result.cases)
    loading = "A time includes loading the op's kernels, unless its case has a warm-up (--warmup N)."
    said = f"{formatting.passed(result)} on {environment_name(result.machine)}"
    return [
        screen.headline((result.verdict or "stopped").upper(), said),
        _table_of_cases(result),
        screen.paragraphs(
            [
                formatting.shared_process_note(result),
                formatting.spares_note(result),
                loading if first_calls and result.machine.device != "cpu" else "",
            ]
        ),
        _labelled([], result),
    ]


def _table_of_cases(result: Result) -> Block:
    headers, rows = formatting.cases(result)
    rows.sort(key=lambda row: (row[1].rstrip("?") not in FAILURES, row[1] == "pass"))
    return screen.table(headers, rows, ("left", "left", "right", "right", "left"))


def _program(trace: Trace, result: Result) -> list[Block]:
    lines = _unless_said(traced.details(trace), traced.headline(trace))
    if trace.verdict in ("error", "crash") and not trace.suspect:
        lines += [("Last ops", traced.op_line(op)) for op in trace.last_ops[-_MOST_LAST_OPS:]]
    if trace.distinct_cases and trace.verdict == "pass":
        lines.append(("Shape list", f"{trace.shapes} ({trace.distinct_cases} distinct cases)"))
    if replayed := first_replayed(result):
        lines += _finding(replayed, result)
    lines += [("Note", note) for finding in result.findings if not finding.repro for note in finding.notes]
    return [
        screen.headline(live.word(trace) or (trace.verdict or "stopped").upper(), traced.headline(trace)),
        screen.table(*traced.ranks_or_threads(trace)),
        _labelled(lines, result),
    ]


def _unless_said(lines: Lines, headline: str) -> Lines:
    return [(label, text) for label, text in lines if label not in ("In op", "Called at") or text not in headline]


def _fix(fix: Fix, trace: Trace, result: Result) -> list[Block]:
    """Return the screen of `fix`. Its trace is that of the last run that failed, or else of the first."""
    lines = fix_result.lines(fix)
    if trace.verdict != "pass":
        is_named = not trace.suspect or trace.suspect.call in traced.headline(trace)
        where = [("In op", traced.op_line(trace.suspect))] if trace.suspect and not is_named else []
        failure = f"{trace.verdict or 'stopped'}: {traced.headline(trace)}"
        lines = [("It was" if fix.works else "Failure", failure), *where, *lines]
    if fix.works and trace.checked:
        lines += traced.check_lines(trace.checked)
    if not fix.works or trace.verdict == "pass":
        lines += [("Note", note) for note in trace.notes]
    table = Block([]) if fix.works else screen.table(*traced.ranks_or_threads(trace))
    return [screen.headline(*fix_result.headline(fix)), _labelled(lines, result), table]


def _comparison(comparison: Comparison) -> list[Block]:
    bad = comparison.first_bad_result
    of_the_bad = _result(bad) if bad else []
    table = screen.table(*formatting.environments(comparison))
    return [
        table,
        screen.paragraphs([formatting.first_bad(comparison)]),
        *of_the_bad[: 2 if bad and not bad.trace else 3],
    ]


def _files(found: Result | Comparison) -> Block:
    """Return the lines that name the repro and the report, and say how long the run took."""
    result = found.first_bad_result if isinstance(found, Comparison) else found
    lines = []
    if result and not result.fix:
        repros = [(f.short_repro or f.repro, findings.certainty(f)) for f in result.findings if f.repro]
        lines += [("Repro", f"{path} ({certainty})") for path, certainty in repros[:1]]
    if found.verdict != "pass" or (result and result.fix and result.fix.changes):
        lines.append(("Report", str(Path(found.run) / "report.md")))
    if isinstance(found, Result) and found.probes.total and (found.cases or found.fix):
        probes = f"{formatting.counted(found.probes.total, 'probe')}, {found.probes.failing} failing"
        passed = f"; {formatting.passed(found)}" if found.findings and found.command in ("scan", "doctor") else ""
        lines.append(("Took", f"{found.seconds:.0f} s, {probes}{passed}"))
    return screen.labelled(lines, len(lines))
