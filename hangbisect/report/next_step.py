"""How a result ends: why the run stopped, if it did, and the next thing to do."""

from pathlib import Path
from typing import NamedTuple

from hangbisect.codegen.kinds import kind_of
from hangbisect.model.messages import is_gpu_error
from hangbisect.model.outcome import FAILURES
from hangbisect.model.results import Comparison, Fix, Result, Trace
from hangbisect.report import live
from hangbisect.report.traced import is_for_a_vendor, may_be_a_bad_index
from hangbisect.under_test.os import shell


class Step(NamedTuple):
    advice: str
    command: str | None = None


def resume_command(run: str) -> str:
    return _on_a_run("resume", run)


def _on_a_run(command: str, run: str, *options: str) -> str:
    return shell.join([*shell.words_for("hangbisect"), command, _as_argument(run), *options])


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def why_stopped(result: Result | Comparison) -> str:
    """Say why the run did not finish, and how to continue it. Empty if it finished."""
    step = _after_a_stop(result)
    return " ".join(filter(None, step)) if step else ""


def _after_a_stop(result: Result | Comparison) -> Step | None:
    if result.status == "finished":
        return None
    if isinstance(result, Result) and result.command in live.COMMANDS:
        return Step(f"Nothing could be read: {result.reason}" if result.status == "untestable" else "Stopped.")
    if result.status == "untestable":
        return Step(f"Nothing could be tested: {result.reason}")
    more = " (with a larger --max-hangs or --max-time)" if result.status == "budget" else ""
    wedged = "the device is wedged: " if result.status == "wedged" else ""
    return Step(f"Stopped: {wedged}{result.reason}. To go on{more}:", resume_command(result.run))


def next_step(found: Result | Comparison) -> Step | None:
    """Return the one thing to do next, if there is one."""
    result = found.first_bad_result if isinstance(found, Comparison) else found
    if result and result.fix and result.fix.works and found.status == "budget":
        return Step("Run it with:", result.fix.command)
    if result is None or found.status not in ("finished", "untestable"):
        return _after_a_stop(found)
    if result.command in live.COMMANDS:
        return _after_a_look(result)
    if result.fix and result.trace:
        return _after_a_fix(result.fix, result)
    if workaround := next((finding.workaround for finding in result.findings if finding.workaround), None):
        return Step("To run your program with the workaround:", _under(workaround, result.trace))
    is_over_slow_after = any(row.verdict == "slow" and row.phase is None for row in result.cases)
    if result.verdict == "slow" and not is_over_slow_after:
        return Step("Run it again with a larger --timeout.")
    if result.verdict in FAILURES and is_for_a_vendor(result):
        if result.trace:
            return Step("To get it running:", _again("fix", result.trace))
        return _filing(result, found.run)
    return _advice(result) or _after_a_stop(found)


def _after_a_look(result: Result) -> Step | None:
    trace = result.trace
    if trace is None or trace.verdict not in FAILURES:
        return Step("Nothing was seen to be stuck.") if trace and result.command == "attach" else None
    if trace.shapes:
        when = "Now" if trace.killed or trace.exit_status is not None else "Once the GPU is free"
        step = Step(f"{when}, search that case:", _on_a_run("scan", trace.shapes, "--soak", "60"))
    elif is_for_a_vendor(result):
        step = _filing(result, result.run)
    else:
        step = Step("The report has the details:", _on_a_run("report", result.run))
    return step._replace(advice=f"{live.fate(result)} {step.advice}".strip())


def _filing(result: Result, run: str) -> Step:
    opening = "Unless the mistake is the program's own" if _may_be_a_mistake(result) else "To report it"
    is_for_rocm = result.machine.backend == "rocm" or (
        result.machine.backend != "cuda" and result.machine.vendor == "amd"
    )
    project, form = ("ROCm/TheRock", []) if is_for_rocm else ("pytorch/pytorch", ["--format", "pytorch"])
    advice = f"{opening}, paste what this prints at github.com/{project}/issues:"
    return Step(advice, _on_a_run("report", run, *form))


def _may_be_a_mistake(result: Result) -> bool:
    """Return whether the user's code failed as its own bugs would: with no word of the GPU, and in no known op."""
    runs_users_code = any(not kind_of(row.case).uses_device for row in result.cases)
    doubtful = [
        finding.message
        for finding in result.findings
        if runs_users_code or (result.trace and finding.verdict == "error")
    ]
    if result.trace and result.trace.verdict == "crash" and not result.trace.suspect:
        doubtful.append(result.trace.message)
    return bool(doubtful) and not any(map(is_gpu_error, doubtful))


def _again(command: str, trace: Trace, *more: str) -> str:
    return shell.join([*shell.words_for("hangbisect"), command, *more, *trace.options, "--", *trace.program])


def _under(workaround: str, trace: Trace | None) -> str:
    program = trace.program if trace else ("python", "app.py")
    python = program[:1] if Path(program[0]).name.startswith("python") else shell.words_for("python")
    return shell.join([*python, _as_argument(workaround), "--", *program])


def _after_a_fix(fix: Fix, result: Result) -> Step | None:
    if fix.works:
        return Step("Run it with:", fix.command)
    if fix.state == "intermittent":
        return Step(
            "To go on with more runs:", _on_a_run("resume", result.run, f"--max-runs={max(100, 2 * fix.runs)}")
        )
    if fix.state == "unverified" and fix.command:
        return Step("To try it yourself:", fix.command)
    trace = result.trace
    is_own_test = trace and trace.verdict == "error" and not trace.suspect and not is_gpu_error(trace.message)
    if trace and is_own_test and fix.tried and "--check" not in trace.options:
        return Step("If a wrong result is the cause, this looks for its op:", _again("fix", trace, "--check"))
    if fix.state != "unverified" and result.verdict in FAILURES and is_for_a_vendor(result):
        return _filing(result, result.run)
    return Step("The report has the details:", _on_a_run("report", result.run))


def _advice(result: Result) -> Step | None:
    """Return the next step for a result that has nothing to tell a vendor."""
    trace = result.trace
    if cures := [cure for finding in result.findings for cure in finding.cures]:
        return Step(f"Try it with {cures[0]}.")
    if trace is None:
        fix = _again("fix", Trace(program=("python", "app.py"), verdict=None))
        return Step("If a program of yours fails here:", fix) if result.verdict == "pass" else None
    if result.status == "untestable":
        return None
    if trace.verdict == "pass":
        check = Step("If its results are wrong:", _again("trace", trace, "--check"))
        return check if trace.distinct_cases and not trace.checked else None
    if may_be_a_bad_index(result) and "--save-inputs" not in trace.options:
        return Step("To see whether an index is out of range:", _again("trace", trace, "--save-inputs"))
    if trace.verdict == "overflow":
        return Step("Run that layer in a wider dtype, or have that done for you:", _again("fix", trace))
    if trace.verdict == "hang" and trace.stall:
        return Step("Look at that line. If it is not the program's mistake, try flags on it:", _again("fix", trace))
    return Step("Look at the program. The report has the details:", _on_a_run("report", result.run))
