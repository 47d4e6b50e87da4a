"""Running the traced program under the supervisor, on the user's own terminal."""

import contextlib
import os
import time
from collections.abc import Iterator

from msgspec.structs import replace

from hangbisect.errors import Interrupted, Wedged
from hangbisect.outcome import Outcome
from hangbisect.probing.link import LinkLost, Message
from hangbisect.probing.verdict import Expectation, Observation, judge
from hangbisect.scripts import user_code
from hangbisect.settings import Stack
from hangbisect.trace.record import Recording
from hangbisect.workflows.launch import environment
from hangbisect.workflows.run import Run
from hangbisect.workflows.station import Station

# In the journal: the stack that runs the program, and the entry that the program is.
STACK = 0
PROGRAM = -3
_POLL_SECONDS = 0.25


@contextlib.contextmanager
def program_station(run: Run) -> Iterator[tuple[Station, list[int]]]:
    """A station whose supervisor holds copies of our stdin, stdout and stderr."""
    stdio = [os.dup(fd) for fd in (0, run.observer.program_stdout, 2)]
    try:
        program = user_code.user_case(user_code.RUN, {}, {}, command=list(run.job.program))
        station = Station(run, STACK, Stack(), program, stdio)
        with station.at_work():
            yield station, stdio
    finally:
        for fd in stdio:
            os.close(fd)


def record(station: Station, stdio: list[int], recording: Recording) -> Outcome:
    """How the program ended: from the journal if it has run, and otherwise by running it."""
    run, settings, connection = station.run, station.run.settings, station.connection
    history, case = run.journal.history, station.starting(station.first)
    if done := history.runs_of(STACK, case):
        return history.outcomes[done[-1]]
    station.require_health()
    env = environment(connection, case.env) | recording.prepare(connection.names, run.job.setup)
    polled, stopped_by = 0.0, ""

    def waiting(_: Message) -> None:
        nonlocal polled, stopped_by
        if stopped_by:
            return
        if run.interrupt.is_set():
            # The first Ctrl-C is the program's, so that a server can shut down. A second one kills it.
            run.interrupt.clear()
            stopped_by = "interrupt"
        elif time.monotonic() - polled > _POLL_SECONDS:
            polled = time.monotonic()
            stopped_by = "expire" if recording.overdue(settings.full_timeout, settings.startup_allowance) else ""
        if stopped_by:
            connection.open().tell(stopped_by)

    def verdict(seen: Observation) -> Outcome:
        if stopped_by == "interrupt":
            raise Interrupted("interrupted")
        # A program announces no phases, so all of it counts as its work.
        expected = Expectation(settings.full_timeout, settings.full_timeout, foreign=True)
        return judge(replace(seen, phase="op"), expected)

    argv = list(run.job.program)
    request = {"verb": "program", "waiting": waiting, "argv": argv, "env": env, "stdio": stdio}
    try:
        run.launched += 1
        probe, _ = connection.probe(case, PROGRAM, settings.full_timeout, request, verdict)
    except LinkLost as lost:
        raise Wedged(f"the supervisor was lost ({lost})") from None
    if history.outcomes[probe].survivor:
        station.check_health(probe)
    return history.outcomes[probe]
