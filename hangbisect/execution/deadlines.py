"""How long a probe may take. The supervisor enforces that, and gives more time to one that shows progress."""

from collections.abc import Sequence
from typing import NamedTuple

from hangbisect.model.case import Case
from hangbisect.model.outcome import Outcome
from hangbisect.model.settings import Settings

_PASSES_TO_KNOW_NORMAL = 3
_RECENT_PASSES = 256
_SHORTEST_DEADLINE = 1.5
_TIMES_NORMAL = 8
# A healthy torch takes about a second to exit, and a reference on a slow CPU can take a minute.
_LEAST_EXIT_SECONDS = 5.0
_LEAST_CHECK_SECONDS = 300.0
_LEAST_CONTROL_SECONDS = 5.0


class Pass(NamedTuple):
    size: int
    env: dict[str, str]
    outcome: Outcome


def limits(settings: Settings, work: float) -> dict[str, float]:
    """Return the time limit for each of the supervisor's clocks: start-up, work, check and exit."""
    return {
        "start-up": settings.startup_allowance,
        "work": work,
        "check": max(settings.full_timeout, _LEAST_CHECK_SECONDS),
        "exit": max(settings.full_timeout, _LEAST_EXIT_SECONDS),
    }


def control_deadline(settings: Settings) -> float:
    return min(settings.full_timeout, max(_LEAST_CONTROL_SECONDS, settings.recover_timeout))


def short_deadline(case: Case, passes: Sequence[Pass], timeout: float) -> float:
    """Return a shortened deadline for the case: several times what the passes so far say that it should take."""
    recent = passes[-_RECENT_PASSES:]
    alike = [known for known in recent if known.env == case.env]
    guides = alike if len(alike) >= _PASSES_TO_KNOW_NORMAL else recent
    times = [(known.size, known.outcome.seconds) for known in guides]
    if len(times) < _PASSES_TO_KNOW_NORMAL:
        return timeout
    size, overhead = case.size, min(seconds for _, seconds in times)
    smaller = [(known, seconds) for known, seconds in times if known <= size]
    expected = max((seconds for _, seconds in smaller), default=overhead)
    known, seconds = max(smaller, default=(size, overhead))
    if seconds > 2 * overhead + 0.05:  # the op's own time shows, so it can be scaled
        expected = max(expected, overhead + (seconds - overhead) * size / known)
    return min(timeout, max(_SHORTEST_DEADLINE, _TIMES_NORMAL * expected))
