"""`trace`: from what the program recorded to a shape list, a suspect, and the replays of that suspect."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from hangbisect.case import Case, sequence
from hangbisect.errors import Untestable
from hangbisect.inputs import toml_list
from hangbisect.inputs.shape_list import MOST_CASES
from hangbisect.ops.aten import ATEN
from hangbisect.outcome import Outcome
from hangbisect.probing.verdict import stack_in
from hangbisect.results import Finding, Trace, TracedOp
from hangbisect.scripts.kinds import label
from hangbisect.settings import Entry, Stack
from hangbisect.store import folder
from hangbisect.supervisor.system import without_identity
from hangbisect.trace.generic import as_aten, device_of, spelled_call
from hangbisect.trace.known_ops import as_known
from hangbisect.trace.record import Call, Recording
from hangbisect.workflows.recording import STACK, program_station, record
from hangbisect.workflows.run import Run
from hangbisect.workflows.spaces import obstacle
from hangbisect.workflows.station import Station
from hangbisect.workflows.survey import Survey

_LAST_OPS = 12
_MOST_EARLIER_CASES = 300
_MOST_BAD_STEPS = 20


def trace(survey: Survey) -> None:
    run = survey.run
    recording = Recording(run.folder / "trace")
    outcome = None
    try:
        with program_station(run) as (station, stdio):
            survey.stations = [station]
            outcome = record(station, stdio, recording)
    finally:
        calls, suspect = recording.last_ops(after_power_cut=bool(outcome and outcome.fatal))
        suspect = None if outcome and outcome.passed else suspect
        survey.trace = _summary(run, recording, outcome, calls, suspect)
    if not calls:
        run.observer.note("No torch op was seen. A Python started with -I, -E or -S cannot be traced.")
    if outcome.verdict == "error" and not any(call.args for call in calls):
        survey.trace = replace(survey.trace, verdict=None)
        raise Untestable(f"the program failed before its first torch op ({outcome.message})")
    if suspect is None or not outcome.failed:
        return
    run.observer.note(f"The program stopped in {spelled_call(suspect)}, at {suspect.line}. Replaying that.")
    survey.save("running")
    _replay(survey, recording, calls, suspect)
    survey.trace = replace(survey.trace, reproduced=bool(survey.result("running").findings))
    if not survey.trace.reproduced:
        survey.unexplained = _unexplained(outcome, survey.trace, suspect, recording)


def _case_of(call: Call) -> Case | None:
    return (as_known(call) if device_of(call).startswith(("cpu", "cuda")) else None) or as_aten(call)


def _on_device(calls: Iterable[Call], device: str) -> list[Call]:
    """A GPU program's work on the CPU is no test of the GPU."""
    return [call for call in calls if call.launches and (device_of(call) == "cpu") == (device == "cpu")]


def _summary(
    run: Run, recording: Recording, outcome: Outcome | None, calls: list[Call], suspect: Call | None
) -> Trace:
    listed = recording.cases()
    device = next((place for place in map(device_of, listed) if place.startswith("cuda")), "cpu")
    entries: dict[bytes, Entry] = {}
    for call in _on_device(listed, device):
        if (case := _case_of(call)) and len(entries) < MOST_CASES:
            where = f" ({Path(call.line).name})" if call.line else ""
            entries.setdefault(case.key, Entry(label(case) + where, case))
    shapes = run.folder / "shapes.toml"
    folder.write(shapes, toml_list.render(entries.values(), "The distinct cases of a traced program."))
    return Trace(
        program=run.job.program,
        verdict=outcome.verdict if outcome else None,
        message=(suspect and suspect.error) or (outcome.message if outcome else ""),
        suspect=_traced(suspect) if suspect else None,
        last_ops=tuple(map(_traced, [c for c in calls if c.launches or c is suspect][-_LAST_OPS:])),
        shapes=str(shapes),
        distinct_cases=len(entries),
    )


def _traced(call: Call) -> TracedOp:
    return TracedOp(call.op, spelled_call(call), call.line, call.lines[1:])


def _replay(survey: Survey, recording: Recording, calls: list[Call], suspect: Call) -> None:
    """Try our own op, then the very op that was recorded, then the ops that led up to it."""
    run, program, device = survey.run, recording.program(), device_of(suspect)
    alone = [replace(case, env=program.flags) for case in (as_known(suspect), as_aten(suspect)) if case]
    if not alone:
        return
    run.job = replace(run.job, settings=replace(run.settings, device=run.settings.device or device))
    stack = Stack(python=run.job.stacks[0].python or program.python)
    station = Station(run, STACK + 1, stack, alone[0])
    survey.stations = [station]

    def fails(name: str, case: Case) -> bool:
        index = len(survey.rows)
        survey.add(index, name, replace(case, env=program.flags))
        survey.examine(index, station, assume=run.settings.assume_hangs and not case.steps)
        return bool(survey.result("running").findings)

    with station.at_work():
        if any(fails(label(case), case) for case in alone):
            return
        earlier = [call for call in recording.cases() if call.began < calls[0].began][-_MOST_EARLIER_CASES:]
        before = map(_case_of, _on_device([*earlier, *calls[:-1]], device))
        steps = [*(case for case in before if case and not obstacle(case, station.machine)), alone[0]]
        for _ in range(_MOST_BAD_STEPS):
            if len(steps) < 2 or fails(f"the last {len(steps)} ops", sequence(steps)):
                return
            inquiry = survey.rows[len(survey.rows) - 1].inquiry
            outcome = inquiry.outcome if inquiry else None
            if not outcome or not outcome.step or outcome.step == len(steps):
                return
            # That op does not take made-up inputs.
            bad = steps[outcome.step - 1]
            steps = [step for step in steps if step != bad]


def _unexplained(outcome: Outcome, summary: Trace, suspect: Call, recording: Recording) -> Finding:
    case = _case_of(suspect)
    note = f"No replay showed it, alone or after the ops before it: the {outcome.verdict} needs more than shapes."
    if case is None:
        case = Case(ATEN.name, {}, {"dtype": "fp32"}, {}, {"target": suspect.op.removeprefix("aten.")})
        note = f"{suspect.op} cannot be replayed: it needs more than shapes."
    return Finding(
        verdict=outcome.verdict,
        phase="op",
        message=summary.message,
        start=case,
        smallest=case,
        failures=1,
        runs=1,
        notes=(note,),
        stack=without_identity(stack_in(recording.stack())),
        process=outcome.survivor or outcome.process,
        kernel_log=outcome.kernel_log,
    )
