"""Recorded calls as cases: the shape list of a trace, and the replays of one op."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from hangbisect.codegen.kinds import label
from hangbisect.diagnosis.recording import Recording
from hangbisect.model import switches
from hangbisect.model.call import Call, device_of
from hangbisect.model.case import Case
from hangbisect.model.settings import Entry
from hangbisect.ops.catalogue import recognised_case
from hangbisect.ops.definitions.aten import as_aten
from hangbisect.readers.shape_list import MOST_CASES

_MOST_EARLIER_CASES = 300


def _known(call: Call) -> Case | None:
    return recognised_case(call) if device_of(call).startswith(("cpu", "cuda")) else None


def _on_device(calls: Iterable[Call], device: str) -> list[Call]:
    """Return the calls that ran a kernel on this kind of device. Work on the CPU is no test of the GPU."""
    return [call for call in calls if call.launches and (device_of(call) == "cpu") == (device == "cpu")]


def distinct_entries(recording: Recording) -> list[Entry]:
    device = next((place for place in map(device_of, recording.cases) if place.startswith("cuda")), "cpu")
    entries: dict[bytes, Entry] = {}
    for call in _on_device(recording.cases, device):
        if (case := _known(call) or as_aten(call)) and len(entries) < MOST_CASES:
            where = f" ({Path(call.line).name})" if call.line else ""
            entries.setdefault(case.key, Entry(label(case) + where, case))
    return list(entries.values())


def as_in_the_program(case: Case, call: Call, recording: Recording) -> Case:
    """Return the case with the flags and the switches that the program had."""
    known = {name: value for name, value in call.switches.items() if name in switches.BY_NAME}
    return replace(case, env=recording.program.flags, switches=known)


def replays_of(call: Call, recording: Recording) -> list[Case]:
    """Return the cases that replay a call: as one of our own ops, which has more options, and as recorded."""
    return [as_in_the_program(case, call, recording) for case in (_known(call), as_aten(call)) if case]


def leading_up_to(call: Call, recording: Recording) -> list[Case]:
    """Return the cases that ran before a call: the earlier distinct cases, followed by its process's last ops."""
    recent = [known for known in recording.rings.get(call.pid, ()) if known.began < call.began and not known.error]
    since = recent[0].began if recent else call.began
    earlier = [known for known in recording.cases if known.began < since][-_MOST_EARLIER_CASES:]
    # A case is listed a moment before it runs, so the first of the recent ones is in both.
    if recent and earlier and earlier[-1].op == recent[0].op:
        earlier.pop()
    calls = _on_device([*earlier, *recent], device_of(call))
    return [case for known in calls if (case := _known(known) or as_aten(known))]
