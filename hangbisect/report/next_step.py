"""How a result ends: why the run stopped, if it did, and the next thing to do."""

import shlex
from pathlib import Path

from hangbisect.codegen.kinds import kind_of
from hangbisect.model.messages import is_gpu_error
from hangbisect.model.outcome import FAILURES
from hangbisect.model.results import Comparison, Fix, Result, Trace
from hangbisect.report.traced import is_for_a_vendor, may_be_a_bad_index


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
    if result.fix and result.trace:
        return _after_a_fix(result.fix, result.trace, report)
    steps = [("Work around it", _under(f.workaround, result.trace)) for f in result.findings if f.workaround]
    is_over_slow_after = any(row.verdict == "slow" and row.phase is None for row in result.cases)
    if result.verdict == "slow" and not is_over_slow_after:
        return [*steps, ("Next", "run it again with a larger --timeout")]
    if result.verdict in FAILURES and is_for_a_vendor(result):
        if result.trace and not steps:
            steps = [("Get it running", _again("fix", result.trace))]
        doubt = "unless the mistake is the program's own, " if _may_be_a_mistake(result) else ""
        return [*steps, ("Report it", f"{doubt}paste {report} into the issue form")]
    advice = _advice(result, report)
    return steps or ([("Next", advice)] if advice else [])


def _may_be_a_mistake(result: Result) -> bool:
    """Return whether the user's code raised only errors that do not name the GPU, as a wrong call does too."""
    runs_users_code = result.trace or any(not kind_of(row.case).uses_device for row in result.cases)
    errors = [finding.message for finding in result.findings if finding.verdict == "error"]
    return bool(runs_users_code and errors) and not any(map(is_gpu_error, errors))


def _again(command: str, trace: Trace, *more: str) -> str:
    return shlex.join(["hangbisect", command, *more, *trace.options, "--", *trace.program])


def _under(workaround: str, trace: Trace | None) -> str:
    program = trace.program if trace else ("python", "app.py")
    python = program[0] if Path(program[0]).name.startswith("python") else "python"
    return f"{shlex.quote(python)} {_as_argument(workaround)} -- {shlex.join(program)}"


def _after_a_fix(fix: Fix, trace: Trace, report: str) -> list[tuple[str, str]]:
    if not fix.works:
        return [("Next", f"read {report}")]
    run_it = ("Run it with", fix.command or "")
    return [("To report it", _again("trace", trace)), run_it] if fix.changes else [run_it]


def _advice(result: Result, report: str) -> str | None:
    """Return the next step for a result that has nothing to tell a vendor."""
    trace = result.trace
    if cures := [cure for finding in result.findings for cure in finding.cures]:
        return f"try it with {cures[0]}"
    if trace is None:
        passed = result.verdict == "pass"
        return "if a program of yours fails here: hangbisect trace -- python app.py" if passed else None
    if trace.verdict == "pass":
        return None if trace.checked else f"if its results are wrong: {_again('trace', trace, '--check')}"
    if may_be_a_bad_index(result) and "--save-inputs" not in trace.options:
        return f"to see whether an index is out of range: {_again('trace', trace, '--save-inputs')}"
    if trace.verdict == "overflow":
        return f"run that layer in a wider dtype, or: {_again('fix', trace)}"
    if trace.verdict == "hang" and trace.stall:
        return f"look at that line; {report} has every stack. `hangbisect fix` tries flags on the program"
    return f"look at the program; {report} has the details"
