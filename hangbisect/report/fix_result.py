"""What the terminal and the bug report say of the result of `fix`."""

from collections.abc import Sequence

from hangbisect.model.results import Fix, FixState, Trace
from hangbisect.report.traced import check_lines

_HEADLINES: dict[FixState, str] = {
    "fixed": "FIXED  after {runs}",
    "works": "WORKS  after {runs}, but that is not confirmed",
    "passes": "PASS  the program ran to its end, and needed nothing",
    "unverified": "NOT VERIFIED  after {runs}",
    "intermittent": "INTERMITTENT  after {runs}",
    "fails": "NOT FIXED  after {runs}",
}
_MOST_TRIED = 8


def terminal_blocks(fix: Fix, trace: Trace | None, trace_blocks: Sequence[str]) -> list[str]:
    """Return the paragraphs that open the terminal's result. `trace_blocks` show `trace` as that command does."""
    headline = _HEADLINES[fix.state or ("works" if fix.works else "fails")].format(
        runs=f"{fix.runs} run{'' if fix.runs == 1 else 's'} of the program"
    )
    blocks = [headline, "\n".join(fix.changes), "\n".join(filter(None, [_evidence(fix), *fix.notes]))]
    if fix.works:
        checked = check_lines(trace.checked) if trace and trace.checked else []
        return [*blocks, "\n".join(f"{label}: {text}" for label, text in checked)]
    more = f", and {len(fix.tried) - _MOST_TRIED} more in report.md" if len(fix.tried) > _MOST_TRIED else ""
    return [*blocks, *trace_blocks, f"Tried: {', '.join(fix.tried[:_MOST_TRIED])}{more}" if fix.tried else ""]


def report_lines(fix: Fix) -> list[tuple[str, str]]:
    """Return the labelled lines that follow the program's failure in the bug report."""
    lines = [
        *(("Works with" if fix.works else "Applied", change) for change in fix.changes),
        ("Evidence", _evidence(fix)),
        ("No help", ", ".join(fix.tried)),
        *(("Note", note) for note in fix.notes),
    ]
    return [(label, text) for label, text in lines if text]


def _evidence(fix: Fix) -> str:
    without, with_it = fix.evidence.without, fix.evidence.with_it
    if not with_it.runs:
        return ""
    if not fix.works:
        return (
            f"With no change, {without.failures} of {without.runs} runs failed; "
            f"with a remedy, {with_it.failures} of {with_it.runs}."
        )
    untraced = " The last run was not traced." if fix.confirmed else ""
    return (
        f"Without it, {without.failures} of {without.runs} runs failed; "
        f"with it, {with_it.failures} of {with_it.runs}.{untraced}"
    )
