"""Builds the job for each command. The command line and the Python API both come through here."""

import base64
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from hangbisect.codegen import user_code
from hangbisect.codegen.kinds import label
from hangbisect.execution import slurm
from hangbisect.model.case import Case
from hangbisect.model.errors import UsageError
from hangbisect.model.observer import Observer
from hangbisect.model.settings import DEFAULT_TIMEOUT, Entry, Environment, Job, Settings
from hangbisect.readers.load import load
from hangbisect.readers.shipped import shipped
from hangbisect.under_test.os import shell

Dims = Mapping[str, int | tuple[int, int]]

_SECONDS_OF_A_LOOK = 10.0
_SECONDS_UNTIL_STUCK = 120.0


def case_job(case: Case, settings: Settings) -> Job:
    return Job(kind="case", name=case.op, entries=(Entry(label(case), case),), settings=settings)


def command_job(
    command: Sequence[str], dims: Dims, choices: Mapping[str, Sequence[str]], settings: Settings
) -> Job:
    if not command or isinstance(command, str):
        raise UsageError("give the command as a list of words, after --")
    program, *arguments = command
    is_file = program.endswith(".py")
    if is_file and os.path.isfile(program):
        program = os.path.abspath(program)
    elif not settings.launchers and "{" not in program and (is_file or not shell.is_a_program(program)):
        raise UsageError(f"{program}: no such {'file' if is_file else 'program'}")
    if settings.setup and not is_file:
        raise UsageError("--setup is Python, so it needs a command that is a .py file")
    used = {name for word in command for name in user_code.PLACEHOLDER.findall(word)}
    if unused := [name for name in (*dims, *choices) if name not in used]:
        raise UsageError(f"the command has no {{{unused[0]}}} in it, so {unused[0]} would change nothing")
    name = os.path.basename(program)
    return case_job(
        user_code.user_case(user_code.RUN, dims, choices, command=[program, *arguments], name=name), settings
    )


def function_job(
    function: Callable[..., object], dims: Dims, choices: Mapping[str, Sequence[Any]], settings: Settings
) -> Job:
    from multiprocess.reduction import ForkingPickler

    if text := [name for name, options in choices.items() if isinstance(options, str)]:
        raise UsageError(f"choice {text[0]} needs a list of values")
    values = {name: {str(value): value for value in options} for name, options in choices.items()}
    try:
        # `recurse` pickles the globals that the function uses, since a script's or a notebook's cannot be imported.
        pickled = bytes(ForkingPickler.dumps((function, values), recurse=True))
    except Exception as error:
        raise UsageError(f"the function cannot be sent to another process: {error}") from None
    path = [os.path.abspath(entry) for entry in sys.path if not entry.startswith((sys.prefix, sys.base_prefix))]
    payload = base64.b64encode(ForkingPickler.dumps((path, pickled))).decode()
    name = getattr(function, "__name__", user_code.FUNCTION)
    case = user_code.user_case(
        user_code.FUNCTION, dims, {key: list(texts) for key, texts in values.items()}, name=name
    )
    return replace(case_job(case, settings), function=payload)


def scan_job(source: str, overrides: Mapping[str, Any], settings: Settings, observer: Observer) -> Job:
    shapes = load(source, overrides)
    for note in shapes.skip_notes():
        observer.note(note)
    slow_after = settings.slow_after or shapes.slow_after
    timeout = settings.timeout or shapes.timeout or max(DEFAULT_TIMEOUT, 2 * (slow_after or 0))
    settings = replace(settings, timeout=timeout, slow_after=slow_after)
    name = Path(source).stem
    return Job(kind="scan", name=name, entries=tuple(shapes.entries), settings=settings)


def doctor_job(settings: Settings) -> Job:
    job = scan_job(str(shipped()["smoke"]), {}, replace(settings, shrink=False), Observer())
    return replace(job, kind="doctor", name="doctor")


def program_job(kind: Literal["trace", "fix", "watch"], program: Sequence[str], settings: Settings) -> Job:
    if not program or isinstance(program, str):
        raise UsageError("give the program as a list of words, after --")
    return Job(kind=kind, name=kind, entries=(), settings=settings, program=tuple(program))


def attach_job(pids: Sequence[int | str], slurm_job: str | None, settings: Settings) -> Job:
    if bad := [pid for pid in pids if not re.fullmatch(r"[1-9][0-9]{0,9}", str(pid))]:
        raise UsageError(f"{bad[0]!r} is not a process id")
    nodes: list[Environment] = []
    if slurm_job is not None:
        slurm.require_a_job_id(slurm_job)
        if pids:
            raise UsageError("give either PIDs or --job")
        if not settings.launchers:
            slurm_job, nodes = slurm.nodes_of(slurm_job, settings.python)
    return Job(
        kind="attach",
        name="attach",
        entries=(),
        settings=replace(settings, timeout=settings.timeout or _SECONDS_OF_A_LOOK),
        environments=tuple(nodes),
        pids=tuple(dict.fromkeys(map(int, pids))),
        slurm_job=slurm_job,
    )


def watch_job(program: Sequence[str], settings: Settings, *, kill: bool) -> Job:
    if settings.launchers:
        raise UsageError("watch runs its program here: to watch one elsewhere, put `hangbisect watch` behind ssh")
    settings = replace(settings, timeout=settings.timeout or _SECONDS_UNTIL_STUCK)
    return replace(program_job("watch", program, settings), kill=kill)


def versions_job(job: Job, environments: Sequence[Environment], *, test_all: bool) -> Job:
    """Return the job set to run in each of these environments.

    An environment that names no launcher or no Python takes it from the job's own settings.
    """
    settings = job.settings
    if len(environments) < 2:
        raise UsageError("versions needs at least two environments, each given by --python or --launcher")
    if len(settings.launchers) > 1:
        raise UsageError("after the --, versions takes at most one --launcher, for all of its environments")
    shared = next(iter(settings.launchers), None)
    whole = [
        Environment(python=s.python or settings.python, launcher=s.launcher or shared, name=s.title)
        for s in environments
    ]
    return replace(
        job, name=f"versions-{job.name}", environments=tuple(whole), compare="all" if test_all else "bisect"
    )
