"""Watching one script to its end or its deadline, by the markers that it prints."""

from __future__ import annotations

import contextlib
import json
import re
import time
from dataclasses import replace

from ..common.protocol import CLOCKS, LoopCount, Observation, RunScript, Tick
from ..common.secrets import Encoded
from ..common.stopwatch import Stopwatch
from ..os import processes
from ..os.interface import STDERR, STDOUT, Child
from .channel import Channel
from .deadline import Deadline
from .tree import StartedTree

_MARKER = re.compile(rb"\[(phase|step|repeat|gpu memory|seconds|facts|done|leaving)\] ([^\r\n]{1,4000})\r?\n")
_SECONDS = re.compile(r"[0-9]{1,9}(?:\.[0-9]+)?(?:e-[0-9]+)?")
_COUNT = re.compile(r"[0-9]{1,18}")
_CARRY = 4096
_TICK_SECONDS = 0.1


class _LoopCounter:
    """Counts the repeats of a script's loop, and the memory and handles that its process holds meanwhile."""

    def __init__(self, pid: int) -> None:
        self.repeats, self.seconds = 0, 0.0
        self.markers = 0  # each op of a repeat prints one
        self.on_the_clock = self.slowest = 1  # the numbers of the repeat being timed, and of the slowest
        self._pid = pid
        self._began: float | None = None
        self._held_at_first: dict[str, int] = {}
        self._held_at_last: dict[str, int] = {}

    def note_time(self, now: float) -> None:
        self._began = now if self._began is None else self._began
        self.seconds, self.on_the_clock = now - self._began, self.repeats
        if "memory" not in self._held_at_first:
            self.note_held(processes.resources(self._pid))

    def note_held(self, held: dict[str, int]) -> None:
        if self.repeats > 1:  # the first repeat loads libraries and fills caches
            self._held_at_first = {**held, **self._held_at_first}
            self._held_at_last = {**self._held_at_last, **held}

    def count(self) -> LoopCount | None:
        if not self.repeats:
            return None
        self.note_held(processes.resources(self._pid))
        return LoopCount(
            self.repeats, round(self.seconds, 4), self._held_at_first, self._held_at_last, self.slowest
        )


