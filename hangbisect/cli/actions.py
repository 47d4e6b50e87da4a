"""What each command does: one call, its result shown, and an exit code."""

import signal
from pathlib import Path

from hangbisect.cli import declarations
from hangbisect.cli.display import Display, print_out
from hangbisect.cli.option_values import environments_of, given_settings, job_of
from hangbisect.cli.options import Values
from hangbisect.cli.parser import parser
from hangbisect.codegen.kinds import describe
from hangbisect.commands import jobs, requests
from hangbisect.model.errors import UsageError
from hangbisect.model.results import SCHEMA, Result, to_json
from hangbisect.model.settings import Job
from hangbisect.report import formatting, screen
from hangbisect.store import result_files


def perform(command: str, values: Values) -> int:
    try:
        return {"versions": _versions, "resume": _resume, "report": _report}.get(command, _start)(command, values)
    except UsageError as error:
        Display({}).note(f"Error: {error}")
        return 2


def _start(command: str, values: Values) -> int:
    with Display(values) as display:
        job = job_of(command, values, display.observer)
        if values.get("list"):
            print_out(to_json({"schema": SCHEMA, "cases": job.entries}) if values["json"] else _listing(job))
            return 0
        found = jobs.start(job, display.observer)
        code = display.finish(found)
    if isinstance(found, Result) and found.trace and found.trace.signal == "SIGINT":
        # A shell leaves its loop or script only if its command died of the signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return code


def _listing(job: Job) -> str:
    return formatting.printable(
        screen.table_text(("name", "case"), [(e.name, describe(e.case)) for e in job.entries])
    )


def _versions(_: str, values: Values) -> int:
    read = parser(declarations.COMPARABLE, lambda *parsed: parsed, add_completion=False)
    parsed = read(values["command"], prog_name="hangbisect versions --", standalone_mode=False)
    if not isinstance(parsed, tuple):  # it was --help
        return 0
    command, inner = parsed
    if inner.get("list"):
        raise UsageError("--list runs nothing, so it has no use under versions")
    inner |= {name: values[name] for name in ("out", "json", "junit", "form", "plot") if values[name]}
    with Display(inner) as display:
        job = job_of(command, inner, display.observer)
        job = requests.versions_job(job, environments_of(values), test_all=bool(values["all"]))
        return display.finish(jobs.start(job, display.observer))


def _resume(_: str, values: Values) -> int:
    path, retry_last = Path(values["run"]), bool(values["retry_last"])
    with Display(values) as display:
        return display.finish(
            jobs.resume(path, display.observer, retry_last=retry_last, changes=given_settings(values))
        )


def _report(_: str, values: Values) -> int:
    path = Path(values["run"])
    with Display(values) as display:
        result = result_files.read_result(path)
        text = result_files.write_report(path, result, values["form"] or "rocm")
        display.write_extras(path, result)
    print_out(to_json(result) if values["json"] else text.rstrip())
    return 0
