"""Converts what hangbisect 0.1.0 stored (format 1) to the current format."""

import dataclasses
import re
from typing import Any

import msgspec
from msgspec.structs import replace

from hangbisect.diagnosis.recording import Began, Died, Recording
from hangbisect.model.outcome import Outcome
from hangbisect.model.settings import Job
from hangbisect.store.records import ANY_SCRIPT, Facts, Record, Start
from hangbisect.under_test.common import ring

VERSION = "0.1.0"
_PROGRAM_ENTRY = -3
_NVIDIA_DRIVER = re.compile(r"\d{3}\.")  # amdgpu's versions begin with one digit


class JournalReader:
    """Converts the lines that follow a header of format 1, in their order."""

    def __init__(self, job: Job) -> None:
        self._has_checks = job.settings.check
        self._amd_environments: set[int] = set()

    def record(self, fields: dict[str, Any]) -> Record:
        if fields.get("type") == "facts":
            return self._facts(fields)
        if fields.get("type") == "start":
            return self._start(fields)
        record: Record = msgspec.convert(fields, Record)
        return record

    def _facts(self, fields: dict[str, Any]) -> Facts:
        facts = msgspec.convert(fields | {"failed_control": fields.get("baseline")}, Facts)
        machine = facts.machine
        if machine.vendor == "amd":
            self._amd_environments.add(facts.environment)
        # On a machine with both vendors' cards, 0.1.0 gave NVIDIA's driver whichever card was tested.
        if machine.backend == "rocm" and _NVIDIA_DRIVER.match(machine.driver or ""):
            return replace(facts, machine=replace(machine, driver=None, other_driver=machine.driver))
        return facts

    def _start(self, fields: dict[str, Any]) -> Start:
        # In format 1, no `entry` meant a control, and a negative one a case that was not among the job's.
        entry = fields.get("entry")
        role = "control" if entry is None else "program" if entry == _PROGRAM_ENTRY else "case"
        row = entry if isinstance(entry, int) and entry >= 0 else None
        start = msgspec.convert(fields | {"role": role, "entry": row, "script": None}, Start)
        # Format 1 kept no digests. Its outcomes hold for today's scripts, with two exceptions: the checks have
        # changed, and on an AMD card today's limit on core dumps changes how a probe fails.
        is_outdated = self._has_checks or start.environment in self._amd_environments
        return start if is_outdated or role != "case" else replace(start, script=ANY_SCRIPT)


def with_version(result: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a result.json with the `version` that 0.1.0 did not write, in its targets too."""
    fields = {"version": VERSION} | result
    if "targets" in result:
        targets = msgspec.convert(result["targets"], list[dict[str, Any]])
        results = (msgspec.convert(target.get("result"), dict[str, Any]) for target in targets)
        fields["targets"] = [t | {"result": with_version(r)} for t, r in zip(targets, results, strict=True)]
    return fields


def with_events(recording: Recording, outcome: Outcome) -> tuple[Recording, Outcome]:
    """Add to a trace from 0.1.0, which has ops but no events, the events that are now logged for a failure.

    The failure is blamed on the earliest op that is the last of its process and did not succeed.
    """
    last_ops = [calls[-1] for calls in recording.rings.values() if calls and calls[-1].state != ring.DONE]
    if recording.all_events or not last_ops or not outcome.failed:
        return recording, outcome
    op = min(last_ops, key=lambda call: call.began)
    when = {"pid": op.pid, "time": op.began}
    began = msgspec.convert(when | {"parent": 0, "rank": None, "forked_beside": []}, Began)
    if op.state == ring.IN_FLIGHT:
        return dataclasses.replace(recording, all_events=(began,)), replace(outcome, stuck_op=(op.pid, op.number))
    died = msgspec.convert(when | {"words": op.error or "", "whole": op.error or ""}, Died)
    return dataclasses.replace(recording, all_events=(began, died)), outcome
