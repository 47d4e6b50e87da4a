"""What the terminal and the bug report say of the result of `fix`."""

from collections.abc import Sequence

from hangbisect.model.outcome import FAILURES
from hangbisect.model.results import Fix, Trace


def terminal_blocks(fix: Fix, trace: Trace | None, trace_blocks: Sequence[str]) -> list[str]:
    """Return the paragraphs that open the terminal's result. `trace_blocks` show `trace` as that command does."""
    runs = f"{fix.runs} run{'' if fix.runs == 1 else 's'} of the program"
    if not fix.works:
        tried = [f"Tried: {change}" for change in fix.changes]
        return ["\n".join([f"NOT FIXED  after {runs}", *tried]), *trace_blocks]
    if fix.changes:
        return [f"FIXED  it works, after {runs}", "\n".join(fix.changes)]
    if trace and trace.verdict in FAILURES:
        return ["PASS  the program ran to its end with no change, but had failed before:", *trace_blocks]
    return ["PASS  the program ran to its end under trace, and needed nothing"]


def report_lines(fix: Fix) -> list[tuple[str, str]]:
    """Return the labelled lines that follow the program's failure in the bug report."""
    return [("Works" if fix.works else "Tried", change) for change in fix.changes]
