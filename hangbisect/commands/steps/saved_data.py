"""`--save-inputs`: run the program once more, keep the suspect's tensors, and shrink them."""

import functools

from msgspec.structs import replace

from hangbisect.commands.steps.examine import Examination
from hangbisect.commands.steps.traced_program import Traced, TracedProgram
from hangbisect.diagnosis import recorded_cases
from hangbisect.diagnosis.recording import Unsaved
from hangbisect.execution.case_runner import CaseRunner
from hangbisect.model.outcome import same_failure
from hangbisect.model.results import Finding
from hangbisect.ops.definitions.aten import as_aten
from hangbisect.search.saved_values import ShrunkInputs, shrink_inputs
from hangbisect.search.space import FULL_TIMEOUT, NO_SHORTCUT
from hangbisect.store import attachments
from hangbisect.under_test.common import trace_files


def replay_on_saved_inputs(program: TracedProgram, first: Traced, runner: CaseRunner) -> ShrunkInputs | None:
    """None, with a note that says why, unless the op fails on its own data."""
    call = first.judged.suspect
    assert call is not None
    wanted = {"op": call.op, "lines": list(call.lines), "module": call.module}
    again = program.run(
        replace(first.case, params=first.case.params | {"save": wanted}),
        "Running the program once more, to save that op's inputs.",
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

    def publish(shrunk: ShrunkInputs, *, confirmed: bool = False, complete: bool = False) -> None:
        draft.count(exam.probe.served)
        failures = sum(same_failure(shrunk.outcome, outcome) for outcome in exam.probe.served.values())
        finding = replace(
            _finding(shrunk), confirmed=confirmed, complete=complete, failures=failures, runs=failures
        )
        draft.set_finding(exam.key, exam.completed(finding, shrunk.outcome))
        draft.save_progress()

    attach = functools.partial(attachments.attach, draft.run.folder)
    try:
        shrunk = shrink_inputs(exam.start, data, lambda case: exam.probe(case, FULL_TIMEOUT), attach, publish)
        if shrunk:
            confirms = draft.run.settings.confirm and not shrunk.outcome.fatal
            confirmed = confirms and same_failure(shrunk.outcome, exam.probe(shrunk.smallest, NO_SHORTCUT))
            publish(shrunk, confirmed=confirmed, complete=confirmed or not confirms)
        return shrunk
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
        data=shrunk.words,
        programs_mistake=shrunk.programs_mistake,
        stack=outcome.stack,
        process=outcome.survivor or outcome.process,
        kernel_log=outcome.kernel_log,
    )
