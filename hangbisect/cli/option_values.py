"""Turns the values of a command's options into its job."""

from collections.abc import Sequence
from typing import Any

from hangbisect.cli.options import OWN, Values
from hangbisect.commands import requests
from hangbisect.model.errors import UsageError
from hangbisect.model.observer import Observer
from hangbisect.model.settings import Environment, Job, Settings
from hangbisect.ops import catalogue
from hangbisect.ops.shapes import parse_size


def job_of(command: str, values: Values, observer: Observer) -> Job:
    settings = _settings(values)
    own = {name.removeprefix(OWN): value for name, value in values.items() if name.startswith(OWN)}
    match command:
        case "scan":
            return requests.scan_job(values["source"], own, settings, observer)
        case "doctor":
            return requests.doctor_job(settings)
        case "trace" | "fix":
            return requests.program_job(command, values["program"], settings)
        case "attach":
            return requests.attach_job(values["pids"] or (), values["job"], settings)
        case "watch":
            return requests.watch_job(values["program"], settings, kill=bool(values["kill"]))
        case "run":
            dims = {name: _range(name, text) for name, text in _named_once("--dim", values["dims"]).items()}
            choices = {name: text.split(",") for name, text in _named_once("--choice", values["choices"]).items()}
            return requests.command_job(values["command"], dims, choices, settings)
    # Unquoted, `3840 x 2560` and `3840, 2560` arrive as several words.
    return requests.case_job(catalogue.build(command, " ".join(values["shape"]), own), settings)


def environments_of(values: Values) -> list[Environment]:
    """Return the environments of `versions` in the order typed, which the parser loses across two options."""
    given = {
        "--python": [Environment(python=python) for python in values["pythons"] or ()],
        "--launcher": [Environment(launcher=launcher) for launcher in values["hosts"] or ()],
    }
    flags = (word.partition("=")[0] for word in values["words"])
    return [given[flag].pop(0) for flag in flags if given.get(flag)]


def given_settings(values: Values) -> dict[str, Any]:
    return {name: values[name] for name in Settings.__struct_fields__ if values.get(name) is not None}


def _settings(values: Values) -> Settings:
    fields = given_settings(values)
    fields["env"] = dict(_pairs("--env", values.get("env")))
    fields["flags"] = tuple(dict.fromkeys(_pairs("--flag", values.get("flags"))))
    fields |= {name: tuple(values.get(name) or ()) for name in ("keep", "launchers")}
    fields |= {name: not values.get(f"no_{name}") for name in ("confirm", "shrink", "spares")}
    return Settings(**fields)


def _pairs(flag: str, texts: Sequence[str] | None) -> list[tuple[str, str]]:
    split = [text.partition("=") for text in texts or ()]
    for name, equals, _ in split:
        if not equals:
            raise UsageError(f"{flag} takes NAME=VALUE, not {name!r}")
    return [(name, value) for name, _, value in split]


def _named_once(flag: str, texts: Sequence[str] | None) -> dict[str, str]:
    named: dict[str, str] = {}
    for name, value in _pairs(flag, texts):
        if name in named:
            raise UsageError(f"{flag} {name} is given twice")
        named[name] = value
    return named


def _range(name: str, text: str) -> tuple[int, int]:
    floor, dots, start = text.rpartition("..")
    try:
        return parse_size(floor, in_bytes=True) if dots else 1, parse_size(start, in_bytes=True)
    except UsageError as error:
        raise UsageError(f"--dim {name}: {error}") from None
