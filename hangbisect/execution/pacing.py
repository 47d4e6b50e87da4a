"""Spaces out failures on Windows, which crashes if its GPU needs too many resets in a short time."""

import math
import time
from collections.abc import Iterable, Mapping

from hangbisect.execution.context import RunContext

# One failure may take two resets, and the desktop may need one of its own.
_RESETS_FOR_A_FAILURE = 2
_SECONDS_FOR_A_LATE_RESET = 5.0


def seconds_to_wait(failures: Iterable[float], now: float, tdr: Mapping[str, int]) -> float:
    """Return how long until one more failure is safe. `failures` are the times at which the earlier ones ended."""
    allowed = max(1, (tdr["TdrLimitCount"] - 1) // _RESETS_FOR_A_FAILURE)
    window = tdr["TdrLimitTime"] + _SECONDS_FOR_A_LATE_RESET
    latest = sorted(failures)[-allowed:]
    if len(latest) < allowed or tdr["TdrLevel"] == 0:  # at that level Windows resets nothing
        return 0.0
    return min(window, max(0.0, latest[0] + window - now))  # the clock may have been set back


def wait_for_safety(run: RunContext, boot_id: str, tdr: Mapping[str, int]) -> None:
    """Wait until another failure is safe on that machine, counting those of all of the run's environments."""
    if seconds := seconds_to_wait(run.journal.history.failure_times(boot_id), time.time(), tdr):
        limit = f"{tdr['TdrLimitCount']} GPU resets in {tdr['TdrLimitTime']} s"
        run.observer.note(f"Waiting {math.ceil(seconds)} s, since Windows goes down after {limit}.")
        run.stop.sleep(seconds)
