"""`fix`: trace the program, work around what fails, and run it again, until it ends well."""

import os
import re
import shlex
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hangbisect.case import Case, Change
from hangbisect.errors import Interrupted
from hangbisect.machine import messages
from hangbisect.ops.shapes import find_dtype
from hangbisect.outcome import Outcome, Verdict
from hangbisect.probing.cache import CachedProbe
from hangbisect.results import Fix
from hangbisect.search.conclusion import Conclusion
from hangbisect.search.search import Search
from hangbisect.search.space import Effort, Rigor
from hangbisect.settings import Stack
from hangbisect.store import attachments, folder
from hangbisect.store.records import Void
from hangbisect.supervisor.secrets import names_in, placeholder
from hangbisect.trace import cases, frames
from hangbisect.trace.generic import device_of, tensors_in
from hangbisect.trace.record import Call
from hangbisect.tracer import ring
from hangbisect.workarounds.overflow import overflow_workaround
from hangbisect.workarounds.text import workaround_text
from hangbisect.workarounds.workaround import Workaround, flags_workaround, harm_of
from hangbisect.workflows import trace, workaround
from hangbisect.workflows.draft import ResultDraft
from hangbisect.workflows.replay import replays
from hangbisect.workflows.saved_inputs import replay_on_saved_inputs
from hangbisect.workflows.search_space import space_of
from hangbisect.workflows.traced_program import Traced, TracedProgram, traced_program

_MOST_WORKAROUNDS = 12
# A passing run of a program may take far longer than a failing one.
_COST_OF_A_FAILING_RUN = 4.0


class _Mend(NamedTuple):
    workaround: Workaround
    call: Call | None  # the op that failed, if one did
    finding: Hashable = None


class _Failure(NamedTuple):
    verdict: Verdict
    message: str
    call: Call | None


def fix(draft: ResultDraft, index: int, stack: Stack) -> None:
    run = draft.run
    run.observer.note("fix runs the program more than once, so a file that it writes may be written again.")
    mends: list[_Mend] = []
    draft.fix = Fix(False, None, 0, ())
    with traced_program(draft, index, stack) as program:
        case = program.case(run.job.program)
        try:
            while len(mends) <= _MOST_WORKAROUNDS:
                traced = program.run(
                    case, f"Running the program again, now {mends[-1].workaround.words}." if mends else ""
                )
                failure = _failure_of(traced)
                if failure or not mends:
                    program.show(traced)
                if failure is None:
                    draft.fix = _account(program, mends, case, works=_has_worked(program, traced, mends))
                    return
                draft.trace = draft.trace and replace(draft.trace, verdict=failure.verdict, message=failure.message)
                trace.require_an_op(program, traced)
                if traced.summary.caught_on_the_gpu:
                    run.stop.leave_ctrl_c_to_the_program()
                run.stop.check()
                mend = _mend(program, traced, failure, mends)
                if mend is None:
                    return
                mends.append(mend)
                case = _with_workarounds(program, traced, mends)
        finally:
            if not draft.fix.works:
                draft.fix = _account(program, mends, case, works=False)


def _failure_of(traced: Traced) -> _Failure | None:
    summary = traced.summary
    if summary.trace.verdict not in ("pass", None):
        return _Failure(summary.trace.verdict or "error", summary.trace.message, summary.suspect)
    # A program that catches the GPU's error has not done its work.
    return next((_Failure("error", call.error or "", call) for call in summary.caught_on_the_gpu), None)


def _has_worked(program: TracedProgram, traced: Traced, mends: Sequence[_Mend]) -> bool:
    """A server never ends, so it has worked if the user stopped it after each op that had failed had run."""
    run = program.draft.run
    if traced.outcome.passed:
        return True
    ran = {(call.op, call.lines, repr(call.args)) for call in traced.recording.cases}
    is_stuck = any(call.state == ring.IN_FLIGHT for calls in traced.recording.rings.values() for call in calls)
    needed = [mend.call and (mend.call.op, repr(mend.call.args)) for mend in mends]
    if mends and not is_stuck and {(op, args) for op, _, args in ran}.issuperset(needed):
        run.stop.leave_ctrl_c_to_the_program()
        return True
    run.journal.append(Void(traced.run.probe, "stopped before it showed anything"))
    raise Interrupted("the program was stopped before it had shown whether it works")


def _mend(program: TracedProgram, traced: Traced, failure: _Failure, mends: Sequence[_Mend]) -> _Mend | None:
    call = failure.call
    is_back = call is not None and any(m.call and (m.call.op, m.call.args) == (call.op, call.args) for m in mends)
    if call and failure.verdict == "overflow" and not is_back:
        dtypes = (find_dtype(tensor["dtype"]) for tensor in tensors_in(call.args))
        return _Mend(overflow_workaround(call.op, next(filter(None, dtypes), "fp16")), call)
    if not trace.worth_replaying(failure.verdict, failure.message):
        return None
    if call and not is_back and cases.replays_of(call, traced.recording):
        reproduced, mend = _mend_the_op(program, traced, failure, call)
        program.amend(reproduced=reproduced)
        if reproduced:
            return mend
    if failure.verdict == "error" and not messages.is_gpu_error(failure.message):
        program.amend("That error is not the GPU's, so no flag was tried.")
        return None
    cure = _flags_that_cure(program, traced)
    if cure is None:
        program.amend("None of the flags made the program run to its end.")
        return None
    return _Mend(flags_workaround(cure, f"a {failure.verdict} in the program"), call)


