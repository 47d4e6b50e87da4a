"""A probe that repeats each case in one process, for long enough that a late fault shows almost every time."""

import dataclasses
import math
from collections.abc import Sequence

from msgspec.structs import replace

from hangbisect.model.case import Case, Loop
from hangbisect.model.outcome import LoopCount, Outcome, same_failure
from hangbisect.search.prober import WEDGE_COST, OutOfRuns
from hangbisect.search.recurrence import Recurrence
from hangbisect.search.space import Effort, Probe, Strictness

# A failure costs as much as a few passes, provided that there is time for this many more runs.
_HANG_COST, _AMPLE_RUNS = 3, 40
# A quick loop runs this many times longer than it takes to fail, in case a remedy only delays the failure.
_GENEROUS = 30
_QUICK_SHARE_OF_THE_TIME = 0.002
# A case that has failed before gets this many loops to fail again.
_LOOPS_FOR_A_KNOWN_FAILURE = 4
# A remedy may slow the op down, and its loop may take this many times as long.
_ALLOWED_SLOWDOWN = 20
# A loop lasts this many times as long as a failure has taken, unless that was too brief to be timed.
_BEYOND_A_TIME, _NOTICEABLE_SECONDS = 1.5, 1


class LoopedProbe:
    """Wraps a probe so that each case runs in a loop: `first` until one fails, then as long as failures need.

    Its state follows from the outcomes alone, so a resumed search asks for the same loops.
    """

    def __init__(self, probe: Probe, first: Loop, seconds: float) -> None:
        """`seconds` is the time that all of its loops may take together."""
        self.runs: list[tuple[Case, Outcome]] = []  # each case with its loop
        self._probe, self._first, self._seconds = probe, first, seconds
        self._spent = 0.0

    def __call__(self, case: Case, strictness: Strictness) -> Outcome:
        for _ in range(_LOOPS_FOR_A_KNOWN_FAILURE if self.failing_loop(case) else 1):
            outcome = self._run_to_the_end(case, strictness)
            if not outcome.passed or self.runs_left() < 1:
                break
        return outcome

    def _run_to_the_end(self, case: Case, strictness: Strictness) -> Outcome:
        loop, is_first = self._next_loop(), not self._failures()
        stopped_at: list[int] = []
        enough = 0 if is_first else self._recurrence().repeats_to_outlast
        while True:
            looped = replace(case, loop=loop)
            outcome = self._probe(looped, strictness | Strictness(fresh=True))
            self.runs.append((looped, outcome))
            count = _count_in(outcome)
            self._spent += count.seconds
            if outcome.passed and (times := self._times_to_outlast_in_seconds(loop, count)):
                loop = replace(loop, times=times)
                continue
            if outcome.verdict != "interrupted":
                break
            # An interrupted first loop continues with what is left. A later one has to run its full length in one
            # process.
            if is_first:
                stopped_at.append(count.repeats)
                left = max(0.01, round(loop.seconds - count.seconds, 2))
                loop = replace(loop, times=max(1, loop.times - count.repeats), seconds=left)
        if not outcome.passed:
            return outcome
        if stopped_at:
            counts = [*stopped_at, count.repeats]
            message = f"at most {max(counts):,} in one process, since it was stopped and resumed"
            return replace(outcome, count=dataclasses.replace(count, repeats=sum(counts)), message=message)
        if count.repeats >= enough:
            return outcome
        if self._spent >= self._seconds:
            raise OutOfRuns
        return Outcome("unsupported", message="its loop ran out of time before the fault was due")

    def _times_to_outlast_in_seconds(self, loop: Loop, count: LoopCount) -> int | None:
        """Return a longer loop's length if this one ended sooner than a failure has come, or else None.

        A fault may follow the time and not the count, and a remedy or a smaller size may only make repeats quicker.
        """
        latest = max((_count_in(outcome).seconds for _, outcome in self._failures()), default=0)
        if count.repeats < loop.times or count.seconds >= latest or latest < _NOTICEABLE_SECONDS:
            return None
        return _rounded_up(count.repeats * _BEYOND_A_TIME * latest / max(count.seconds, 1e-3))

    def _next_loop(self) -> Loop:
        if not self._failures():
            return self._first
        recurrence, each = self._recurrence(), self._seconds_per_repeat()
        quick = min(_GENEROUS * recurrence.mean, _QUICK_SHARE_OF_THE_TIME * self._seconds / each)
        times = _rounded_up(max(recurrence.repeats_to_outlast, quick))
        seconds = min(self._seconds - self._spent, max(self._first.seconds, _ALLOWED_SLOWDOWN * times * each))
        return replace(self._first, times=times, seconds=_rounded_up(max(1, seconds)))

    def runs_left(self) -> float:
        """Return how many more passing loops fit in the time. The last may have time only to fail, not to pass."""
        if not self._failures():
            return math.inf
        repeats_left = (self._seconds - self._spent) / self._seconds_per_repeat()
        return max(repeats_left // self._next_loop().times, int(repeats_left > self._recurrence().mean))

    def effort_like(self, effort: Effort) -> Effort:
        """Return `effort` adjusted for a search in loops, whose passes are long and have to fit in the time."""

        def hang_cost() -> float:
            if effort.hang_cost() >= WEDGE_COST:
                return effort.hang_cost()
            return _HANG_COST if self.runs_left() > _AMPLE_RUNS else 1

        return Effort(hang_cost, confirm=effort.confirm, runs_left=self.runs_left)

    def _seconds_per_repeat(self) -> float:
        counts = [_count_in(outcome) for _, outcome in self._failures()]
        return max(1e-6, sum(count.seconds for count in counts) / max(1, sum(count.repeats for count in counts)))

    def _failures(self) -> list[tuple[Case, Outcome]]:
        failed = [(case, outcome) for case, outcome in self.runs if outcome.failed]
        return [(case, outcome) for case, outcome in failed if same_failure(failed[0][1], outcome)]

    def _recurrence(self) -> Recurrence:
        """Return the failure statistics over all cases.

        Only the first failing case tells a fixed count from chance.
        """
        failures = self._failures()
        latest = max(_count_in(outcome).repeats for _, outcome in failures)
        of_the_first = self.recurrence_of(failures[0][0])
        if of_the_first.pattern == "count":
            return Recurrence((latest,) * len(of_the_first.failed_at))
        return self.recurrence_of(*(case for case, _ in failures))

    def recurrence_of(self, *cases: Case) -> Recurrence:
        """Return at which repeats these cases have failed, in any loop, and how many repeats passed."""
        failed, ran = _outcomes_of(cases, self._failures()), _outcomes_of(cases, self.runs)
        clean = sum(_count_in(one).repeats for one in ran if one.verdict in ("pass", "interrupted"))
        return Recurrence(tuple(max(1, _count_in(one).repeats) for one in failed), clean, self._first.wait_every)

    def longest_pass(self, *cases: Case) -> int:
        """Return the most repeats that any of these cases has passed in one process."""
        ran = _outcomes_of(cases, self.runs)
        return max((_count_in(outcome).repeats for outcome in ran if outcome.passed), default=0)

    def failing_loop(self, case: Case) -> Case | None:
        """Return the case with the loop in which it last failed, which is its repro."""
        key = _without_a_loop(case)
        return next((ran for ran, _ in reversed(self._failures()) if _without_a_loop(ran) == key), None)


def _outcomes_of(cases: Sequence[Case], runs: Sequence[tuple[Case, Outcome]]) -> list[Outcome]:
    """Return the outcomes of those runs that were of one of these cases, in whatever loop."""
    keys = {_without_a_loop(case) for case in cases}
    return [outcome for case, outcome in runs if _without_a_loop(case) in keys]


def _without_a_loop(case: Case) -> bytes:
    return replace(case, loop=None).key


def _count_in(outcome: Outcome) -> LoopCount:
    return outcome.count or LoopCount(0, 0)


def _rounded_up(number: float) -> int:
    """Round up to two significant digits."""
    unit: int = 10 ** max(0, len(str(int(number))) - 2)
    return math.ceil(number / unit) * unit
