"""Starts a job, or resumes one. Both run the same workflow, over the same journal."""

import contextlib
import functools
import os
import shutil
import sys
import tokenize
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from hangbisect.commands import sealing
from hangbisect.commands.attach import attach
from hangbisect.commands.fix import fix
from hangbisect.commands.scan import scan
from hangbisect.commands.steps.draft import ResultDraft
from hangbisect.commands.trace import trace
from hangbisect.commands.versions import Versions
from hangbisect.commands.watch import watch
from hangbisect.execution.context import RunContext
from hangbisect.execution.link import LinkOpener, open_link
from hangbisect.execution.program_runner import input_bytes
from hangbisect.model import flags
from hangbisect.model.errors import Status, Stop, UsageError
from hangbisect.model.observer import Observer
from hangbisect.model.results import Comparison, Result
from hangbisect.model.settings import Environment, Job, Settings
from hangbisect.report.next_step import resume_command
from hangbisect.store import attachments, folder
from hangbisect.store.journal import Journal
from hangbisect.store.records import Void
from hangbisect.under_test.common.flag_names import is_among
from hangbisect.under_test.common.secrets import Secrets
from hangbisect.under_test.os import shell

_LARGEST_SETUP = 2**20
_PYTHONS_IN_A_FOLDER = ("bin/python", "Scripts/python.exe", "python.exe")


def start(job: Job, observer: Observer, opener: LinkOpener = open_link) -> Result | Comparison:
    job = _completed(job)
    argv = job.program
    if job.kind == "watch":  # its words are only shown, so they may be any bytes
        job = replace(job, program=tuple(word.encode(errors="backslashreplace").decode() for word in argv))
    try:
        msgspec.json.encode(job)
    except UnicodeEncodeError as error:
        raise UsageError(f"{error.object!a} is not valid UTF-8") from None
    secrets = Secrets(os.environ)
    job = sealing.sealed(job, secrets)
    sealing.require_secrets(job, secrets)  # its command may have been copied from a report, with placeholders
    path = folder.create(job.settings.out, job.name)
    with contextlib.closing(Journal(path, job)) as journal:
        run = RunContext(job, path, journal, observer, opener, secrets=secrets)
        if job.kind == "watch":  # signals belong to the watched program
            return watch(ResultDraft(run, path), list(argv))
        if job.kind != "attach":
            observer.note(f"If this run is cut short, even by a reboot: {resume_command(str(path))}")
        return _execute(run)


def resume(
    path: Path, observer: Observer, *, retry_last: bool, changes: dict[str, Any], opener: LinkOpener = open_link
) -> Result | Comparison:
    """Resume the run in this folder. `changes` are settings that replace the run's own, such as a budget."""
    with contextlib.closing(Journal(path)) as journal:
        history = journal.history
        if history.job.kind in ("attach", "watch"):
            raise UsageError(f"a run of {history.job.kind} cannot be resumed: run the command again")
        given = {name: value for name, value in changes.items() if value is not None}
        job = replace(history.job, settings=Settings(**asdict(history.job.settings) | given))
        if not os.path.isdir(job.cwd):
            raise UsageError(f"the run's working folder {job.cwd} is gone")
        secrets = Secrets(os.environ)
        sealing.require_secrets(job, secrets)
        if retry_last:
            blamed = [probe for probe, outcome in history.finished() if outcome.fatal]
            for probe in history.in_flight() or blamed[-1:]:
                journal.append(Void(probe.id, "--retry-last"))
        return _execute(RunContext(job, path, journal, observer, opener, secrets=secrets))


def _completed(job: Job) -> Job:
    """Return the job with all that it takes from this shell filled in, so that another shell can resume it."""
    settings = job.settings
    if not job.compare and job.kind not in ("scan", "attach") and len(settings.launchers) > 1:
        raise UsageError("only scan, attach and versions take more than one --launcher")
    environments = job.environments or [
        Environment(python=settings.python, launcher=each) for each in settings.launchers or [None]
    ]
    names = flags.recorded(settings.named_flags)
    return replace(
        job,
        id=os.urandom(6).hex(),
        program=job.program if job.compare or settings.launchers else _on_this_machine(job.program, settings),
        environments=tuple(_located(environment, must_exist=not job.compare) for environment in environments),
        setup=None if settings.setup is None else _read_setup(settings.setup),
        cwd=os.getcwd(),
        interpreter=sys.executable,
        input_bytes=input_bytes() if job.program else 0,
        shell_flags={name: value for name, value in sorted(os.environ.items()) if is_among(name, names)},
    )


def _on_this_machine(program: tuple[str, ...], settings: Settings) -> tuple[str, ...]:
    if not program or shell.is_a_program(program[0]):
        return program
    if program[0].endswith(".py") and os.path.isfile(program[0]):
        return _located(Environment(python=settings.python), must_exist=True).python or sys.executable, *program
    raise UsageError(f"{program[0]}: no such program")


def _located(environment: Environment, *, must_exist: bool) -> Environment:
    program = environment.prefix[0] if environment.launcher else environment.python
    if program is None:
        return environment
    inside = () if environment.launcher else (os.path.join(program, python) for python in _PYTHONS_IN_A_FOLDER)
    found = next(filter(None, map(shutil.which, (program, *inside))), None)
    if found is None and must_exist:
        option = "--launcher" if environment.launcher else "--python"
        raise UsageError(f"{option} {program}: no such program")
    # Not the real path: a venv's interpreter is a link, and its own path is what makes it that venv.
    return (
        environment
        if environment.launcher or not found
        else replace(environment, python=os.path.abspath(found), name=environment.title)
    )


def _read_setup(path: str) -> str:
    try:
        with tokenize.open(path) as file:
            text = file.read(_LARGEST_SETUP + 1)
        if len(text) > _LARGEST_SETUP:
            raise UsageError(f"--setup {path} is over the limit of 1 MiB")
        compile(text, path, "exec", dont_inherit=True)
    except OSError as error:
        raise UsageError(f"--setup {path}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"--setup {path} is not valid Python in UTF-8: {error}") from None
    return text


def _execute(run: RunContext) -> Result | Comparison:
    work, save = _workflow(run)
    with run.stop.on_signals():
        try:
            run.at_once([work])  # off the main thread, where the signal handlers run
        except Stop as stop:
            return _for_the_user(save(stop.status, str(stop)), run.secrets)
        else:
            return _for_the_user(save("finished", ""), run.secrets)
        finally:
            attachments.remove_all(run.folder)


def _for_the_user(found: Result | Comparison, secrets: Secrets) -> Result | Comparison:
    """Return the result with the secrets filled into the command of a `fix`, which has to run as it is printed."""
    if isinstance(found, Comparison) or not found.fix or not found.fix.command:
        return found
    return replace(found, fix=replace(found.fix, command=sealing.whole_command(found.fix.command, secrets)))


def _workflow(run: RunContext) -> tuple[Callable[[], None], Callable[[Status, str], Result | Comparison]]:
    """Return two functions: one runs the job, and the other saves its result so far."""
    job = run.job
    if job.compare:
        versions = Versions(run)
        return versions.compare, versions.save
    draft = ResultDraft(run, run.folder)
    if job.kind == "attach":
        return functools.partial(attach, draft), draft.save
    if job.kind == "fix":
        return functools.partial(fix, draft, 0, job.environments[0]), draft.save
    if job.kind == "trace":
        return functools.partial(trace, draft, 0, job.environments[0], shrink=job.settings.shrink), draft.save
    return functools.partial(scan, draft, dict(enumerate(job.environments)), shrink=job.settings.shrink), draft.save
