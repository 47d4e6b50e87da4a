"""`trace`: run the program once, say where it failed, and replay and search the op that is to blame."""

from msgspec.structs import replace

from hangbisect.commands.steps.draft import ResultDraft
from hangbisect.commands.steps.replay import replays
from hangbisect.commands.steps.saved_data import replay_on_saved_inputs
from hangbisect.commands.steps.traced_program import JudgedRun, TracedProgram, traced_program
from hangbisect.diagnosis import endings, frames, recorded_cases, suspect
from hangbisect.diagnosis.program_verdict import error_key
from hangbisect.model import messages
from hangbisect.model.call import Call, spelled_call
from hangbisect.model.errors import Untestable
from hangbisect.model.outcome import FAILURES, Verdict
from hangbisect.model.results import Finding
from hangbisect.model.settings import Environment
from hangbisect.ops.definitions.aten import as_aten
from hangbisect.remedies.for_compiled_code import is_compiled_work
from hangbisect.report.stacks import traceback_text

_MOST_CAUGHT_SEARCHED = 3
_IN_THE_BACKGROUND = (
    "the command ended while its work went on in the background, and that was then killed. Have the command wait "
    "for it: in a shell script with `wait`, in a batch file with `start /wait`"
)


def trace(draft: ResultDraft, index: int, environment: Environment, *, shrink: bool, replay: bool = True) -> None:
    run = draft.run
    with traced_program(draft, index, environment) as program:
        traced = program.run(program.case(run.job.program))
        program.show(traced)
        require_a_telling_run(program, traced)
        if replay and traced.judged.survived and not run.job.compare:
            run.stop.leave_ctrl_c_to_the_program()  # Ctrl-C is the only way to end a server
        run.stop.check()
        if replay:
            _replay_suspect(program, traced, shrink=shrink)
            others = [call for call in traced.judged.survived if not _is_like(call, traced.judged.suspect)]
            for call in others[:_MOST_CAUGHT_SEARCHED]:
                _replay_caught(program, traced, call, shrink=shrink)
        if run.settings.flags and not any(finding.complete for finding in draft.result("running").findings):
            program.amend(
                "--flag was not tried, since no replay was searched. `fix` tries flags on the program itself."
            )


def _is_like(call: Call, other: Call | None) -> bool:
    return other is not None and error_key(call) == error_key(other)


def require_a_telling_run(program: TracedProgram, traced: JudgedRun) -> None:
    """Raise Untestable if this run says nothing of the GPU."""
    if reason := _why_it_tells_nothing(program, traced):
        program.amend(verdict=None)
        raise Untestable(reason)


def _why_it_tells_nothing(program: TracedProgram, traced: JudgedRun) -> str | None:
    recording, summary = traced.recording, traced.judged.trace
    if summary.verdict == "pass" and endings.has_left_all_work_running(summary.program, recording, traced.outcome):
        return _IN_THE_BACKGROUND
    recent = (call for calls in recording.rings.values() for call in calls)
    if recording.cases or recording.ranks or any(map(suspect.is_an_op, recent)):
        return None
    if summary.verdict == "error":
        reason = f"the program failed before any torch op of it was seen ({summary.message})"
    elif summary.verdict == "pass" and program.draft.run.settings.check:
        reason = "the program ended well, but no torch op of it was seen, so no value was checked"
    else:
        return None
    return ". ".join([reason, *program.why_not_traced(traced)])


def worth_replaying(verdict: Verdict | None, message: str) -> bool:
    """Return whether a replay could show more. An overflow is no kernel's fault, and what was slow stays slow."""
    return verdict in ("hang", "crash", "error", "wrong") or (
        verdict == "unsupported" and messages.a_flag_may_cure(message)
    )


def _replay_suspect(program: TracedProgram, traced: JudgedRun, *, shrink: bool) -> None:
    call, summary = traced.judged.suspect, traced.judged.trace
    if call is None or summary.verdict is None or not worth_replaying(summary.verdict, summary.message):
        return
    reproduced = False
    if recorded_cases.replays_of(call, traced.recording):
        announce(program, call)
        with replays(program, call, traced.recording, summary.verdict) as replay:
            reproduced = replay.in_any_way(shrink=shrink)
            if not reproduced and program.draft.run.settings.save_inputs:
                reproduced = replay_on_saved_inputs(program, traced, replay.runner) is not None
    program.amend(reproduced=reproduced)
    if not reproduced and summary.verdict in FAILURES:
        has_saved = program.draft.run.settings.save_inputs
        repeats = sum(row.repeats or 0 for row in program.draft.result("running").cases)
        finding = unreplayed_finding(traced, call, summary.verdict, repeats, offer_saving=not has_saved)
        program.draft.set_finding("program", finding)


def _replay_caught(program: TracedProgram, traced: JudgedRun, call: Call, *, shrink: bool) -> None:
    name = f"The caught error of {call.op}"
    if not recorded_cases.replays_of(call, traced.recording):
        program.amend(f"{name} was not searched: {_why_no_replay(call)}.")
        return
    announce(program, call)
    with replays(program, call, traced.recording, "error") as replay:
        if not replay.alone(shrink=shrink):
            program.amend(f"{name} was replayed, but no replay showed it.")


def announce(program: TracedProgram, call: Call) -> None:
    where = f", at {frames.short(call.own_line)}" if call.own_line else ""
    program.draft.run.observer.note(f"Replaying {spelled_call(call)}{where}.")


def _why_no_replay(call: Call) -> str:
    if not suspect.is_an_op(call):
        return "it is no op that could be replayed"
    if is_compiled_work(call):
        return "torch.compile generated it, so it runs only in the program"
    if not call.op.startswith("aten."):
        return "it cannot be replayed, because the program or one of its libraries defines it"
    return "it cannot be replayed, because its arguments are more than dense tensors and plain values"


def unreplayed_finding(
    traced: JudgedRun, call: Call, verdict: Verdict, repeats: int, *, offer_saving: bool
) -> Finding:
    """Return the finding for a failure that no replay showed. Its case is the whole program."""
    outcome, summary = traced.outcome, traced.judged.trace
    if recorded_cases.replays_of(call, traced.recording):
        looped = f", nor {repeats:,} repeats in a loop" if repeats else ""
        note = f"No replay of the op showed it{looped}: the failure needs more than shapes, or is too rare."
        if offer_saving and as_aten(call):
            note += " --save-inputs runs the program once more, and replays the op on its real data."
    else:
        note = f"{summary.suspect.op if summary.suspect else call.op}: {_why_no_replay(call)}."
    case = replace(traced.case, params=traced.case.params | {"name": "the program"})
    processes = summary.stall.processes if summary.stall and outcome.timed_out else ()
    stuck = next((process for process in processes if process.pid == call.pid), None)
    return Finding(
        verdict=verdict,
        phase="op",
        message=summary.message,
        start=case,
        smallest=case,
        failures=1,
        runs=1,
        notes=(note,),
        stack=traceback_text(stuck) if stuck else traced.recording.dumps.get(call.pid, "").strip() or outcome.stack,
        process=outcome.survivor or outcome.process,
        kernel_log=outcome.kernel_log,
    )
