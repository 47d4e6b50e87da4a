"""Takes one sample of some ROCm processes' queues, and of the cards, through helper processes with a deadline."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import replace
from typing import IO, Callable, Iterable

from ..common.gpu_state import GpuQueue, GpuState
from ..common.stopwatch import Stopwatch
from ..os import inspection

_LOOK_SECONDS = 10.0
_MOST_AT_ONCE = 8
_PACKAGE = __name__.rsplit(".", 2)[0]
# The folder from which our own top package was imported, which a remote supervisor has in a temporary place.
_IMPORTED_FROM = os.path.abspath(__file__).rsplit(os.sep, __name__.count(".") + 1)[0]
_HELPER = f"import sys; sys.path.insert(0, sys.argv[1]); from {_PACKAGE}.rocm.helper import main; main(sys.argv[2])"


class QueueLook:
    """One sample of GPU queues, taken in the background. It only reads, and skips processes that do not use ROCm.

    Given an `earlier` sample, each queue says whether it has moved since.
    """

    def __init__(self, pids: Iterable[int], earlier: GpuState | None = None) -> None:
        self._earlier = earlier
        self._waiting: list[int | None] = [pid for pid in pids if inspection.uses_rocm(pid)]
        if inspection.has_rocm_driver():
            self._waiting.append(None)  # for the cards
        self._running: dict[subprocess.Popen[bytes], tuple[int | None, IO[bytes], Stopwatch]] = {}
        self._parts: list[GpuState] = []
        self.advance()

    def advance(self) -> bool:
        """Collect the answers that are ready and start the next helpers. Return whether all are done."""
        for helper, (pid, output, stopwatch) in list(self._running.items()):
            if helper.poll() is None and stopwatch.read() < _LOOK_SECONDS:
                continue
            del self._running[helper]
            with output:
                if helper.returncode == 0:
                    output.seek(0)
                    self._parts.append(pickle.load(output))
                elif helper.returncode is None:
                    helper.kill()
                    self._refuse(pid, f"the read did not end in {_LOOK_SECONDS:g} s")
                else:
                    self._refuse(pid, f"the reader ended with status {helper.returncode}")
        while self._waiting and len(self._running) < _MOST_AT_ONCE:
            self._start(self._waiting.pop(0))
        return not self._running

    def finish(self, idle: Callable[[], object]) -> GpuState:
        while not self.advance():
            idle()
        queues = sorted((queue for part in self._parts for queue in part.queues), key=lambda queue: queue.pid)
        return GpuState(
            tuple(compared(queue, self._earlier) for queue in queues),
            tuple(card for part in self._parts for card in part.cards),
            {pid: time for part in self._parts for pid, time in part.evicted_ms.items()},
            tuple(sorted(problem for part in self._parts for problem in part.problems)),
        )

    def cancel(self) -> None:
        for helper, (_, output, _) in self._running.items():
            helper.kill()
            output.close()
        self._running, self._waiting = {}, []

    def _start(self, pid: int | None) -> None:
        output = tempfile.TemporaryFile()  # noqa: SIM115  (it is closed when it is collected)
        argv = [sys.executable, "-I", "-c", _HELPER, _IMPORTED_FROM, "cards" if pid is None else str(pid)]
        try:
            self._running[inspection.start_reader(argv, output, pid)] = pid, output, Stopwatch()
        except OSError as error:
            output.close()
            self._refuse(pid, error.strerror or str(error))

    def _refuse(self, pid: int | None, reason: str) -> None:
        subject = "the cards' state" if pid is None else f"pid {pid}: its queues"
        self._parts.append(GpuState(problems=(f"{subject} could not be read: {reason}",)))


def compared(queue: GpuQueue, earlier: GpuState | None) -> GpuQueue:
    """Return the queue with `moving` set, if `earlier` has a sample of its process.

    A queue is moving if its read index advanced, or if it was empty and got work. More work behind a stuck packet
    does not count.
    """
    own = {old.address: old for old in earlier.queues if old.pid == queue.pid} if earlier else {}
    if not own:
        return queue
    old = own.get(queue.address)
    if old is None:  # it is new, or it is a DMA queue that had no work
        return replace(queue, moving=queue.write > 0)
    return replace(queue, moving=queue.read != old.read or old.read == old.write < queue.write)
