"""`fix`: trace the program, work around what fails, and run it again, until it ends well."""

import math
import os
import re
import shlex
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hangbisect.codegen.workaround_file import workaround_text
from hangbisect.commands import trace
from hangbisect.commands.steps import offer_workaround
from hangbisect.commands.steps.draft import ResultDraft
from hangbisect.commands.steps.program_flags import CameOnlyOnce, flags_that_cure
from hangbisect.commands.steps.replay import replays
from hangbisect.commands.steps.saved_data import replay_on_saved_inputs
from hangbisect.commands.steps.traced_program import Traced, TracedProgram, traced_program
from hangbisect.diagnosis import frames, recorded_cases
from hangbisect.diagnosis.program_verdict import Failure
from hangbisect.diagnosis.recording import Recording
from hangbisect.execution.cache import CachedProbe
from hangbisect.model import messages
from hangbisect.model.call import Call, tensors_in
from hangbisect.model.case import Case
from hangbisect.model.errors import Interrupted
from hangbisect.model.results import Fix
from hangbisect.model.settings import Environment
from hangbisect.model.workaround import Workaround
from hangbisect.ops.families import ATTENTION
from hangbisect.ops.shapes import find_dtype
from hangbisect.remedies.overflow import overflow_workaround
from hangbisect.remedies.search_space import space_of
from hangbisect.store import attachments, folder
from hangbisect.store.records import Void
from hangbisect.under_test.common import ring
from hangbisect.under_test.common.secrets import names_in, placeholder

_MOST_WORKAROUNDS = 12
_NEARLY = 0.75


class _Mend(NamedTuple):
    workaround: Workaround
    call: Call | None  # the op that failed, if one did
    finding: Hashable = None


def fix(draft: ResultDraft, index: int, environment: Environment) -> None:
    run = draft.run
    run.observer.note("fix runs the program more than once, so a file that it writes may be written again.")
    mends: list[_Mend] = []
    draft.fix = Fix(False, None, 0, ())
    with traced_program(draft, index, environment) as program:
        case = program.case(run.job.program)
        try:
            while len(mends) <= _MOST_WORKAROUNDS:
                again = f"Running the program again, now {mends[-1].workaround.description}." if mends else ""
                traced = program.run(case, again)
                failure = traced.failure
                if failure or not mends:
                    program.show(traced)
                if failure is None:
                    works = _has_worked(program, traced, mends)
                    draft.fix = _account(program, mends, case, traced.recording if works else None)
                    return
                draft.trace = draft.trace and replace(draft.trace, verdict=failure.verdict, message=failure.message)
                trace.require_an_op(program, traced)
                if traced.judged.survived:
                    run.stop.leave_ctrl_c_to_the_program()
                run.stop.check()
                mend = _mend(program, traced, failure, mends)
                if mend is None:
                    return
                mends.append(mend)
                case = _with_workarounds(program, traced, mends)
        except CameOnlyOnce as since:
            program.amend("The last failure came only once, so nothing is known to cure it, and it may come again.")
            draft.fix = _account(program, mends, case, since.recording)
        finally:
            if not draft.fix.works:
                draft.fix = _account(program, mends, case, None)


def _has_worked(program: TracedProgram, traced: Traced, mends: Sequence[_Mend]) -> bool:
    """A server never ends, so it has worked if the user stopped it after each op that had failed had run."""
    run, recording = program.draft.run, traced.recording
    if traced.outcome.passed:
        missed = [mend.call for mend in mends if mend.call and not _is_reached(mend.call, recording)]
        if missed:
            program.amend(
                f"With the workaround the program ran to its end, but never came to {missed[0].op}, so it is not "
                "known to work. A second run finds a pipe empty, and may skip what the first had begun."
            )
        return not missed
    is_stuck = any(call.state == ring.IN_FLIGHT for calls in recording.rings.values() for call in calls)
    was_tried = (_is_repeated(mend, recording) or _is_nearly_repeated(mend.call, recording) for mend in mends)
    if mends and not is_stuck and all(was_tried):
        run.stop.leave_ctrl_c_to_the_program()
        return True
    run.journal.append(Void(traced.run.probe, "stopped before it showed anything"))
    raise Interrupted("the program was stopped before it had shown whether it works")


def _seen_calls(recording: Recording) -> list[Call]:
    return [*recording.cases, *(call for calls in recording.rings.values() for call in calls)]


def _is_reached(call: Call, recording: Recording) -> bool:
    """Under a workaround, its line may call other ops."""
    return any(seen.op == call.op or seen.own_line == call.own_line for seen in _seen_calls(recording))