class ScriptWatch:
    """Enforces a script's deadlines: each phase is timed by one of a few clocks, and each clock has a deadline.

    Time on a clock adds up, so no order of markers can put the deadline off for ever. The clocks are reset only by
    a new step of a sequence, once per step, and by a new repeat of a loop, until the loop's time is up.
    """

    def __init__(self, child: Child, channel: Channel, sampler: str | None, request: RunScript) -> None:
        self.tree = StartedTree(child, channel, sampler, self._on_output)
        self.start_up = 0.0  # the seconds before the script's own lines
        self._request = request
        self._seen = Observation(phase="start", forked=child.forked, shared=request.share)
        self._stopwatch = Stopwatch()
        self._counted_until = 0.0
        self._spent: dict[str, float] = {}
        self._deadlines: dict[str, Deadline] = {}
        self._carry = b""
        self._loop = _LoopCounter(child.pid)

    @property
    def _clock(self) -> str:
        return CLOCKS.get(self._seen.phase, "work")

    def until_end(self) -> Observation:
        tree, began, ticked = self.tree, time.monotonic(), 0.0
        while self._is_running():
            deadline, spent = self._deadline(), self._count_time()
            # Checking a deadline takes time, in which the script may move on.
            if deadline.has_expired(spent) and deadline is self._deadline() and self._is_running():
                self._stop(deadline)
                break
            if self._counted_until - ticked > _TICK_SECONDS:
                ticked = self._counted_until
                tree.channel.offer(Tick(self._seen.phase, spent, deadline.limit, self._loop.count()))
            if self._is_running():
                tree.read(min(deadline.seconds_left(spent), _TICK_SECONDS))
        else:
            self._count_time()
            tree.drain()
            if self._seen.status is None:  # else it is a shared process, or a spare that is still exiting
                self._seen = replace(self._seen, status=tree.child.poll(), survivor=tree.kill())
        wall = time.monotonic() - began
        return replace(self._seen, wall=wall, stderr=tree.tail(STDERR), count=self._loop.count())

    def _is_running(self) -> bool:
        return self._seen.status is None and self.tree.child.poll() is None

    def _deadline(self) -> Deadline:
        if self._clock not in self._deadlines:
            limit = self._request.limits[self._clock]
            whole = self._request.whole_timeout if self._clock == "work" else limit
            self._deadlines[self._clock] = Deadline(self.tree, limit, whole, self.tree.channel.send)
        return self._deadlines[self._clock]

    def _count_time(self) -> float:
        """Add the time since the last call to the current clock, and return its total."""
        now = self._stopwatch.read()
        spent = self._spent[self._clock] = self._spent.get(self._clock, 0.0) + now - self._counted_until
        self._counted_until = now
        if self._clock == "start-up":
            self.start_up = max(spent, self.start_up)
        if self._clock == "work" and spent > self._seen.seconds:
            self._seen, self._loop.slowest = replace(self._seen, seconds=spent), self._loop.on_the_clock
        return spent

    def _stop(self, deadline: Deadline) -> None:
        tree = self.tree
        seen = replace(self._seen, stopped_for="deadline", limit=deadline.limit, progress=deadline.progress)
        # Sampling takes a second, so skip it at a shortened deadline: a result quotes only full timeouts.
        snapshot = None if deadline.is_short else tree.snapshot(deadline.last_sampling)
        seen = replace(seen, process=tree.most_stuck(), snapshot=snapshot)
        tree.abort()
        self._seen = replace(seen, survivor=tree.kill())

    def _on_output(self, stream: int, data: bytes) -> None:
        if stream != STDOUT:
            return
        data, end, markers = self._carry + data, 0, self._loop.markers
        for marker in _MARKER.finditer(data):
            end = marker.end()
            self._on_marker(marker[1].decode(), marker[2].decode(errors="replace"))
        self._carry = data[max(end, len(data) - _CARRY) :]
        if self._loop.markers > markers:
            self._count_time()
            self._loop.note_time(self._counted_until)
            # The script's own timer ends the loop long before.
            if self._loop.seconds < 2 * self._request.loop_seconds:
                self._spent, self._deadlines = {}, {}

    def _on_marker(self, name: str, value: str) -> None:
        seen = self._seen
        if name == "phase" and value[:40] != seen.phase:
            self._count_time()
            self._seen = replace(self._seen, phase=value[:40], imported=seen.imported or value == "import")
        elif name == "step" and (seen.step or 0) < self._request.steps:
            self._count_time()
            self._seen = replace(self._seen, step=(seen.step or 0) + 1)
            self._spent, self._deadlines = {}, {}
        elif name == "repeat" and self._request.loop_seconds and _COUNT.fullmatch(value):
            self._loop.repeats, self._loop.markers = int(value), self._loop.markers + 1
        elif name == "gpu memory" and _COUNT.fullmatch(value):
            self._loop.note_held({"GPU memory": int(value)})
        elif name == "seconds" and _SECONDS.fullmatch(value):
            self._seen = replace(seen, op_seconds=(seen.op_seconds or 0) + float(value))
        elif name == "facts":
            with contextlib.suppress(ValueError):
                facts = self.tree.channel.secrets.hide_in(json.loads(value))
                self._seen = replace(seen, facts=Encoded(json.dumps(facts)))
        elif name == "done" and self._request.share:
            self._seen = replace(seen, status=0)
        elif name == "leaving" and self._request.may_linger and value == str(self.tree.child.pid):
            left_nothing_behind = all(task.id == self.tree.child.pid for task in self.tree.processes())
            self._seen = replace(seen, status=0 if left_nothing_behind else None)
