"""One run of a traced program, as the `trace` of a result."""

import re
from dataclasses import dataclass

from msgspec.structs import replace

from hangbisect.diagnosis import frames, rank_table, suspect
from hangbisect.diagnosis.recording import Recording, Reference, Value
from hangbisect.diagnosis.stall import diagnose, unseen_work
from hangbisect.model import messages
from hangbisect.model.call import Call, spelled_call, spelled_op
from hangbisect.model.outcome import Outcome, Verdict, without_numbers
from hangbisect.model.results import Checked, Stall, Trace, TracedOp
from hangbisect.under_test.common import trace_files

_LAST_OPS = 12
_MOST_CAUGHT = 20
_VERDICT_OF_A_VALUE: dict[str, Verdict] = {"wrong": "wrong", "overflow": "overflow", "undefined": "nan"}
# Composite ops that ask whether a dispatch mode is active, and then call other kernels, or these in another way.
_OTHER_PATH_UNDER_TRACE = re.compile(
    r"linalg_|_linalg|max_pool|attention|^aten\.(add)?b?mm\.|^aten\.(sort|kthvalue|cumprod)\."
)


@dataclass(frozen=True)
class Failure:
    verdict: Verdict
    message: str
    call: Call | None


@dataclass(frozen=True)
class ProgramVerdict:
    trace: Trace
    suspect: Call | None
    survived: tuple[
        Call, ...
    ]  # GPU errors that it caught, and crashes of its children: one for each op and message
    value: Value | None  # the bad value that is the verdict

    @property
    def failure(self) -> Failure | None:
        """A program that catches the GPU's error, or loses a worker, has not done its work either."""
        if self.trace.verdict and self.trace.verdict != "pass":
            return Failure(self.trace.verdict, self.trace.message, self.suspect)
        return next((Failure("error", call.error or "", call) for call in self.survived), None)


def judge_program(
    program: tuple[str, ...], recording: Recording, outcome: Outcome, last_standing: Stall | None
) -> ProgramVerdict:
    blamed = suspect.suspect_of(recording, outcome)
    stall = diagnose(outcome.snapshot, recording, blamed) if outcome.snapshot else last_standing
    verdict, message = _ending(recording, outcome, blamed)
    notes = []
    value = suspect.bad_value(recording)
    if value and value.kind != "wrong" and (blamed or outcome.timed_out):
        notes.append(f"Before that, {spelled_call(value.call)} at {value.call.own_line}: {value.words}.")
        value = None
    if value:
        notes += [f"After that, the program failed: {message}."] * outcome.failed
        blamed = replace(value.call, pid=value.pid, began=value.time)
        verdict, message = _VERDICT_OF_A_VALUE[value.kind], value.words
    if blamed and _OTHER_PATH_UNDER_TRACE.search(blamed.op) and not value:
        notes.append(
            "Under trace torch may run another kernel for this op, so untraced the program may fail in another way."
        )
    if blamed and outcome.fatal:
        notes.append("After a power cut the suspect is a guess: the last op that is known to have begun.")
    crashes = suspect.outlived_crashes(recording, outcome)
    caught = [*crashes, *_caught(recording, blamed)]
    trace = Trace(
        program=program,
        verdict=verdict,
        message=message,
        suspect=_traced(blamed, recording) if blamed else None,
        last_ops=tuple(_traced(call, recording) for call in _last_ops(recording, outcome, blamed)),
        stall=stall,
        ranks=rank_table.rows(recording),
        caught=tuple(_traced(call, recording) for call in caught[:_MOST_CAUGHT]),
        checked=_checked(recording, value),
        kernel_log=outcome.kernel_log,
        notes=tuple(notes),
    )
    searched = [call for call in caught if call in crashes or messages.is_gpu_error(call.error or "")]
    distinct = {(call.op, without_numbers(call.error or "")): call for call in searched}
    return ProgramVerdict(trace, blamed, tuple(distinct.values()), value)


def _ending(recording: Recording, outcome: Outcome, blamed: Call | None) -> tuple[Verdict | None, str]:
    if outcome.stopped_for == "user":
        return None, outcome.message
    pid = suspect.first_to_fail(recording) if outcome.status else None
    message = (blamed and blamed.error) or outcome.message
    if pid is not None and pid != suspect.main_pid(recording) and outcome.verdict != "hang":
        rank, words = recording.rank_of(pid), suspect.last_words(recording, pid)
        who = f"process {pid}" if rank is None else f"rank {rank}"
        message = f"{who} died: {words}" if words else f"{who} was the first to end, and said nothing"
    if outcome.status and not blamed and (differing := rank_table.disagreement(recording)):
        message += f"; {differing[0]}"
    if pid is not None and not blamed and (line := suspect.crashed_at(recording, pid)):
        message += f" at {frames.short(line)}"
    is_out_of_memory = outcome.verdict == "error" and messages.OUT_OF_MEMORY.search(message)
    return "oom" if is_out_of_memory else outcome.verdict, message


def _caught(recording: Recording, blamed: Call | None) -> list[Call]:
    """One for each op, line and message, the GPU's first."""
    distinct = {(c.op, c.lines, without_numbers(c.error or "")): c for c in suspect.raised_calls(recording)}
    if blamed:
        distinct.pop((blamed.op, blamed.lines, without_numbers(blamed.error or "")), None)
    fatal = {suspect.last_words(recording, call.pid) for call in distinct.values()}
    caught = (call for call in distinct.values() if call.error not in fatal)
    return sorted(caught, key=lambda call: not messages.is_gpu_error(call.error or ""))


def _last_ops(recording: Recording, outcome: Outcome, blamed: Call | None) -> list[Call]:
    if blamed is None:
        latest = max(recording.rings.values(), key=lambda calls: calls[-1].began if calls else 0, default=())
        failed = suspect.first_to_fail(recording) if outcome.status else None
        calls = recording.rings.get(failed or 0, latest)
        return [call for call in calls if call.launches][-_LAST_OPS:]
    known = recording.rings.get(blamed.pid, recording.cases)
    before = [call for call in known if call.launches and call.began < blamed.began]
    is_listed = before and (before[-1].op, before[-1].lines) == (blamed.op, blamed.lines) and not blamed.number
    return [*before[: -1 if is_listed else None], blamed][-_LAST_OPS:]


def _traced(call: Call, recording: Recording) -> TracedOp:
    spelled = unseen_work(call) if call.op == trace_files.UNSEEN else spelled_call(call)
    lines = call.lines or call.forward_lines
    return TracedOp(
        spelled_op(call.op),
        spelled,
        call.line,
        lines[1:],
        call.module,
        next(reversed(call.forward_lines), None),
        recording.rank_of(call.pid),
        call.error,
    )


def _checked(recording: Recording, value: Value | None) -> Checked | None:
    references = recording.events(Reference)
    if not references:
        return None
    unchecked = [reference.op for reference in references if not reference.checked]
    return Checked(
        len(references) - len(unchecked), len(unchecked), tuple(sorted(set(unchecked))), value.fits if value else ()
    )
