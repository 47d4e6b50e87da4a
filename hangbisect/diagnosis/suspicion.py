"""Tracks how long each thread or queue of a watched program has seemed stuck, to plan the next observation."""

from collections.abc import Hashable, Mapping, Set
from dataclasses import dataclass, field

_SHORTEST_LOOK = 2.0
_LONGEST_LOOK = 10.0
# A suspect that was judged once is timed again after this many timeouts, since it may have changed within one line.
_TIMEOUTS_UNTIL_AGAIN = 10


@dataclass(frozen=True)
class Suspicion:
    timeout: float
    seconds: Mapping[Hashable, float] = field(default_factory=dict)  # how long each has been seen not to move
    judged: Mapping[Hashable, float] = field(default_factory=dict)  # when each was last observed in full

    @property
    def overdue(self) -> set[Hashable]:
        return {suspect for suspect, seconds in self.seconds.items() if seconds >= self.timeout}

    @property
    def next_look(self) -> float:
        """How many seconds the next observation should last.

        They grow, so that a healthy wait is soon left alone.
        """
        longest = max(self.seconds.values())
        return min(max(_SHORTEST_LOOK, longest), _LONGEST_LOOK, max(1.0, self.timeout - longest))

    def after_a_look(self, suspects: Set[Hashable], seconds: float, now: float) -> "Suspicion":
        """Return the state after an observation of `seconds` that found these suspects.

        Any other has moved, and is dropped.
        """
        expired = now - _TIMEOUTS_UNTIL_AGAIN * self.timeout
        judged = {suspect: when for suspect, when in self.judged.items() if suspect in suspects and when > expired}
        timed = {suspect: self.seconds.get(suspect, 0) + seconds for suspect in suspects - judged.keys()}
        return Suspicion(self.timeout, timed, judged)

    def after_a_full_look(self, now: float) -> "Suspicion":
        overdue = self.overdue
        timed = {suspect: seconds for suspect, seconds in self.seconds.items() if suspect not in overdue}
        return Suspicion(self.timeout, timed, {**self.judged, **dict.fromkeys(overdue, now)})
