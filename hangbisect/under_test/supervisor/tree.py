"""A tree of processes: observing any tree, and also reading from and ending one that we started."""

from __future__ import annotations

import time
from typing import Callable, Sequence

from ..common.protocol import ProcessState, Snapshot
from ..common.stopwatch import Stopwatch
from ..os import processes, starting
from ..os.interface import STDERR, STDOUT, Child, Task
from . import progress
from .channel import Channel
from .sampling import Sampling

_TAIL = 32 * 1024
# A pipe or a terminal holds no more than this many reads. Any more means that a process is still writing.
_READS_TO_DRAIN = 32
_DUMP_SECONDS = 0.3
_MOST_ABORTS = 3
# A process that has used a GPU lives longer than this.
_SECONDS_BETWEEN_LISTINGS = 0.2
_MOST_REMEMBERED = 10_000


class ObservedTree:
    """A tree of processes that anyone may have started. Observing them changes nothing in them."""

    def __init__(self, root: int, sampler: str | None, sleep: Callable[[float], object] = time.sleep) -> None:
        self._root, self._sampler, self._sleep = root, sampler, sleep
        self._samplings: list[Sampling] = []

    def processes(self) -> list[Task]:
        """Return the live processes, parents first."""
        root = processes.find(self._root)
        return [root, *processes.descendants(root.id)] if root else []

    def activity(self, workers: progress.Workers) -> progress.Activity:
        return progress.activity(workers)

    def begin_sampling(self, tasks: Sequence[Task]) -> Sampling:
        self._samplings = [sampling for sampling in self._samplings if sampling.is_running]
        self._samplings.append(Sampling(self._sampler, tasks))
        return self._samplings[-1]

    def sample(self, tasks: Sequence[Task]) -> Sampling:
        # A process can have only one sampler at a time.
        for sampling in self._samplings:
            sampling.finish(lambda: self._sleep(0.02))
        return self.begin_sampling(tasks).finish(lambda: self._sleep(0.02))

    def snapshot(self, sampled: Sampling | None = None) -> Snapshot:
        return (sampled or self.sample(self.processes())).snapshot()

    def most_stuck(self) -> ProcessState | None:
        return processes.most_stuck(task.id for task in self.processes())

    def stop_sampling(self) -> None:
        for sampling in self._samplings:
            sampling.cancel()


class StartedTree(ObservedTree):
    """The processes of one probe or program."""

    def __init__(
        self, child: Child, channel: Channel, sampler: str | None, on_output: Callable[[int, bytes], None]
    ) -> None:
        super().__init__(child.pid, sampler, self.read)
        self.child, self.channel = child, channel
        self.names = {child.pid: ""}  # by pid, the name of every process that the tree was seen to have
        self._on_output = on_output
        self._tails = {STDOUT: b"", STDERR: b""}
        self._output_bytes = 0
        self._listed_at = time.monotonic()

    def processes(self) -> list[Task]:
        tasks = self.child.processes()
        self._listed_at = time.monotonic()
        for task in tasks:
            if self.names.get(task.id) != task.name:  # it is new, or has called exec
                self.names[task.id] = task.name
                self.channel.secrets.learn(processes.environment(task.id))  # a shell script may have added some
        while len(self.names) > _MOST_REMEMBERED:
            del self.names[next(iter(self.names))]
        return tasks

    def tail(self, stream: int) -> str:
        """Return the last of what the processes wrote to STDOUT or STDERR."""
        in_a_file = self.child.end_of_stdout_file(_TAIL) if stream == STDOUT else b""
        return starting.text_of(in_a_file or self._tails[stream])

    def read(self, seconds: float) -> bool:
        """Wait for output or for the child's end, and return whether there was output."""
        if time.monotonic() - self._listed_at > _SECONDS_BETWEEN_LISTINGS:
            self.processes()
        has_room = not self.channel.congested
        self.channel.wait(seconds, self.child.wakeups(for_output=has_room))
        return has_room and self._take_output()

    def _take_output(self) -> bool:
        pieces = self.child.read_output()
        for stream, data in pieces:
            self._output_bytes += len(data)
            self._tails[stream] = (self._tails[stream] + data)[-_TAIL:]
            self._on_output(stream, data)
        return bool(pieces)

    def drain(self) -> None:
        """Read the output that has been written already."""
        for _ in range(_READS_TO_DRAIN):
            if not self._take_output():
                return

    def activity(self, workers: progress.Workers) -> progress.Activity:
        was_writing = self.read(0)
        counts = progress.activity(workers, self.child.output_paths, self._output_bytes)
        return counts._replace(written=None) if was_writing or self.read(0) else counts

    def abort(self) -> None:
        """Make the first few processes print their stacks and abort. Parents go first, or they would react."""
        for task in self.processes()[:_MOST_ABORTS]:
            self.child.abort(task.id)
            waited = Stopwatch()
            while processes.state_of(task.id) and waited.read() < _DUMP_SECONDS:
                self.read(0.01)

    def kill(self) -> ProcessState | None:
        """Kill all of the tree's processes. Return one that survives, if any."""
        self.stop_sampling()
        survivor = self.child.kill()
        self.drain()
        return survivor
