"""A result as a person sees it."""

import shlex
from collections.abc import Sequence

from tabulate import tabulate

from hangbisect.report import words
from hangbisect.results import Comparison, Finding, Result
from hangbisect.scripts.kinds import describe


def render(result: Result | Comparison) -> str:
    blocks = _comparison(result) if isinstance(result, Comparison) else _result(result)
    return words.printable("\n\n".join(filter(None, [*blocks, ending(result)])))


def ending(result: Result | Comparison) -> str:
    """Why the run did not finish, and how to go on."""
    if result.status == "finished":
        return ""
    if result.status == "untestable":
        return f"Nothing could be tested: {result.reason}"
    more = " (with a larger --max-hangs or --max-time)" if result.status == "budget" else ""
    wedged = "the device is wedged: " if result.status == "wedged" else ""
    return f"Stopped: {wedged}{result.reason}.\nTo go on{more}: {resume_command(result.run)}"


def resume_command(run: str) -> str:
    return f"hangbisect resume {shlex.quote(f'./{run}' if run.startswith('-') else run)}"


def table(headers: Sequence[str], rows: Sequence[Sequence[str]], align: Sequence[str] | None = None) -> str:
    text = tabulate(rows, headers, "plain", disable_numparse=True, colalign=align) if rows else ""
    return "\n".join(map(str.rstrip, text.splitlines()))


def _labelled(lines: Sequence[tuple[str, str]]) -> str:
    """A label is written once for a run of lines that share it."""
    return table(
        (), [("" if n and name == lines[n - 1][0] else name, text) for n, (name, text) in enumerate(lines)]
    )


def _result(result: Result) -> list[str]:
    blocks = []
    if result.command == "doctor":
        blocks += [_labelled(words.facts(result.machine)), *(f"Warning: {text}." for text in result.warnings)]
    if result.trace:
        shapes = ("Shape list", f"{result.trace.shapes}   ({result.trace.distinct_cases} distinct cases)")
        blocks.append(_labelled([*words.traced(result.trace), shapes]))
    elif any(row.verdict for row in result.cases) and (result.command != "case" or not result.findings):
        if result.command != "doctor":
            blocks.append(f"On {words.stack_name(result.machine)}")
        blocks.append(table(*words.cases(result), ("left", "left", "right", "right", "left")))
        first_calls = any(row.op_seconds and not row.case.params.get("warmup") for row in result.cases)
        if first_calls and result.machine.device != "cpu":
            blocks.append("A time includes loading the op's kernels, unless its case has a warm-up (--warmup N).")
    for finding in result.findings:
        blocks += _finding(finding, result)
    if result.probes.total:
        blocks.append(_totals(result))
    return blocks


def _finding(finding: Finding, result: Result) -> list[str]:
    subject = f"{describe(finding.start)} on {words.stack_name(result.machine)}"
    lines = words.statements(finding)
    if finding.kernel_log and finding.kernel_log.lines:
        lines += [("Kernel", line) for line in finding.kernel_log.lines[:3]]
    if finding.repro:
        lines.append(("Repro", f"{finding.repro}   ({words.standing(finding)}; report.md is beside it)"))
    return [
        f"{finding.verdict.upper()}  {subject}: {words.what_happened(finding)}",
        table(*words.sizes(finding), ("left", "right", "right", "left")) if finding.repro else "",
        _labelled(lines),
    ]


def _totals(result: Result) -> str:
    total, failing = result.probes.total, result.probes.failing
    totals = f"{total} probe{'s' * (total != 1)}, {failing} failing, {result.seconds:.0f} s"
    if result.command not in ("scan", "doctor"):
        return totals
    return f"{totals}\n{sum(row.verdict == 'pass' for row in result.cases)} of {len(result.cases)} passed"


def _comparison(comparison: Comparison) -> list[str]:
    blocks = [table(*words.stacks(comparison))]
    bad = comparison.first_bad_result
    if bad:
        blocks.append(f"First bad: {comparison.first_bad}")
        blocks += [block for finding in bad.findings for block in _finding(finding, bad)]
    return blocks
