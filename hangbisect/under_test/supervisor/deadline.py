"""Decides when one wait is over: its limit has passed with no sign of progress, or its extra time has run out."""

from __future__ import annotations

from typing import Callable

from ..common.protocol import PATIENCE, MoreTime
from . import progress
from .progress import Workers
from .sampling import Sampling, call_paths
from .tree import ObservedTree

# Below this limit a sample of the stacks would take much of the wait.
_LEAST_LIMIT_TO_SAMPLE = 2.0
_LOOKS_IN_A_LIMIT = 6
_MOST_SECONDS_BETWEEN_LOOKS = 1.0
_PAUSED = "stopped"


class Deadline:
    def __init__(
        self,
        tree: ObservedTree,
        limit: float,
        whole_limit: float,
        notify: Callable[[MoreTime], None],
        workers: Callable[[], Workers] | None = None,
    ) -> None:
        """Set a deadline of `limit` seconds, which is shorter than `whole_limit` for a shortened one.

        `workers` returns the processes and threads in the tree whose progress counts.
        """
        self.limit, self.is_short = limit, limit < whole_limit
        self.progress = ""  # after expiry: the sign of progress that it still showed
        self.last_sampling: Sampling | None = None  # after expiry: stacks that were sampled just then
        self._tree, self._notify = tree, notify
        self._find_workers = workers or (lambda: Workers(tree.processes()))
        self._workers = Workers([])
        self._bound = PATIENCE * whole_limit
        self._samples_stacks = limit >= max(whole_limit, _LEAST_LIMIT_TO_SAMPLE)
        self._look_every = min(limit / _LOOKS_IN_A_LIMIT, _MOST_SECONDS_BETWEEN_LOOKS)
        self._looked_at = 0.0
        self._activity: progress.Activity | None = None
        self._sign, self._quiet_since = "", 0.0
        self._early_sampling: Sampling | None = None
        self._earlier_paths: list[dict[int, list[str]]] = []
        self._announced = False

    def seconds_left(self, spent: float) -> float:
        return self._quiet_since + self.limit - spent

    def has_expired(self, spent: float) -> bool:
        """Look for signs of progress if it is time to, and return whether the wait is over."""
        if spent - self._looked_at >= self._look_every or self.seconds_left(spent) <= 0:
            self._look(spent)
        if self._samples_stacks and self.seconds_left(spent) <= self.limit / 2:
            self._early_sampling = self._early_sampling or self._tree.begin_sampling(self._workers.processes)
        if self._early_sampling:
            self._early_sampling.advance()
        if spent >= self._bound:
            self.progress = self._sign if self.seconds_left(spent) > 0 and self._sign != _PAUSED else ""
            return True
        if self.seconds_left(spent) <= 0 and self._stack_has_moved_on():
            self._sign, self._quiet_since = progress.MOVING, spent
        if self.seconds_left(spent) > 0 and spent > self.limit and not self._announced:
            self._announced = True
            self._notify(MoreTime(self._sign, self._bound))
        return self.seconds_left(spent) <= 0

    def _look(self, spent: float) -> None:
        self._workers = self._find_workers()
        activity = self._tree.activity(self._workers)
        sign = self._activity and progress.sign_between(self._activity, activity)
        if any(process.is_paused for process in self._workers.processes):
            sign = _PAUSED
        if sign:
            self._sign, self._quiet_since = sign, spent
        self._activity, self._looked_at = progress.with_the_most_written(self._activity, activity), spent

    def _stack_has_moved_on(self) -> bool:
        if self._early_sampling is None:
            return False
        sampling = self._tree.sample(self._workers.processes)
        earlier = self._earlier_paths = self._earlier_paths or [self._paths(self._early_sampling)]
        now = self._paths(sampling)
        moved = progress.has_moved_on(earlier, now, now)
        if moved:
            sampling = self._tree.sample(self._workers.processes)
            moved = progress.has_moved_on(earlier, now, self._paths(sampling))
        earlier.append(now)
        self.last_sampling = None if moved else sampling
        return moved

    def _paths(self, sampling: Sampling) -> dict[int, list[str]]:
        return {
            thread: path
            for pid, dump in sampling.dumps.items()
            for thread, path in call_paths(dump).items()
            if self._workers.include(pid, thread)
        }
