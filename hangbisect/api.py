"""The Python API. Each function does what its command does, and returns the values that `--json` prints.

Bad input raises `UsageError`. Ctrl-C saves the run and then raises KeyboardInterrupt. Anything else that
ends a run early is the result's `status`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from hangbisect.commands import jobs, requests
from hangbisect.commands.requests import Dims
from hangbisect.model.case import Case, Change
from hangbisect.model.errors import UsageError
from hangbisect.model.machine import Machine
from hangbisect.model.observer import Observer, Progress
from hangbisect.model.results import CaseResult, Comparison, Finding, Fix, Result, Stall, Target, Trace, to_json
from hangbisect.model.settings import Environment, Job, Settings
from hangbisect.ops.catalogue import build
from hangbisect.report.junit import junit_xml
from hangbisect.report.markdown import Form
from hangbisect.store import result_files

__all__ = [
    "Case",
    "CaseResult",
    "Change",
    "Comparison",
    "Environment",
    "Finding",
    "Fix",
    "Machine",
    "Observer",
    "Progress",
    "Result",
    "Settings",
    "Stack",
    "Stall",
    "Target",
    "Trace",
    "UsageError",
    "attach",
    "bisect",
    "bisect_command",
    "bisect_function",
    "doctor",
    "fix_program",
    "junit_xml",
    "load_result",
    "make_case",
    "resume",
    "scan",
    "to_json",
    "trace_program",
    "versions",
    "watch",
    "write_report",
]

Stack = Environment  # the name that it was released under

_Found = TypeVar("_Found", bound=Result | Comparison)
_DEFAULTS = Settings()
_SILENT = Observer()


def make_case(op: str, shape: str | int | Sequence[int], **options: str | int | bool) -> Case:
    """Return a case as its command would make it: `make_case("linear", "3840x2560", dtype="fp16", tokens=77)`."""
    return build(op, shape, options)


def bisect(case: Case, settings: Settings = _DEFAULTS, *, observer: Observer = _SILENT) -> Result:
    """Run one case and, if it fails, find the smallest that fails the same way, and its cures."""
    return _start(requests.case_job(case, settings), observer, Result)


def bisect_command(
    command: Sequence[str],
    settings: Settings = _DEFAULTS,
    *,
    dims: Dims | None = None,
    choices: Mapping[str, Sequence[str]] | None = None,
    observer: Observer = _SILENT,
) -> Result:
    """`hangbisect run`: run a command and, if it fails, find the smallest dims and choices with which it does.

    A dim is a size or (minimum, size), and `{name}` in the command is replaced by its value.
    """
    return _start(requests.command_job(command, dims or {}, choices or {}, settings), observer, Result)


def bisect_function(
    function: Callable[..., object],
    settings: Settings = _DEFAULTS,
    *,
    dims: Dims | None = None,
    choices: Mapping[str, Sequence[Any]] | None = None,
    observer: Observer = _SILENT,
) -> Result:
    """Run a function, lambda or closure and, if it fails, find the smallest dims and choices with which it does.

    Each call has a fresh process, and gets dims and choices by keyword. It passes if it returns. It must make its
    own GPU tensors: one that it closes over would start the GPU in the calling process.
    """
    return _start(requests.function_job(function, dims or {}, choices or {}, settings), observer, Result)


def scan(
    source: str | os.PathLike[str],
    settings: Settings = _DEFAULTS,
    *,
    dtype: str | None = None,
    tokens: int | None = None,
    repeat: int | None = None,
    warmup: int | None = None,
    inputs: str | None = None,
    backward: bool | None = None,
    observer: Observer = _SILENT,
) -> Result:
    """Run every case of a file or a shipped list. The keywords replace what its cases say."""
    sizes = {"tokens": tokens, "repeat": repeat, "warmup": warmup}
    overrides = {"dtype": dtype, "inputs": inputs, "backward": backward, **sizes}
    return _start(requests.scan_job(os.fspath(source), overrides, settings, observer), observer, Result)


def doctor(settings: Settings = _DEFAULTS, *, observer: Observer = _SILENT) -> Result:
    """Collect the machine's facts, and run a series of smoke tests from the simplest up."""
    return _start(requests.doctor_job(settings), observer, Result)


