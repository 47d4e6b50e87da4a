"""`--save-inputs`: run the program once more, keep the suspect's tensors, and shrink them."""

import functools

from msgspec.structs import replace

from hangbisect.commands.steps.examine import Examination
from hangbisect.commands.steps.traced_program import JudgedRun, TracedProgram
from hangbisect.diagnosis import recorded_cases
from hangbisect.diagnosis.recording import Unsaved
from hangbisect.execution.case_runner import CaseRunner
from hangbisect.model.results import Finding
from hangbisect.ops.definitions.aten import as_aten
from hangbisect.search.saved_values import ShrunkInputs, shrink_inputs
from hangbisect.store import attachments
from hangbisect.under_test.common import trace_files


def replay_on_saved_inputs(program: TracedProgram, first: JudgedRun, runner: CaseRunner) -> ShrunkInputs | None:
    """Save the suspect's inputs in another run, and shrink them. Return None, with a note, unless they fail."""
    call = first.judged.suspect
    assert call is not None
    wanted = {"op": call.op, "lines": list(call.lines), "module": call.module}
    again = program.run(
        replace(first.case, params=first.case.params | {"save": wanted}),
        "to save that op's inputs",
    )
    program.draft.run.stop.check()
    now = again.judged.suspect
    case = as_aten(now) if now and (now.op, now.lines) == (call.op, call.lines) else None
    if now is None or case is None:
        program.amend(
            "When it was run once more the program did not fail in that op, so no inputs are known to fail."
        )
        return None
    saved = next(iter(again.run.folder.glob(f"{trace_files.INPUTS}{now.pid or '*'}")), None)
    if saved is None:
        why = next(
            (event.why for event in reversed(again.recording.events(Unsaved))),
            "it raised before the tracer saw them",
        )
        program.amend(f"The op's inputs were not saved: {why}.")
        return None
    start = runner.starting(recorded_cases.as_in_the_program(case, now, again.recording))
    shrunk = _shrink(Examination(program.draft, runner, start, None), saved.read_bytes())
    if shrunk is None:
        program.amend("The op passes on its saved inputs too, so the failure needs what happened before it.")
    return shrunk


def _shrink(exam: Examination, data: bytes) -> ShrunkInputs | None:
    draft = exam.draft

    def publish(shrunk: ShrunkInputs) -> None:
        draft.count(exam.probe.served)
        draft.set_finding(exam.key, exam.completed(_finding(shrunk), shrunk.outcome))
        draft.save_progress()

    attach = functools.partial(attachments.attach, draft.run.folder)
    try:
        return shrink_inputs(exam.start, data, exam.probe, exam.effort, attach, publish)
    finally:
        draft.count(exam.probe.served)


def _finding(shrunk: ShrunkInputs) -> Finding:
    outcome = shrunk.outcome
    return Finding(
        verdict=outcome.verdict,
        phase=outcome.phase,
        message=outcome.message,
        start=shrunk.start,
        smallest=shrunk.smallest,
        data=shrunk.description,
        confirmed=shrunk.confirmed,
        complete=shrunk.complete,
        failures=shrunk.failures,
        runs=shrunk.failures,
        programs_mistake=shrunk.programs_mistake,
        stack=outcome.stack,
        process=outcome.survivor or outcome.process,
        kernel_log=outcome.kernel_log,
    )
