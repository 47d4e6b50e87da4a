"""Which op is to blame for a program's failure, if any is."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from hangbisect.diagnosis import frames
from hangbisect.diagnosis.recording import Began, Died, Ended, Raised, Recording, Value
from hangbisect.model.call import Call
from hangbisect.model.outcome import Outcome
from hangbisect.under_test.common import ring, trace_files

_FATAL = "Fatal Python error: "
# What a parent says when a child has failed, and what a rank says when another has gone.
_OF_A_CHILD = re.compile(
    "ChildFailed|Process(Exited|Raised)|CalledProcessError|BrokenProcessPool|killed by signal|exited unexpectedly"
)
_OF_A_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|remote process exited|Timed out wait|SignalException|DistNetwork"
)


def main_pid(recording: Recording) -> int | None:
    """The first Python of the program."""
    return next((event.pid for event in recording.events(Began)), None)


def fatal_words(recording: Recording, pid: int) -> str | None:
    """Such as `Segmentation fault`."""
    dump = recording.dumps.get(pid, "")
    return dump.rpartition(_FATAL)[2].partition("\n")[0] if _FATAL in dump else None


def first_to_fail(recording: Recording) -> int | None:
    """Of a program that has failed, the process whose own failure it was. Others may have died of its death."""
    deaths = recording.events(Died)
    main = main_pid(recording)
    of_main = next((death for death in reversed(deaths) if death.pid == main), None)
    if of_main and not _OF_A_CHILD.search(of_main.whole):
        return main
    if main is not None and fatal_words(recording, main):
        return main
    own = [
        death.pid for death in deaths if not _OF_A_CHILD.search(death.whole) and not _OF_A_PEER.search(death.whole)
    ]
    crashed = [pid for pid in recording.dumps if fatal_words(recording, pid)]
    spoke = {death.pid for death in deaths}
    ranks = {rank.pid for rank in recording.ranks.values()}
    vanished = [event.pid for event in recording.events(Ended) if event.pid in ranks - spoke]
    if recording.ranks or of_main or not recording.rings.get(main or 0):
        return next(iter([*own, *crashed, *vanished]), main)
    return main  # it ran ops itself and left without a word, so a child's failure may be one that it got over


def last_words(recording: Recording, pid: int) -> str | None:
    died = next((death.words for death in reversed(recording.events(Died)) if death.pid == pid), None)
    return fatal_words(recording, pid) or died


def raised_calls(recording: Recording) -> list[Call]:
    """Every op that raised, as far as they were kept, oldest first."""
    logged = [
        replace(e.call, pid=e.pid, began=e.time, error=e.error, state=ring.RAISED) for e in recording.events(Raised)
    ]
    recent = [call for calls in recording.rings.values() for call in calls if call.state == ring.RAISED]
    last = {(call.pid, call.op, call.lines, call.error): call for call in [*logged, *recent]}
    return sorted(last.values(), key=lambda call: call.began)


def outlived_crashes(recording: Recording, outcome: Outcome) -> list[Call]:
    """The ops in which a process crashed, while the program went on."""
    crashes = {pid: fatal_words(recording, pid) for pid in recording.dumps}
    ended_it = first_to_fail(recording) if outcome.status else None
    calls = (_at_crash(recording, pid) for pid, words in crashes.items() if words and pid != ended_it)
    return [replace(call, error=f"process {call.pid} crashed: {crashes[call.pid]}") for call in calls if call]


def crashed_at(recording: Recording, pid: int) -> str | None:
    """The user's own line in the thread that crashed."""
    dump = recording.dumps.get(pid, "").rpartition(_FATAL)[2]
    stack = dump.partition("Current thread")[2].partition("\n\n")[0]
    lines = (f"{path}:{number}" for path, number in re.findall(r'File "(.*)", line (\d+)', stack))
    return next(filter(frames.is_users, lines), None)


def suspect_of(recording: Recording, outcome: Outcome) -> Call | None:
    if outcome.fatal:
        return _at_power_cut(recording)
    if not recording.events(Began):
        return _of_format_1(recording, outcome)
    if outcome.stuck_op:
        pid, number = outcome.stuck_op
        return next((call for call in _in_flight(recording, pid) if call.number == number), None)
    failed = first_to_fail(recording) if outcome.status else None
    if failed is None:
        return None
    death = next((death for death in reversed(recording.events(Died)) if death.pid == failed), None)
    if death and not fatal_words(recording, failed):
        # A worker's error is raised again in its parent, as text.
        uncaught = (
            c for c in reversed(raised_calls(recording)) if _text_of(c) in death.whole and c.began <= death.time
        )
        return next(uncaught, None)
    return _at_crash(recording, failed) if fatal_words(recording, failed) or (outcome.status or 0) < 0 else None


def _text_of(call: Call) -> str:
    """Its error without the type, which a wrapper may change."""
    kind, _, text = (call.error or "").partition(": ")
    return text or kind


def _in_flight(recording: Recording, pid: int) -> Iterator[Call]:
    return (call for call in recording.rings.get(pid, ()) if call.state == ring.IN_FLIGHT and not call.behind)


def _at_crash(recording: Recording, pid: int) -> Call | None:
    """If a thread of Python's crashed, only its own op. A GPU's runtime aborts from a thread of its own."""
    crashed = re.findall(
        r"^Current thread (0x[0-9a-f]+)", recording.dumps.get(pid, "").rpartition(_FATAL)[2], re.MULTILINE
    )
    own = (call for call in _in_flight(recording, pid) if not crashed or call.thread in (None, int(crashed[0], 16)))
    return next(own, None)


def _at_power_cut(recording: Recording) -> Call | None:
    """Only the list of cases was synced, so what is left of the rings may be older than its last."""
    ended = {event.pid for event in recording.events(Ended)}
    flying = [call for pid in recording.rings.keys() - ended for call in _in_flight(recording, pid)]
    return max([*recording.cases[-1:], *flying], key=lambda call: call.began, default=None)


def _of_format_1(recording: Recording, outcome: Outcome) -> Call | None:
    """hangbisect 0.1.0 logged no events, so only an op that is the very last of its process is blamed."""
    last = [calls[-1] for calls in recording.rings.values() if calls and calls[-1].state != ring.DONE]
    return min(last, key=lambda call: call.began, default=None) if outcome.failed else None


def bad_value(recording: Recording) -> Value | None:
    """The first that did not prove healthy. A wrong kernel comes before an overflow, which it may have caused."""
    return min(recording.events(Value), key=lambda value: (value.kind != "wrong", value.time), default=None)


def is_an_op(call: Call) -> bool:
    return call.op not in (trace_files.IMPORT, trace_files.UNSEEN)
