"""The processes of one probe or program: their output, their stacks and their end."""

from __future__ import annotations

import os
from typing import Callable, Sequence

from ..common.protocol import ProcessState, Snapshot
from ..common.stopwatch import Stopwatch
from ..os import linux
from . import progress
from .channel import Channel
from .children import Child
from .sampling import Sampling

_TAIL = 32 * 1024
# A pipe holds a few reads at most. More than that is a process that is still writing.
_READS_TO_DRAIN = 20
_DUMP_SECONDS = 0.3
_MOST_ABORTS = 3


class Tree:
    def __init__(
        self,
        child: Child,
        channel: Channel,
        spared: set[int],
        sampler: str | None,
        on_output: Callable[[int, bytes], None],
    ) -> None:
        """`spared` are descendants of the supervisor that are no part of it."""
        self.child, self.channel = child, channel
        self.stderr = b""
        self._spared, self._sampler, self._on_output = spared, sampler, on_output
        self._open = {pipe: stream for stream, pipe in child.pipes.items()}
        self._output_bytes = 0
        self._samplings: list[Sampling] = []

    def tasks(self) -> list[linux.Task]:
        return linux.descendants(self._spared.union(*(sampling.own_pids for sampling in self._samplings)))

    def read(self, seconds: float) -> bool:
        """Wait for output or for the child's end. Whether there was output."""
        pipes = [] if self.channel.congested else list(self._open)
        ready = [fd for fd in self.channel.wait([*pipes, *self.child.wakers()], seconds) if fd in self._open]
        for pipe in ready:
            self._take(pipe)
        return bool(ready)

    def _take(self, pipe: int) -> None:
        try:
            data = os.read(pipe, 2**16)
        except OSError:  # how a terminal ends
            data = b""
        if not data:
            del self._open[pipe]
            return
        self._output_bytes += len(data)
        if self._open[pipe] == 2:
            self.stderr = (self.stderr + data)[-_TAIL:]
        self._on_output(self._open[pipe], data)

    def drain(self) -> None:
        for _ in range(_READS_TO_DRAIN):
            if not self.read(0):
                return

    def activity(
        self, tasks: Sequence[linux.Task], is_bystander: Callable[[linux.Task], bool]
    ) -> progress.Activity:
        ours = {f"pipe:[{os.fstat(pipe).st_ino}]" for pipe in self.child.pipes.values()}
        was_writing = self.read(0)
        counts = progress.activity(tasks, ours, self._output_bytes, is_bystander)
        return counts._replace(written=None) if was_writing or self.read(0) else counts

    def begin_sampling(self, tasks: Sequence[linux.Task]) -> Sampling:
        self._samplings = [sampling for sampling in self._samplings if sampling.own_pids]
        self._samplings.append(Sampling(self._sampler, tasks))
        return self._samplings[-1]

    def sample(self, tasks: Sequence[linux.Task]) -> Sampling:
        # A process can have only one sampler at a time.
        for sampling in self._samplings:
            sampling.finish(lambda: self.read(0.02))
        return self.begin_sampling(tasks).finish(lambda: self.read(0.02))

    def snapshot(self, sampled: Sampling | None = None) -> Snapshot:
        return (sampled or self.sample(self.tasks())).snapshot()

    def most_stuck(self) -> ProcessState | None:
        states = filter(None, (linux.describe(task.id) for task in self.tasks()))
        return min(states, key=lambda state: state.state != "D", default=None)

    def abort(self) -> None:
        """So that each prints its stack. Parents go first: one that saw its child die would move on."""
        for task in self.tasks()[:_MOST_ABORTS]:
            linux.abort_without_core(task.id)
            waited = Stopwatch()
            while linux.describe(task.id) and waited.read() < _DUMP_SECONDS:
                self.read(0.01)

    def kill(self) -> ProcessState | None:
        """Returns a process that would not go."""
        for sampling in self._samplings:
            sampling.cancel()
        survivor = linux.kill_descendants(self._spared)
        self.drain()
        return survivor
