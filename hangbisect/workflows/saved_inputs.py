"""`--save-inputs`: run the program once more, keep the suspect's tensors, and shrink them."""

import functools

from msgspec.structs import replace

from hangbisect.outcome import same_failure
from hangbisect.probing.runner import StackRunner
from hangbisect.results import Finding
from hangbisect.saved_inputs.shrink import ShrunkInputs, shrink_inputs
from hangbisect.search.space import FAIR, STRICT
from hangbisect.store import attachments
from hangbisect.trace import cases
from hangbisect.trace.generic import as_aten
from hangbisect.trace.record import Unsaved
from hangbisect.tracer import layout
from hangbisect.workflows.examine import Examination
from hangbisect.workflows.traced_program import Traced, TracedProgram


def replay_on_saved_inputs(program: TracedProgram, first: Traced, runner: StackRunner) -> ShrunkInputs | None:
    """None, with a note that says why, unless the op fails on its own data."""
    call = first.summary.suspect
    assert call is not None
    wanted = {"op": call.op, "lines": list(call.lines), "module": call.module}
    again = program.run(
        replace(first.case, params=first.case.params | {"save": wanted}),
        "Running the program once more, to save that op's inputs.",
    )
    program.draft.run.stop.check()
    now = again.summary.suspect
    case = as_aten(now) if now and (now.op, now.lines) == (call.op, call.lines) else None
    if now is None or case is None:
        program.amend(
            "When it was run once more the program did not fail in that op, so no inputs are known to fail."
        )
        return None
    saved = next(iter(again.run.folder.glob(f"{layout.INPUTS}{now.pid or '*'}")), None)
    if saved is None:
        why = next(
            (event.why for event in reversed(again.recording.events(Unsaved))),
            "it raised before the tracer saw them",
        )
        program.amend(f"The op's inputs were not saved: {why}.")
        return None
    start = runner.starting(cases.as_in_the_program(case, now, again.recording))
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
        shrunk = shrink_inputs(exam.start, data, lambda case: exam.probe(case, FAIR), attach, publish)
        if shrunk:
            confirms = draft.run.settings.confirm and not shrunk.outcome.fatal
            confirmed = confirms and same_failure(shrunk.outcome, exam.probe(shrunk.smallest, STRICT))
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
