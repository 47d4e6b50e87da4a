"""A result as a person sees it: one screen, which ends with the next thing to do."""

from collections.abc import Sequence

from tabulate import tabulate

from hangbisect.codegen.kinds import describe
from hangbisect.model.results import Comparison, Finding, Result, Trace
from hangbisect.report import fix_result, formatting, traced
from hangbisect.report.machine_facts import environment_name, facts
from hangbisect.report.next_step import next_steps, why_stopped

_MOST_CASES = 14
_MOST_FINDINGS = 2
_MOST_ROWS = 6
_MOST_LAST_OPS = 3
_LONGEST_TEXT = 240


def render(result: Result | Comparison) -> str:
    """Return the text that a command prints at its end."""
    blocks = _comparison(result) if isinstance(result, Comparison) else _result(result)
    return formatting.printable(
        "\n\n".join(filter(None, [*blocks, why_stopped(result), _labelled(next_steps(result))]))
    )


def table(headers: Sequence[str], rows: Sequence[Sequence[str]], align: Sequence[str] | None = None) -> str:
    text = tabulate(rows, headers, "plain", disable_numparse=True, colalign=align) if rows else ""
    return "\n".join(map(str.rstrip, text.splitlines()))


def _cut_table(
    headers: Sequence[str], rows: Sequence[Sequence[str]], most: int, align: Sequence[str] | None = None
) -> str:
    return table(headers, rows[:most], align) + (
        f"\nand {len(rows) - most} more, in report.md" if len(rows) > most else ""
    )


def _labelled(lines: Sequence[tuple[str, str]]) -> str:
    """Lay out labelled lines in two columns. Lines that follow each other with one label show it once."""
    return table(
        (), [("" if n and name == lines[n - 1][0] else name, text) for n, (name, text) in enumerate(lines)]
    )


def _shortened(lines: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name, text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…") for name, text in lines]


def _result(result: Result) -> list[str]:
    blocks = []
    if result.command == "doctor":
        blocks += [_labelled(facts(result.machine)), *(f"Warning: {text}." for text in result.warnings)]
    if result.fix:
        blocks += fix_result.terminal_blocks(result.fix, result.trace, _trace(result.trace) if result.trace else [])
        if result.fix.works:
            return blocks
    elif result.trace:
        blocks += _trace(result.trace)
    elif any(row.verdict for row in result.cases) and (result.command != "case" or not result.findings):
        blocks += _cases(result)
    replayed = [finding for finding in result.findings if finding.repro and not result.fix]
    for finding in replayed[:_MOST_FINDINGS]:
        blocks += _finding(finding, result)
    if len(replayed) > _MOST_FINDINGS:
        blocks.append(f"And {len(replayed) - _MOST_FINDINGS} more findings, in report.md.")
    blocks += [note for finding in result.findings if not finding.repro for note in finding.notes]
    if result.probes.total and (replayed or not result.trace):
        blocks.append(_totals(result))
    return blocks


def _cases(result: Result) -> list[str]:
    headers, rows = formatting.cases(result)
    if len(rows) > _MOST_CASES:
        rows = [row for row in rows if row[1] != "pass"]
    blocks = [] if result.command == "doctor" else [f"On {environment_name(result.machine)}"]
    blocks.append(_cut_table(headers, rows, _MOST_CASES, ("left", "left", "right", "right", "left")))
    first_calls = any(row.op_seconds and not row.case.params.get("warmup") for row in result.cases)
    if first_calls and rows and result.machine.device != "cpu":
        blocks.append("A time includes loading the op's kernels, unless its case has a warm-up (--warmup N).")
    return [*blocks, formatting.shared_process_note(result)]


def _trace(trace: Trace) -> list[str]:
    lines = traced.details(trace)
    if trace.verdict in ("error", "crash") and not trace.suspect:
        lines += [("Last ops", traced.op_line(op)) for op in trace.last_ops[-_MOST_LAST_OPS:]]
    if trace.shapes and trace.verdict == "pass":
        lines.append(("Shape list", f"{trace.shapes}   ({trace.distinct_cases} distinct cases)"))
    is_stuck = trace.stall and trace.verdict in ("hang", None) and not trace.suspect
    has_ranks = trace.ranks and trace.verdict != "pass"
    return [
        f"{(trace.verdict or 'stopped').upper()}  {traced.headline(trace)}",
        _labelled(_shortened(lines)),
        _cut_table(*traced.ranks(trace), 2 * _MOST_ROWS) if has_ranks else "",
        _cut_table(*traced.threads(trace.stall), _MOST_ROWS) if trace.stall and is_stuck and not has_ranks else "",
    ]


def _finding(finding: Finding, result: Result) -> list[str]:
    subject = f"{describe(finding.start)} on {environment_name(result.machine)}"
    lines = _shortened(formatting.statements(finding))
    if finding.kernel_log and finding.kernel_log.lines:
        lines += [("Kernel", line) for line in finding.kernel_log.lines[:3]]
    lines.append(("Repro", f"{finding.repro}   ({formatting.certainty(finding)})"))
    return [
        f"{finding.verdict.upper()}  {subject}: {formatting.what_happened(finding)}",
        _cut_table(*formatting.sizes(finding), 2 * _MOST_ROWS, ("left", "right", "right", "left")),
        _labelled(lines),
    ]


def _totals(result: Result) -> str:
    probes = formatting.counted(result.probes.total, "probe")
    totals = f"{probes}, {result.probes.failing} failing, {result.seconds:.0f} s"
    if result.command not in ("scan", "doctor"):
        return totals
    return f"{totals}\n{sum(row.verdict == 'pass' for row in result.cases)} of {len(result.cases)} passed"


def _comparison(comparison: Comparison) -> list[str]:
    blocks = [table(*formatting.environments(comparison)), formatting.first_bad(comparison)]
    if bad := comparison.first_bad_result:
        blocks += _trace(bad.trace) if bad.trace else []
        blocks += [
            block for finding in bad.findings[:_MOST_FINDINGS] if finding.repro for block in _finding(finding, bad)
        ]
    return blocks
