"""The one verdict on a run of a program, drawn from its exit status, processes, threads, ops and checks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from hangbisect.diagnosis import endings, frames, inner_failures, rank_table, suspect
from hangbisect.diagnosis.failure import Failure
from hangbisect.diagnosis.recording import Died, FailedTest, Recording, Reference, Unchecked, Value
from hangbisect.diagnosis.stall import diagnose, unseen_work
from hangbisect.model import messages
from hangbisect.model.call import Call, device_of, spelled_call, spelled_op
from hangbisect.model.outcome import Outcome, Verdict, without_numbers
from hangbisect.model.results import Checked, Stall, Trace, TracedOp
from hangbisect.under_test.common import trace_files
from hangbisect.under_test.os import exits

__all__ = ["Failure", "ProgramVerdict", "error_key", "judge_program"]

_LAST_OPS = 12
_MOST_CAUGHT = 20
_VERDICT_OF_A_VALUE: dict[str, Verdict] = {"wrong": "wrong", "overflow": "overflow", "undefined": "nan"}
# Composite ops that ask whether a dispatch mode is active, and then call other kernels, or these in another way.
_OTHER_PATH_UNDER_TRACE = re.compile(
    r"linalg_|_linalg|max_pool|attention|^aten\.(add)?b?mm\.|^aten\.(sort|kthvalue|cumprod)\."
)


@dataclass(frozen=True)
class ProgramVerdict:
    """What one run of a program showed.

    trace: the run as the result shows it. Its verdict is None if the user stopped it before anything failed.
    failure: what a remedy has to cure. None only for a true pass, or for a run that the user stopped with nothing
        failing or stuck. It is the trace's own failure, unless that names no op and came after a fault that does.
    suspect: the op that `trace.suspect` names.
    survived: the ops with a GPU error, a crash or no end that did not end the program, one for each op and
        message. The first may be the suspect too.
    in_flight: the op that had been running for unusually long when the user stopped the program. Unless
        something had failed before, it is the suspect, and `failure` is a hang that never reached its deadline.
    value: the bad value that `--check` found, if that is the verdict.
    last_op: the last op of the process that failed.
    """

    trace: Trace
    failure: Failure | None
    suspect: Call | None
    survived: tuple[Call, ...]
    in_flight: Call | None
    value: Value | None
    last_op: Call | None


def judge_program(
    program: tuple[str, ...], recording: Recording, outcome: Outcome, last_stall: Stall | None = None
) -> ProgramVerdict:
    """Return the verdict on one run. For a run that was not traced, `recording` is empty.

    `last_stall` is where the program was when it was last sampled, during a silence or at Ctrl-C.
    """
    is_stopped = outcome.stopped_for == "user"
    ending = _failure_at_the_end(recording, outcome)
    faults = _survived_faults(recording, outcome, ending)
    shown, notes = _first_failure(recording, outcome, ending, faults)
    value = suspect.bad_value(recording)
    if value and value.kind != "wrong" and shown and (shown.call or outcome.timed_out):
        notes.append(f"Before that, {spelled_call(value.call)} at {value.call.own_line}: {value.message}.")
        value = None
    if value:
        notes = [f"The program went on from that value, and then failed: {shown.message}."] if shown else []
        call = replace(value.call, pid=value.pid, began=value.time)
        shown = Failure(_VERDICT_OF_A_VALUE[value.kind], value.message, call)
    elif shown:
        notes += _doubts(shown, outcome)
    elif not is_stopped:
        notes += _unseen_ends(program, recording, outcome)

    in_flight = suspect.in_flight_at_ctrl_c(recording, outcome) if is_stopped else None
    blamed = shown.call if shown else in_flight
    stuck_op = ending.call if ending else in_flight
    survived = {error_key(fault.call): fault.call for fault in faults if fault.call}
    last_ops = _last_ops(recording, outcome, blamed)
    trace = Trace(
        program=program,
        verdict=shown.verdict if shown else None if is_stopped else "pass",
        message=shown.message if shown else outcome.message,
        suspect=_traced(blamed, recording) if blamed else None,
        last_ops=tuple(_traced(call, recording) for call in last_ops),
        stall=diagnose(outcome.snapshot, recording, stuck_op) if outcome.snapshot else last_stall,
        ranks=rank_table.rows(recording),
        caught=tuple(_traced(call, recording) for call in _caught(recording, ending, faults)[:_MOST_CAUGHT]),
        checked=_checked(recording, value),
        kernel_log=None if value or not shown else outcome.kernel_log,
        notes=tuple(notes),
        seconds=round(outcome.seconds, 1),
    )
    failure = shown if blamed else next((fault for fault in faults if fault.call), shown)
    if in_flight and not failure:
        failure = Failure("hang", f"it was stopped in {spelled_op(in_flight.op)}, which had not ended", in_flight)
    return ProgramVerdict(
        trace, failure, blamed, tuple(survived.values()), in_flight, value, next(reversed(last_ops), None)
    )


def error_key(call: Call) -> tuple[str, str]:
    """Return a key that is equal for calls that failed alike: the op, and the message without its numbers."""
    return call.op, without_numbers(call.error or "")


def _failure_at_the_end(recording: Recording, outcome: Outcome) -> Failure | None:
    """Return the failure that the exit status or a deadline shows."""
    if outcome.passed or outcome.stopped_for == "user":
        return None
    call = suspect.suspect_of(recording, outcome)
    pid = endings.first_to_fail(recording) if outcome.status else None
    verdict, message = outcome.verdict, (call and call.error) or outcome.message
    death = endings.uncaught_error(recording, pid)
    if death and verdict == "error" and not call and not outcome.stack:
        message = death.message.removeprefix("AssertionError: ")  # a test runner keeps it from stderr
        message += "".join(f", in {failed.test}" for failed in recording.events(FailedTest)[:1])
    if pid is not None and verdict == "error" and endings.crash_reason(recording, pid):
        verdict = "crash"  # a shell or a parent passed it on as an exit code
    if pid is not None and pid != endings.main_pid(recording) and verdict != "hang":
        who, cause = endings.process_name(recording, pid), endings.cause_of_death(recording, pid)
        message = f"{who} died: {cause}" if cause else f"{who} was the first to end, and said nothing"
    if outcome.status and not call and (differing := rank_table.disagreement(recording)):
        message += f"; {differing[0]}"
    if pid is not None and not call:
        message += frames.at(endings.crashed_at(recording, pid))
    return Failure(
        "oom" if verdict == "error" and messages.OUT_OF_MEMORY.search(message) else verdict, message, call
    )


def _survived_faults(recording: Recording, outcome: Outcome, ending: Failure | None) -> list[Failure]:
    """Return the GPU errors, crashes and stuck ops other than the one that ended the program, oldest first."""
    # When a run is stopped, its processes are ended wherever they are.
    ran_to_its_end = outcome.stopped_for is None and not outcome.fatal
    faults = inner_failures.faults(recording, with_unfinished_ops=ran_to_its_end)
    last = ending.call if ending else None
    return [fault for fault in faults if not (last and fault.call and _is_a_repeat(fault.call, last))]


def _is_a_repeat(call: Call, other: Call) -> bool:
    """Return whether both are the same call, or failed in the same way at the same line."""
    is_same_call = (call.pid, call.began) == (other.pid, other.began)
    return is_same_call or (call.lines, error_key(call)) == (other.lines, error_key(other))


def _first_failure(
    recording: Recording, outcome: Outcome, ending: Failure | None, faults: list[Failure]
) -> tuple[Failure | None, list[str]]:
    """Return the failure that the result leads with, and notes on how the program ended after it."""
    printed = [Failure(*outcome.printed_failure, None)] if outcome.printed_failure else []
    if outcome.stopped_for == "user":
        return next(iter([*faults, *printed]), None), []
    if ending is None:
        first = next(iter([*faults, *inner_failures.other_errors(recording), *printed]), None)
        return first, [
            "The program went on, or was behind a shell: the command's exit code was 0."
        ] if first else []
    if ending.call or outcome.timed_out or outcome.fatal:
        return ending, []
    # An exception of the program's own may have nothing to do with a GPU error that it caught before.
    death = endings.uncaught_error(recording, endings.first_to_fail(recording))
    has_own_error = death is not None and not endings.OF_A_CHILD.search(death.with_causes)
    causes = [fault for fault in faults if fault.call and not (has_own_error and fault.verdict == "error")]
    if causes:
        return causes[0], [f"After that, the program ended with {_status(outcome)}."]
    return ending, []


def _unseen_ends(program: tuple[str, ...], recording: Recording, outcome: Outcome) -> Iterator[str]:
    """Yield a note for each Python that did the work of a program that passed, and was not seen to end well."""
    for pid in inner_failures.ended_unseen(recording):
        who = endings.process_name(recording, pid).capitalize()
        if pid in outcome.left_running:
            yield f"{who} ran ops, and was still running when the command ended, so hangbisect killed it."
        elif not endings.is_python(program):
            yield (
                f"{who} ran ops, and then was killed or called os._exit. "
                "The command's exit code may hide that: run that Python by itself to tell."
            )


def _status(outcome: Outcome) -> str:
    status = outcome.status or 0
    return exits.crash_name(status) or f"exit code {status}"


def _doubts(failure: Failure, outcome: Outcome) -> list[str]:
    """Return notes that warn where the failure or its suspect may be misleading."""
    call, notes = failure.call, []
    if call and messages.may_be_a_bad_index(call.op, failure.message):
        notes.append("Most likely an index is out of range: that is how a GPU reports one. --save-inputs tells.")
    if call and _OTHER_PATH_UNDER_TRACE.search(call.op):
        notes.append(
            "Under trace torch may run another kernel for this op, so untraced the program may fail in another way."
        )
    if messages.NO_INPUT.search(failure.message):
        notes.append("It asked for input, and got none. Give it a file as its stdin, with `< answers.txt`.")
    if call and outcome.fatal:
        notes.append("After a power cut the suspect is a guess: the last op that is known to have begun.")
    return notes


def _caught(recording: Recording, ending: Failure | None, faults: list[Failure]) -> list[Call]:
    """Return the failed ops that the program survived, one for each op, line and message, with GPU errors first."""
    raised = suspect.raised_calls(recording)
    fatal = {endings.cause_of_death(recording, pid) for pid in {call.pid for call in raised}}
    last = ending.call if ending else None
    caught = [call for call in raised if call.error not in fatal and not (last and _is_a_repeat(call, last))]
    calls = [*(fault.call for fault in faults if fault.call), *caught]
    return list({(call.lines, error_key(call)): call for call in calls}.values())


def _last_ops(recording: Recording, outcome: Outcome, blamed: Call | None) -> list[Call]:
    """Return the last ops of the process that failed, up to the suspect."""
    if blamed is None:
        latest = max(recording.rings.values(), key=lambda calls: calls[-1].began if calls else 0, default=())
        calls = recording.rings.get(_failed_process(recording, outcome) or 0, latest)
        return [call for call in calls if call.launches][-_LAST_OPS:]
    known = recording.rings.get(blamed.pid, recording.cases)
    before = [call for call in known if call.launches and call.began < blamed.began]
    is_listed = before and (before[-1].op, before[-1].lines) == (blamed.op, blamed.lines) and not blamed.number
    return [*before[: -1 if is_listed else None], blamed][-_LAST_OPS:]


def _failed_process(recording: Recording, outcome: Outcome) -> int | None:
    """Return the process behind a failing exit or, after an exit with 0, one that died all the same."""
    if outcome.status:
        return endings.first_to_fail(recording)
    if not outcome.passed:
        return None
    return next(iter([*endings.crashed(recording), *(death.pid for death in recording.events(Died))]), None)


def _traced(call: Call, recording: Recording) -> TracedOp:
    spelled = unseen_work(call) if call.op == trace_files.UNSEEN else spelled_call(call)
    if call.region:
        spelled += f", in the compiled {call.region.function}"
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
        call.passed_before or 0,
    )


def _checked(recording: Recording, value: Value | None) -> Checked | None:
    references = recording.events(Reference)
    unseen = [event.what for event in recording.events(Unchecked)]
    if not references and not unseen:
        return None
    if any(device_of(call) != "cpu" for call in recording.cases):
        unseen.append("any kernel that is launched outside torch's ops and Triton")
    unchecked = [reference.op for reference in references if not reference.checked]
    return Checked(
        compared=len(references) - len(unchecked),
        without_reference=len(unchecked),
        ops_without_reference=tuple(sorted(set(unchecked))),
        fits=value.fits if value else (),
        not_checked=tuple(dict.fromkeys(unseen)),
    )
