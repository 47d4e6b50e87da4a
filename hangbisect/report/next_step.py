"""How a result ends: why the run stopped, if it did, and the next thing to do."""

import shlex
from pathlib import Path

from hangbisect.outcome import FAILURES
from hangbisect.report.traced import is_for_a_vendor
from hangbisect.results import Comparison, Finding, Result, Trace


def resume_command(run: str) -> str:
    return f"hangbisect resume {_as_argument(run)}"


def _as_argument(path: str) -> str:
    return shlex.quote(f"./{path}" if path.startswith("-") else path)


def why_stopped(result: Result | Comparison) -> str:
    if result.status == "finished":
        return ""
    if result.status == "untestable":
        return f"Nothing could be tested: {result.reason}"
    more = " (with a larger --max-hangs or --max-time)" if result.status == "budget" else ""
    wedged = "the device is wedged: " if result.status == "wedged" else ""
    return f"Stopped: {wedged}{result.reason}.\nTo go on{more}: {resume_command(result.run)}"


def next_steps(found: Result | Comparison) -> list[tuple[str, str]]:
    result = found.first_bad_result if isinstance(found, Comparison) else found
    report = str(Path(found.run) / "report.md")
    if result is None or found.status not in ("finished", "untestable"):
        return []
    if result.fix:
        return _after_a_fix(result, report)
    program = shlex.join(result.trace.program) if result.trace else "python app.py"
    steps = [
        ("Work around it", _with_workaround(f, program, result.trace)) for f in result.findings if f.workaround
    ]
    if result.verdict in FAILURES and is_for_a_vendor(result):
        steps += [("Get it running", f"hangbisect fix -- {program}")] * bool(result.trace and not steps)
        return [*steps, ("Report it", f"paste {report} into the issue form")]
    return steps or _without_a_report(result, program, report)


def _with_workaround(finding: Finding, program: str, trace: Trace | None) -> str:
    python = trace.program[0] if trace and Path(trace.program[0]).name.startswith("python") else "python"
    return f"{shlex.quote(python)} {_as_argument(finding.workaround or '')} -- {program}"


def _after_a_fix(result: Result, report: str) -> list[tuple[str, str]]:
    assert result.fix and result.trace
    if not result.fix.works:
        return [("Next", f"read {report}")]
    search = [("To report it", f"hangbisect trace -- {shlex.join(result.trace.program)}")] * bool(
        result.fix.changes
    )
    return [*search, ("Run it with", result.fix.command or "")]


def _without_a_report(result: Result, program: str, report: str) -> list[tuple[str, str]]:
    trace = result.trace
    cures = [cure for finding in result.findings for cure in finding.cures]
    if cures:
        return [("Next", f"try it with {cures[0]}")]
    if trace is None:
        hint = "if a program of yours fails here: hangbisect trace -- python app.py"
        return [("Next", hint)] if result.verdict == "pass" else []
    if trace.verdict == "pass":
        return [("Next", "if its results are wrong: " + f"hangbisect trace --check -- {program}")] * (
            trace.checked is None
        )
    if trace.verdict == "overflow":
        return [("Next", f"run that layer in a wider dtype, or: hangbisect fix --check -- {program}")]
    if trace.verdict == "hang" and trace.stall:
        return [
            (
                "Next",
                f"look at that line; {report} has every stack. `hangbisect fix` tries flags on the program",
            )
        ]
    return [("Next", f"look at the program; {report} has the details")]
