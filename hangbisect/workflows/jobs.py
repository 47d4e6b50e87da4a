"""Starting a job, or going on with one: both run the same code over the journal."""

import contextlib
import os
import shutil
import signal
import sys
import threading
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from hangbisect.errors import Status, Stop, UsageError
from hangbisect.machine import flags
from hangbisect.report.terminal import resume_command
from hangbisect.results import Comparison, Result
from hangbisect.settings import Job, Settings, Stack
from hangbisect.store import folder
from hangbisect.store.journal import FORMAT, Header, Journal, Void
from hangbisect.version import VERSION
from hangbisect.workflows.run import Observer, Run
from hangbisect.workflows.scanning import scan
from hangbisect.workflows.survey import Survey
from hangbisect.workflows.tracing import trace
from hangbisect.workflows.versions import Versions

_LARGEST_SETUP = 2**20


def start(job: Job, observer: Observer) -> Result | Comparison:
    job = _completed(job)
    header = Header(FORMAT, VERSION, job)
    try:
        msgspec.json.encode(header)
    except UnicodeEncodeError as error:
        raise UsageError(f"{error.object!a} is not valid UTF-8") from None
    path = folder.create(job.settings.out, job.name)
    with contextlib.closing(Journal(path, header)) as journal:
        observer.note(f"If this run is cut short, even by a reboot: {resume_command(str(path))}")
        return _execute(Run(job, path, journal, observer))


def resume(path: Path, observer: Observer, *, retry_last: bool, changes: dict[str, Any]) -> Result | Comparison:
    """`changes` are settings that may differ from the first time, such as a budget."""
    with contextlib.closing(Journal(path)) as journal:
        history = journal.history
        given = {name: value for name, value in changes.items() if value is not None}
        job = replace(history.job, settings=Settings(**asdict(history.job.settings) | given))
        if not os.path.isdir(job.cwd):
            raise UsageError(f"the run's working folder {job.cwd} is gone")
        if retry_last:
            blamed = [probe for probe, outcome in history.outcomes.items() if outcome.fatal]
            for probe in sorted(history.in_flight) or sorted(blamed)[-1:]:
                journal.append(Void(probe, "--retry-last"))
        return _execute(Run(job, path, journal, observer))


def _completed(job: Job) -> Job:
    """The job with all that it takes from this shell, so that another shell can resume it."""
    settings = job.settings
    if not job.compare and job.kind != "scan" and len(settings.launchers) > 1:
        raise UsageError("only scan and versions take more than one --launcher")
    stacks = job.stacks or [Stack(python=settings.python, launcher=each) for each in settings.launchers or [None]]
    names = flags.recorded(settings.named_flags)
    return replace(
        job,
        stacks=tuple(_located(stack, must_exist=not job.compare) for stack in stacks),
        setup=None if settings.setup is None else _read_setup(settings.setup),
        cwd=os.getcwd(),
        interpreter=sys.executable,
        shell_flags={name: value for name, value in sorted(os.environ.items()) if name in names},
    )


def _located(stack: Stack, *, must_exist: bool) -> Stack:
    program = stack.prefix[0] if stack.launcher else stack.python
    if program is None:
        return stack
    venv = os.path.join(program, "bin", "python")
    found = shutil.which(program) or (None if stack.launcher else shutil.which(venv))
    if found is None and must_exist:
        option = "--launcher" if stack.launcher else "--python"
        raise UsageError(f"{option} {program}: no such program")
    # Not the real path: a venv's interpreter is a link, and its own path is what makes it that venv.
    return stack if stack.launcher or not found else replace(stack, python=os.path.abspath(found), name=stack.title)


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


def _execute(run: Run) -> Result | Comparison:
    job = run.job
    save: Callable[[Status, str], Result | Comparison]
    work: Callable[[], None]
    if job.compare:
        versions = Versions(run)
        work, save = versions.compare, versions.save
    else:
        survey = Survey(run, run.folder, job.entries, shrink=job.settings.shrink)
        save = survey.save
        work = (lambda: trace(survey)) if job.kind == "trace" else lambda: scan(survey, list(enumerate(job.stacks)))
    with _signals_set(run.interrupt):
        try:
            run.at_once([work])  # off the main thread, where the signal handlers run
        except Stop as stop:
            return save(stop.status, str(stop))
        return save("finished", "")


@contextlib.contextmanager
def _signals_set(interrupt: threading.Event) -> Iterator[None]:
    """Ctrl-C raises nothing by itself: each wait notices it, so no record is cut in half."""
    before = {}
    if threading.current_thread() is threading.main_thread():
        # Under nohup a hang-up is ignored, and has to stay so.
        hangup = () if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else (signal.SIGHUP,)
        for signum in (signal.SIGINT, signal.SIGTERM, *hangup):
            before[signum] = signal.signal(signum, lambda *_: interrupt.set())
    try:
        yield
    finally:
        for signum, handler in before.items():
            signal.signal(signum, handler or signal.SIG_DFL)