def trace_program(
    program: Sequence[str], settings: Settings = _DEFAULTS, *, observer: Observer = _SILENT
) -> Result:
    """`hangbisect trace`: run an unmodified program, say where it fails, and shrink the op that is to blame."""
    return _start(requests.program_job("trace", program, settings), observer, Result)


def fix_program(program: Sequence[str], settings: Settings = _DEFAULTS, *, observer: Observer = _SILENT) -> Result:
    """`hangbisect fix`: work around what fails in a program, and rerun it until it succeeds."""
    return _start(requests.program_job("fix", program, settings), observer, Result)


def attach(
    pids: Sequence[int] = (),
    settings: Settings = _DEFAULTS,
    *,
    job: str | int | None = None,
    observer: Observer = _SILENT,
) -> Result:
    """Say what is stuck in running processes, and leave them running. `job` is a Slurm job's number."""
    return _start(requests.attach_job(pids, None if job is None else str(job), settings), observer, Result)


def watch(
    program: Sequence[str], settings: Settings = _DEFAULTS, *, kill: bool = False, observer: Observer = _SILENT
) -> Result:
    """Run a program untraced, and diagnose it if it gets stuck. Signals to this process are passed on to it."""
    return _start(requests.watch_job(program, settings, kill=kill), observer, Result)


def versions(
    subject: Case | str | os.PathLike[str] | list[str],
    stacks: Sequence[Environment],
    settings: Settings = _DEFAULTS,
    *,
    test_all: bool = False,
    observer: Observer = _SILENT,
) -> Comparison:
    """Run a case, a shape list or a command in each environment, oldest first. Shrink in the first that fails."""
    if isinstance(subject, Case):
        job = requests.case_job(subject, settings)
    elif isinstance(subject, list):
        job = requests.program_job("trace", subject, settings)
    else:
        job = requests.scan_job(os.fspath(subject), {}, settings, observer)
    return _start(requests.versions_job(job, stacks, test_all=test_all), observer, Comparison)


def resume(
    run: str | os.PathLike[str],
    *,
    retry_last: bool = False,
    max_hangs: int | None = None,
    max_time: float | None = None,
    max_runs: int | None = None,
    recover: str | None = None,
    recover_timeout: float | None = None,
    observer: Observer = _SILENT,
) -> Result | Comparison:
    """Continue the run in this folder. A keyword that is given replaces the run's own setting."""
    budgets = {"max_hangs": max_hangs, "max_time": max_time, "max_runs": max_runs}
    changes = {**budgets, "recover": recover, "recover_timeout": recover_timeout}
    return _unless_interrupted(jobs.resume(Path(run), observer, retry_last=retry_last, changes=changes))


def load_result(run: str | os.PathLike[str]) -> Result | Comparison:
    """Return the result that is stored in a run's folder."""
    return result_files.read_result(Path(run))


def write_report(run: str | os.PathLike[str], *, form: Form = "rocm", plot: bool = False) -> str:
    """`hangbisect report`: write report.md again, and plot.png if asked. Returns the report."""
    result = load_result(run)
    if plot:
        result_files.write_plot(Path(run), result)
    return result_files.write_report(Path(run), result, form)


def _start(job: Job, observer: Observer, kind: type[_Found]) -> _Found:
    found = jobs.start(job, observer)
    assert isinstance(found, kind)
    return _unless_interrupted(found)


def _unless_interrupted(found: _Found) -> _Found:
    if found.status == "interrupted":
        raise KeyboardInterrupt(f"the run is saved in {found.run}")
    return found
