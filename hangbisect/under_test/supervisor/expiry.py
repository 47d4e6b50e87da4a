"""When one wait is over: its limit has passed with no sign of progress, or our patience has."""

from __future__ import annotations

from typing import Callable

from ..common.protocol import PATIENCE, MoreTime
from ..os import linux
from . import progress
from .sampling import Sampling, call_paths
from .tree import Tree

# Below this limit a sample of the stacks would take much of the wait.
_LEAST_LIMIT_TO_SAMPLE = 2.0
_LOOKS_IN_A_LIMIT = 6
_MOST_SECONDS_BETWEEN_LOOKS = 1.0
_STOPPED = "stopped"


class Deadline:
    def __init__(
        self,
        tree: Tree,
        limit: float,
        whole_limit: float,
        tasks: Callable[[], list[linux.Task]],
        is_bystander: Callable[[linux.Task], bool] = lambda thread: False,
    ) -> None:
        """A short deadline's `limit` is less than `whole_limit`. `tasks` gives the processes to wait for."""
        self.limit, self.is_short = limit, limit < whole_limit
        self.progress = ""  # once it has expired: what was still going on
        self.last_sampling: Sampling | None = None  # once it has expired: one that was made just then
        self._tree, self._tasks, self._is_bystander = tree, tasks, is_bystander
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
        if spent - self._looked_at >= self._look_every or self.seconds_left(spent) <= 0:
            self._look(spent)
        if self._samples_stacks and self.seconds_left(spent) <= self.limit / 2:
            self._early_sampling = self._early_sampling or self._tree.begin_sampling(self._tasks())
        if self._early_sampling:
            self._early_sampling.advance()
        if spent >= self._bound:
            self.progress = self._sign if self.seconds_left(spent) > 0 and self._sign != _STOPPED else ""
            return True
        if self.seconds_left(spent) <= 0 and self._stack_has_moved_on():
            self._sign, self._quiet_since = progress.MOVING, spent
        if self.seconds_left(spent) > 0 and spent > self.limit and not self._announced:
            self._announced = True
            self._tree.channel.send(MoreTime(self._sign, self._bound))
        return self.seconds_left(spent) <= 0

    def _look(self, spent: float) -> None:
        tasks = self._tasks()
        activity = self._tree.activity(tasks, self._is_bystander)
        sign = self._activity and progress.sign_between(self._activity, activity)
        if any(task.state == "T" for task in tasks):
            sign = _STOPPED
        if sign:
            self._sign, self._quiet_since = sign, spent
        self._activity, self._looked_at = progress.with_the_most_written(self._activity, activity), spent

    def _stack_has_moved_on(self) -> bool:
        if self._early_sampling is None:
            return False
        sampling = self._tree.sample(self._tasks())
        earlier = self._earlier_paths = self._earlier_paths or [call_paths(self._early_sampling.dumps)]
        now = call_paths(sampling.dumps)
        moved = progress.has_moved_on(earlier, now, now)
        if moved:
            sampling = self._tree.sample(self._tasks())
            moved = progress.has_moved_on(earlier, now, call_paths(sampling.dumps))
        earlier.append(now)
        self.last_sampling = None if moved else sampling
        return moved
