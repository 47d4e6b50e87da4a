"""Reads the tracer's recording of one run of a program, from a `trace-N` folder."""

from pathlib import Path

from hangbisect.diagnosis.recording import Recording, read_folder
from hangbisect.model.outcome import Outcome
from hangbisect.store import format_1


def read_trace(folder: Path, outcome: Outcome) -> tuple[Recording, Outcome]:
    """Return the recording and its run's outcome in the current format, whichever release wrote them."""
    return format_1.with_events(read_folder(folder), outcome)
