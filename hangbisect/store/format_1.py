"""Run folders of format 1, as hangbisect 0.1.0 wrote them."""

from typing import Any

from hangbisect.model.machine import Machine
from hangbisect.model.settings import Job

_PROGRAM = -3


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    if record.get("type") == "facts":
        return record | {"failed_control": record.get("baseline")}
    if record.get("type") != "start":
        return record
    # No entry meant a control, and one below zero a case that was none of the job's.
    entry = record.get("entry")
    role = "control" if entry is None else "program" if entry == _PROGRAM else "case"
    return record | {
        "role": role,
        "entry": entry if isinstance(entry, int) and entry >= 0 else None,
        "script": None,
    }


def can_keep_its_scripts(job: Job, machine: Machine) -> bool:
    """Whether such a run may go on with the very scripts that it began with, so that its outcomes still count.

    The checks have changed since, and on an AMD card its core limit changed how a probe failed.
    """
    return not job.settings.check and machine.vendor != "amd"
