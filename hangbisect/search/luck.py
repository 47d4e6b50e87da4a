"""Decides whether a remedy's passes could be luck, and what it takes to rule that out. Nothing here runs a probe.

The test is a likelihood ratio: how likely the runs are if the remedy changes nothing and the failure comes at
random, over how likely they are if it is a cure. Each hypothesis gets the failure rate that suits it best.
"""

import bisect
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

_MOST_PASSES = 10**9
_MOST_FURTHER_FAILURES = 3


@dataclass(frozen=True)
class Tally:
    """Counts of the runs in which the failure could have shown, without a remedy and with it."""

    runs_without: int = 0
    failures_without: int = 0
    runs_with: int = 0
    failures_with: int = 0
    # It failed without the remedy after passing with it, so the fault had not simply gone.
    failed_again: bool = False

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.runs_without + other.runs_without,
            self.failures_without + other.failures_without,
            self.runs_with + other.runs_with,
            self.failures_with + other.failures_with,
            self.failed_again or other.failed_again,
        )


class RunsNeeded(NamedTuple):
    failures: int  # without the remedy
    passes: int  # with it


def chance_of_luck(tally: Tally) -> float:
    """Return how likely the runs are if the remedy does nothing, relative to its being a cure, from 0 to 1.

    The first failure is not counted, since it is what started the search.
    """
    failures, runs = tally.failures_without - 1, tally.runs_without - 1
    if failures < 1 or tally.failures_with or not tally.failed_again:
        return 1.0
    return math.exp(_log_likelihood(failures, runs + tally.runs_with) - _log_likelihood(failures, runs))


def _log_likelihood(failures: int, runs: int) -> float:
    return sum(count * math.log(count / runs) for count in (failures, runs - failures) if count)


def runs_needed(tally: Tally, risk: float, failure_cost: float, runs_left: float) -> RunsNeeded:
    """Return the cheapest further runs that would bring the chance of luck down to `risk`.

    `failure_cost` is in passes. A choice that fits in `runs_left` comes before a cheaper one that does not.
    """
    choices = [RunsNeeded(n, _passes_needed(tally, n, risk)) for n in range(_MOST_FURTHER_FAILURES + 1)]
    return min(
        (choice for choice in choices if choice.passes < _MOST_PASSES),
        key=lambda choice: (sum(choice) > runs_left, choice.failures * failure_cost + choice.passes),
        default=choices[0],
    )


def _passes_needed(tally: Tally, failures: int, risk: float) -> int:
    then = tally + Tally(failures, failures, failed_again=failures > 0)

    def is_enough(passes: int) -> bool:
        return chance_of_luck(replace(then, runs_with=then.runs_with + passes)) <= risk

    return bisect.bisect_left(range(_MOST_PASSES), True, key=is_enough)