def _is_repeated(mend: _Mend, recording: Recording) -> bool:
    """Whether the call that failed was made again: on arguments of the same sizes, or as other ops at its line."""
    if mend.call is None:
        return False
    sizes = [seen.args for seen in _seen_calls(recording) if seen.op == mend.call.op]
    # Attention is cut before its backend is chosen, so the tracer sees only the pieces.
    if not sizes or any(hook.ops == ATTENTION for hook in mend.workaround.hooks):
        return _is_reached(mend.call, recording)
    return mend.call.args in sizes


def _is_nearly_repeated(call: Call | None, recording: Recording) -> bool:
    """A request seldom has the same length twice, while a server's warm-up is far smaller."""

    def values(one: Call) -> int:
        return sum(math.prod(tensor["shape"]) for tensor in tensors_in(one.args))

    if call is None:
        return False
    alike = (seen for seen in _seen_calls(recording) if (seen.op, seen.lines) == (call.op, call.lines))
    return any(values(seen) >= _NEARLY * values(call) for seen in alike)


def _mend(program: TracedProgram, traced: Traced, failure: Failure, mends: Sequence[_Mend]) -> _Mend | None:
    call = failure.call
    is_back = call is not None and any(m.call and (m.call.op, m.call.args) == (call.op, call.args) for m in mends)
    if call and failure.verdict == "overflow" and not is_back:
        dtypes = (find_dtype(tensor["dtype"]) for tensor in tensors_in(call.args))
        return _Mend(overflow_workaround(call.op, next(filter(None, dtypes), "fp16")), call)
    if not trace.worth_replaying(failure.verdict, failure.message):
        return None
    # A workaround that keeps results wide may itself bring two dtypes together.
    if not mends and messages.WRONG_CALL.search(failure.message):
        program.amend("torch refuses that call's arguments: it is the program's mistake, so nothing was tried.")
        return None
    if call and not is_back and recorded_cases.replays_of(call, traced.recording):
        reproduced, mend = _mend_the_op(program, traced, failure, call)
        program.amend(reproduced=reproduced)
        if reproduced:
            return mend
    if failure.verdict == "error" and not messages.is_gpu_error(failure.message):
        program.amend("That error is not the GPU's, so no flag was tried.")
        return None
    cure = flags_that_cure(program, traced)
    if cure is None:
        program.amend("None of the flags made the program run to its end.")
        return None
    return _Mend(Workaround(f"a {failure.verdict} in the program", cure), call)


def _mend_the_op(program: TracedProgram, traced: Traced, failure: Failure, call: Call) -> tuple[bool, _Mend | None]:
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
        found = offer_workaround.verified(
            draft, probe, replay.runner, start, None, space.remedies + space.last_resorts
        )
    if found is None:
        program.amend("No workaround made that op pass with right values.")
        return True, None
    return True, _Mend(found, call, replay.shown_by and replay.shown_by.key)


def _with_workarounds(program: TracedProgram, traced: Traced, mends: Sequence[_Mend]) -> Case:
    """Write workaround.py, and return the program as it is run under that."""
    draft, job = program.draft, program.draft.run.job
    text, path = workaround_text([mend.workaround for mend in mends], draft.machine), draft.path / "workaround.py"
    folder.write(path, text)
    for mend in mends:
        if finding := draft.finding(mend.finding):
            draft.set_finding(
                mend.finding, replace(finding, workaround=str(path), workaround_words=mend.workaround.description)
            )
    place = os.path.relpath(path, job.cwd) if path.absolute().is_relative_to(job.cwd) else os.path.abspath(path)
    place = f"./{place}" if place.startswith("-") else place
    is_python = re.fullmatch(r"python[\d.]*", os.path.basename(job.program[0]))
    python = job.program[0] if is_python else traced.recording.program.python or "python3"
    command = [python, *job.program] if job.program[0].endswith(".py") else job.program
    case = program.case([python, place, "--", *command])
    return replace(case, files={place: attachments.attach(draft.run.folder, text.encode())})


def _account(program: TracedProgram, mends: Sequence[_Mend], case: Case, working: Recording | None) -> Fix:
    """`working` is the record of the run that showed the program to work."""
    # workaround.py holds no secret, so it takes one from the environment.
    needed = names_in([mend.workaround.change for mend in mends])
    env = program.draft.run.settings.env | {name: placeholder(name) for name in needed}
    flags = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
    command = " ".join([*flags, shlex.join(case.params["command"])]) if working or mends else None
    return Fix(working is not None, command, program.runs, tuple(_change_in_words(m, working) for m in mends))


def _change_in_words(mend: _Mend, working: Recording | None) -> str:
    call, words = mend.call, f"{mend.workaround.subject}, now {mend.workaround.description}"
    if call is None:
        return words
    if working and not _is_repeated(mend, working):
        words += " (the last run made no call of just those sizes)"
    place = f"layer {call.module}" if call.module else frames.short(call.own_line or "")
    return f"{place}: {words}" if place else words
