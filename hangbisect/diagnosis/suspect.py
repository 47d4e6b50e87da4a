"""Which op is to blame for a program's failure, if any is."""

import itertools
import re
from collections.abc import Iterator

from msgspec.structs import replace

from hangbisect.diagnosis import endings
from hangbisect.diagnosis.recording import Ended, Raised, Recording, UncaughtError, Value
from hangbisect.model import messages
from hangbisect.model.call import Call
from hangbisect.model.outcome import Outcome
from hangbisect.under_test.common import ring, trace_files

# An op is taking unusually long once it has taken this many times as long as the same call did before.
_TIMES_THE_USUAL = 10


def raised_calls(recording: Recording) -> list[Call]:
    """Return every recorded op that raised, oldest first."""
    logged = [
        replace(e.call, pid=e.pid, began=e.time, error=e.error, state=ring.RAISED) for e in recording.events(Raised)
    ]
    recent = [call for calls in recording.rings.values() for call in calls if call.state == ring.RAISED]
    last = {(call.pid, call.op, call.lines, call.error): call for call in [*logged, *recent]}
    return sorted(last.values(), key=lambda call: call.began)


def suspect_of(recording: Recording, outcome: Outcome) -> Call | None:
    """Return the op in which the program hung, crashed or raised the exception that ended it."""
    if outcome.fatal:
        return _at_power_cut(recording)
    if outcome.stuck_op:
        return _stuck_op(recording, outcome)
    failed = endings.first_to_fail(recording) if outcome.status else None
    if failed is None:
        return None
    has_crashed = endings.crash_reason(recording, failed)
    if not has_crashed and (death := endings.uncaught_error(recording, failed)):
        return call_behind(death, recording)
    return in_flight_at_crash(recording, failed) if has_crashed or (outcome.status or 0) < 0 else None


def call_behind(death: UncaughtError, recording: Recording) -> Call | None:
    """Return the op that raised this exception or its cause, or the GPU error in whose handler it was raised.

    They are matched by text, since a worker's error is raised again in its parent, and under another type.
    """
    for call in reversed(raised_calls(recording)):
        kind, _, text = (call.error or "").partition(": ")
        handled = death.while_handling if messages.is_gpu_error(call.error or "") else ""
        if call.began <= death.time and (text or kind) in death.with_causes + handled:
            return call
    return None


def in_flight(recording: Recording, pid: int) -> Iterator[Call]:
    """Yield the process's ops that have not ended, except those that are only queued behind a collective."""
    return (call for call in recording.rings.get(pid, ()) if call.state == ring.IN_FLIGHT and not call.behind)


def in_flight_at_crash(recording: Recording, pid: int) -> Call | None:
    """Return the op of the Python thread that crashed, or any op if it was a thread of the GPU's runtime."""
    dump = recording.dumps.get(pid, "")
    report = dump.rpartition(messages.FATAL_ERROR)[2] if messages.FATAL_ERROR in dump else ""
    crashed = re.search(r"^Current thread (0x[0-9a-f]+)", report, re.MULTILINE)
    own = (call for call in in_flight(recording, pid) if not crashed or call.thread in (None, int(crashed[1], 16)))
    return next(own, None)


def in_flight_at_ctrl_c(recording: Recording, outcome: Outcome) -> Call | None:
    """Return the op that was stuck when the user stopped the program, or None if its time was not unusual."""
    call = _stuck_op(recording, outcome)
    if call is None or not is_an_op(call) or is_usual_time(call, recording.last_time - call.began, recording):
        return None
    return call


def _stuck_op(recording: Recording, outcome: Outcome) -> Call | None:
    """Return the op that the supervisor saw stuck. Ctrl-C may have ended it since."""
    pid, number = outcome.stuck_op or (0, 0)
    return next((call for call in recording.rings.get(pid, ()) if call.number == number), None)


def is_usual_time(call: Call, seconds: float, recording: Recording) -> bool:
    """Return whether the same call has ended before, in a time that makes `seconds` nothing unusual.

    Only starts are recorded, so a call is taken to have lasted until its thread began the next one.
    """
    of_its_thread = [known for known in recording.rings.get(call.pid, ()) if known.thread == call.thread]
    times = sorted(
        following.began - known.began
        for known, following in itertools.pairwise(of_its_thread)
        if known.began < call.began and (known.op, known.args) == (call.op, call.args)
    )
    return bool(times) and seconds < _TIMES_THE_USUAL * times[len(times) // 2]


def _at_power_cut(recording: Recording) -> Call | None:
    """Return the last op that is known to have begun. Only the list of cases was synced, so rings may be older."""
    ended = {event.pid for event in recording.events(Ended)}
    flying = [call for pid in recording.rings.keys() - ended for call in in_flight(recording, pid)]
    return max([*recording.cases[-1:], *flying], key=lambda call: call.began, default=None)


def bad_value(recording: Recording) -> Value | None:
    """Return the first bad value that `--check` found.

    A wrong result takes priority, since it may cause an overflow.
    """
    return min(recording.events(Value), key=lambda value: (value.kind != "wrong", value.time), default=None)


def is_an_op(call: Call) -> bool:
    """Return False for the records that stand for the import of torch, or for GPU work that is no op."""
    return call.op not in (trace_files.IMPORT, trace_files.UNSEEN)
