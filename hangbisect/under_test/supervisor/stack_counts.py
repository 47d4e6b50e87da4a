"""Many samples of Python stacks, taken by py-spy without pausing anything."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections import Counter
from typing import Any, Callable, Iterator, Mapping, Tuple

from ..common.reading import read
from ..common.stopwatch import Stopwatch
from ..os import starting

_SECONDS_TO_WRITE = 3.0
_LINE = re.compile(r"^thread \((\w+)\)[^;]*;(.*) (\d+)$", re.MULTILINE)

Stack = Tuple[str, ...]  # outermost first


class StackCounts:
    """How often each thread was seen with each stack."""

    def __init__(self) -> None:
        self._by_thread: dict[tuple[int, int], Counter[Stack]] = {}

    def add(self, pid: int, recorded: str) -> None:
        """Add a recording of one process, in py-spy's raw format."""
        for thread, frames, count in _LINE.findall(recorded):
            self._by_thread.setdefault((pid, int(thread, 0)), Counter())[tuple(frames.split(";"))] += int(count)

    def of(self, pid: int, dumped: dict[str, Any]) -> Counter[Stack]:
        """Return the counts for a thread of py-spy's dump.

        Before Python 3.11, recordings use Python's thread id.
        """
        by_python_id = self._by_thread.get((pid, dumped["thread_id"]), Counter())
        return self._by_thread.get((pid, dumped["os_thread_id"]), by_python_id)


def changed_frames(counts: Counter[Stack], dumped: dict[str, Any]) -> int:
    """Return how many of the innermost frames of a dumped thread were not there in every sample."""
    python = (frame for frame in reversed(dumped["frames"]) if not frame["module"])
    last = tuple(f"{frame['name']} ({frame['filename']}:{frame['line']})" for frame in python)
    if all(stack == last for stack in counts):
        return 0
    steady = 0
    while steady < len(last) and all(stack[steady : steady + 1] == (last[steady],) for stack in counts):
        steady += 1
    return max(1, len(last) - steady)


@contextlib.contextmanager
def counting(
    sampler: str | None, rates: Mapping[int, int], seconds: float, idle: Callable[[], object]
) -> Iterator[StackCounts]:
    """Sample each pid at its rate per second while the block runs. The counts are filled in when the block ends."""
    counts, spies = StackCounts(), []
    options = ["--nonblocking", "--idle", "--threads", "--full-filenames", "--format=raw"]
    options.append(f"--duration={int(seconds + _SECONDS_TO_WRITE)}")
    with tempfile.TemporaryDirectory(prefix="hangbisect-") as folder, open(os.devnull, "wb") as nowhere:
        paths = {pid: os.path.join(folder, str(pid)) for pid in rates}
        try:
            for pid, path in paths.items() if sampler else ():
                own = [f"--pid={pid}", f"--rate={rates[pid]}", f"--output={path}"]
                with contextlib.suppress(OSError):  # the dump that follows says why
                    spies.append(starting.start_helper([str(sampler), "record", *options, *own], nowhere))
            yield counts
            for spy in spies:
                starting.interrupt_helper(spy)
            waited = Stopwatch()
            while any(spy.poll() is None for spy in spies) and waited.read() < _SECONDS_TO_WRITE:
                idle()
        finally:
            for spy in spies:
                spy.kill()
        for pid, path in paths.items():
            counts.add(pid, read(path) or "")