def _mend_the_op(
    program: TracedProgram, traced: Traced, failure: _Failure, call: Call
) -> tuple[bool, _Mend | None]:
    """Whether a replay shows the failure, and a workaround under which that replay passes. Nothing is shrunk."""
    draft = program.draft
    trace.announce(program, call)
    with replays(program, call, traced.recording, failure.verdict) as replay:
        if replay.alone(shrink=False):
            start = draft.row(draft.next_row - 1).case if draft.next_row else None
        elif draft.run.settings.save_inputs and (saved := replay_on_saved_inputs(program, traced, replay.runner)):
            if saved.programs_mistake:
                return True, None
            start = saved.start
        else:
            return False, None
        if start is None or replay.runner.failed_control:
            return False, None
        probe = CachedProbe(replay.runner, None)
        space = space_of(start, replay.runner.machine, draft.run.settings)
        found = workaround.verified(draft, probe, replay.runner, start, None, space.remedies + space.last_resorts)
    if found is None:
        program.amend("No workaround made that op pass with right values.")
        return True, None
    return True, _Mend(found, call, replay.shown_by and replay.shown_by.key)


def _flags_that_cure(program: TracedProgram, failed: Traced) -> Change | None:
    """The search for cures, with the program itself as the probe."""
    draft, unserved = program.draft, [failed]

    def probe(case: Case, rigor: Rigor) -> Outcome:
        flags = Change(
            {
                name: case.env.get(name)
                for name in sorted(case.env.keys() | failed.case.env.keys())
                if case.env.get(name) != failed.case.env.get(name)
            },
            {},
        )
        traced = (
            unserved.pop()
            if unserved
            else program.run(case, f"Running the program with {str(flags) or 'no change'}.")
        )
        draft.run.stop.check()
        failure = _failure_of(traced)
        return (
            replace(traced.outcome, verdict=failure.verdict, message=failure.message) if failure else traced.outcome
        )

    machine = (
        draft.machine if draft.machine.gpu else replace(program.runner.machine, device=_device_of(failed, program))
    )
    effort = Effort(lambda: _COST_OF_A_FAILING_RUN, confirm=False)
    found: list[Change] = []

    def stop_at_the_first(conclusion: Conclusion) -> None:
        found.extend(conclusion.finding.cures)

    Search(
        failed.case, space_of(failed.case, machine, draft.run.settings), probe, effort, stop_at_the_first
    ).find_cures()
    return min(found, key=harm_of, default=None)


def _device_of(traced: Traced, program: TracedProgram) -> str:
    on_gpu = any(device_of(call).startswith("cuda") for call in traced.recording.cases)
    return program.draft.run.settings.device or (
        "cuda:0" if on_gpu else "cpu" if traced.recording.cases else program.runner.machine.device or "cpu"
    )


def _with_workarounds(program: TracedProgram, traced: Traced, mends: Sequence[_Mend]) -> Case:
    """Write workaround.py, and return the program as it is run under that."""
    draft, job = program.draft, program.draft.run.job
    text, path = workaround_text([mend.workaround for mend in mends], draft.machine), draft.path / "workaround.py"
    folder.write(path, text)
    for mend in mends:
        if finding := draft.finding(mend.finding):
            draft.set_finding(
                mend.finding, replace(finding, workaround=str(path), workaround_words=mend.workaround.words)
            )
    place = os.path.relpath(path, job.cwd) if path.absolute().is_relative_to(job.cwd) else os.path.abspath(path)
    place = f"./{place}" if place.startswith("-") else place
    python = (
        job.program[0]
        if re.fullmatch(r"python[\d.]*", os.path.basename(job.program[0]))
        else traced.recording.program.python or "python3"
    )
    command = [python, *job.program] if job.program[0].endswith(".py") else job.program
    case = program.case([python, place, "--", *command])
    return replace(case, files={place: attachments.attach(draft.run.folder, text.encode())})


def _account(program: TracedProgram, mends: Sequence[_Mend], case: Case, *, works: bool) -> Fix:
    # workaround.py holds no secret, so it takes one from the environment.
    needed = names_in([mend.workaround.change for mend in mends])
    env = program.draft.run.settings.env | {name: placeholder(name) for name in needed}
    flags = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
    command = " ".join([*flags, shlex.join(case.params["command"])]) if works or mends else None
    return Fix(works, command, program.runs, tuple(map(_change_in_words, mends)))


def _change_in_words(mend: _Mend) -> str:
    place = mend.call and (
        f"layer {mend.call.module}" if mend.call.module else frames.short(mend.call.own_line or "")
    )
    return f"{f'{place}: ' if place else ''}{mend.workaround.subject}, now {mend.workaround.words}"
