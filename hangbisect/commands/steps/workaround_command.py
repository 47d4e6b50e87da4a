"""The command that runs a program under its workarounds, and the file that this command names."""

import os
import re
import shutil
from collections.abc import Sequence

from msgspec.structs import replace

from hangbisect.codegen.verification import WORKAROUND
from hangbisect.codegen.workaround_file import workaround_text
from hangbisect.commands.steps.traced_program import TracedProgram
from hangbisect.model.case import Case
from hangbisect.model.workaround import Workaround
from hangbisect.store import attachments, folder
from hangbisect.under_test.common.secrets import names_in, placeholder

# A remedy that is still being tested gets this name, so that it is never mistaken for the result.
_ON_TRIAL = "workaround_on_trial.py"


def trial_case(program: TracedProgram, workarounds: Sequence[Workaround], **params: object) -> Case:
    """Return a case that runs the program with these workarounds, the last of which is still being tested."""
    return _case(program, workarounds, _ON_TRIAL, **params)


def final_case(program: TracedProgram, workarounds: Sequence[Workaround]) -> Case:
    """Return a case that runs exactly the command that the result prints, untraced."""
    if not workarounds:
        return program.case(program.draft.run.job.program, untraced=True)
    case = _case(program, workarounds, WORKAROUND, untraced=True)
    return replace(case, env=case.env | secrets_for(workarounds))


def secrets_for(workarounds: Sequence[Workaround]) -> dict[str, str]:
    """Return the variables from which workaround.py takes its secrets, since the file holds none."""
    return {name: placeholder(name) for name in names_in([workaround.change for workaround in workarounds])}


def write_result_file(program: TracedProgram, workarounds: Sequence[Workaround]) -> str:
    """Write workaround.py, if there is any workaround, and remove what the trials left. Return its path."""
    path = program.draft.path
    (path / _ON_TRIAL).unlink(missing_ok=True)
    shutil.rmtree(path / f"{_ON_TRIAL}.startup", ignore_errors=True)
    if workarounds:
        folder.write(path / WORKAROUND, workaround_text(workarounds, program.draft.machine))
    return str(path / WORKAROUND)


def _case(program: TracedProgram, workarounds: Sequence[Workaround], name: str, **params: object) -> Case:
    draft, job = program.draft, program.draft.run.job
    path = draft.path / name
    place = os.path.relpath(path, job.cwd) if path.absolute().is_relative_to(job.cwd) else os.path.abspath(path)
    place = f"./{place}" if place.startswith("-") else place
    is_python = re.fullmatch(r"python[\d.]*(\.exe)?", os.path.basename(job.program[0]))
    python = job.program[0] if is_python else program.runs[0].recording.program.python or "python3"
    command = [python, *job.program] if job.program[0].endswith(".py") else job.program
    digest = attachments.attach(draft.run.folder, workaround_text(workarounds, draft.machine).encode())
    return replace(program.case([python, place, "--", *command], **params), files={place: digest})
