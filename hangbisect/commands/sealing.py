"""Replaces a job's secrets with placeholders ("seals" it). The journal and the rest of a run see only that form."""

from collections.abc import Mapping

from msgspec.structs import replace

from hangbisect.model.case import Case
from hangbisect.model.errors import UsageError
from hangbisect.model.settings import Entry, Environment, Job
from hangbisect.under_test.common.secrets import Secrets, names_in
from hangbisect.under_test.os import shell


def sealed(job: Job, secrets: Secrets) -> Job:
    """Return the job with a placeholder for each secret, which `secrets` remembers."""
    _sealed(job, secrets)  # twice: a secret that is named in one place may appear unnamed in an earlier one
    return _sealed(job, secrets)


def _sealed(job: Job, secrets: Secrets) -> Job:
    def command(text: str) -> str:
        return secrets.seal_text(text, is_command=True)

    def environment(given: Environment) -> Environment:
        return replace(
            given, launcher=given.launcher and command(given.launcher), name=given.name and command(given.name)
        )

    # The command comes first, so that its secrets get the plainest names.
    entries = tuple(Entry(secrets.hide(entry.name), _case(entry.case, secrets)) for entry in job.entries)
    program, given = tuple(secrets.seal_words(job.program)), job.settings
    settings = replace(
        given,
        env=_variables(given.env, secrets),
        flags=tuple((name, secrets.seal_variable(name, value)) for name, value in given.flags),
        launchers=tuple(map(command, given.launchers)),
        control=given.control and command(given.control),
        recover=given.recover and command(given.recover),
    )
    return replace(
        job,
        settings=settings,
        entries=entries,
        program=program,
        environments=tuple(map(environment, job.environments)),
        setup=job.setup and secrets.seal_text(job.setup, is_command=False),
        shell_flags=_variables(job.shell_flags, secrets),
    )


def _variables(env: Mapping[str, str], secrets: Secrets) -> dict[str, str]:
    return {name: secrets.seal_variable(name, value) for name, value in env.items()}


def _case(case: Case, secrets: Secrets) -> Case:
    """Return the case with placeholders for the secrets in its variables, its choices, its command and its name."""
    params = dict(case.params)
    if "name" in params:
        params["name"] = secrets.hide(params["name"])
    if "command" in params:
        params["command"] = secrets.seal_words(params["command"])
    if not case.alternatives:
        return replace(case, env=_variables(case.env, secrets), params=params)
    params["alternatives"] = {
        name: [secrets.seal_variable(name, value) for value in values] for name, values in case.alternatives.items()
    }
    return replace(
        case, env=_variables(case.env, secrets), params=params, choices=_variables(case.choices, secrets)
    )


def require_secrets(job: Job, secrets: Secrets) -> None:
    """Take the values of a stored job's placeholders from the environment, or raise with those that are missing."""
    settings = job.settings
    places = {
        "the command": (job.entries, job.program),
        "--launcher": [environment.launcher for environment in job.environments],
        "--control": settings.control,
        "--recover": settings.recover,
        "--setup": job.setup,
        "--env": settings.env,
        "--flag": settings.flags,
        "the shell": job.shell_flags,
    }
    missing = [
        f"{name} (from {place})"
        for place, value in places.items()
        for name in secrets.take_from_environment(names_in(value))
    ]
    if missing:
        raise UsageError(
            "a run's folder keeps no secret and no GPU's UUID. Set these in the environment, "
            f"to the values that they stand for, and try again: {', '.join(missing)}"
        )


def whole_command(line: str, secrets: Secrets) -> str:
    """Return the shell line with its placeholders filled in, and each such argument quoted for its real value."""
    return shell.with_words_changed(line, secrets.reveal)
