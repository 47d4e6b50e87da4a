"""Working through a job's cases: each alone, on every launcher at once, then all in one process."""

import functools
import threading
from collections.abc import Sequence

from hangbisect.case import sequence
from hangbisect.errors import Untestable
from hangbisect.scripts.kinds import kind_of
from hangbisect.settings import Stack
from hangbisect.workflows.station import Station
from hangbisect.workflows.survey import TOGETHER, Survey


def scan(survey: Survey, stacks: Sequence[tuple[int, Stack]]) -> None:
    """`stacks` come with their numbers in the journal."""
    run, job = survey.run, survey.run.job
    waiting = dict.fromkeys(survey.rows)
    left = len(waiting)
    lock = threading.Lock()
    # A resumed run leaves each case with the launcher that has its probes.
    owners = {start.entry: start.stack for start in run.journal.history.starts.values() if not job.compare}
    untestable: list[Untestable] = []

    def take(station: Station) -> int | None:
        with lock:
            index = next((n for n in waiting if owners.get(n, station.index) == station.index), None)
            if index is not None:
                del waiting[index]
            return index

    def work(station: Station) -> None:
        nonlocal left
        try:
            with station.at_work():
                _introduce(station)
                while (index := take(station)) is not None:
                    survey.examine(index, station, assume=job.settings.assume_hangs and job.kind == "case")
                    if len(survey.rows) > 1:
                        run.observer.note(survey.line(index))
                    with lock:
                        left -= 1
                        last = not left
                    if last and job.kind == "scan":
                        _together(survey, station)
        except Untestable as error:
            untestable.append(error)
            if len(stacks) > 1:
                run.observer.note(f"Going on without {station.connection.stack.title}: {error}")

    survey.stations = [Station(run, index, stack, survey.rows[0].case) for index, stack in stacks]
    run.at_once(functools.partial(work, station) for station in survey.stations)
    if left and untestable:
        raise untestable[0]


def _introduce(station: Station) -> None:
    run, machine = station.run, station.machine
    if machine.device == "cpu" and run.settings.device is None and kind_of(station.first).uses_device:
        run.observer.note("No GPU was found, so this tests the CPU.")
    for warning in machine.warnings():
        run.observer.note(f"Warning: {warning}.")


def _together(survey: Survey, station: Station) -> None:
    """Some failures need what ran before them."""
    result = survey.result("running")
    passed = [case.case for case in result.cases if case.verdict == "pass"]
    if len(passed) > 1 and not result.findings:
        survey.add(TOGETHER, "all in one process", sequence(passed))
        survey.examine(TOGETHER, station)
