"""Watching one child to its end or its deadline. It reports what happened and draws no verdict."""

from __future__ import annotations

import os
import re
import signal
import time
from typing import Any, Sequence

from . import processes
from .channel import Channel
from .children import Child

_MARKER = re.compile(rb"\[(phase|step|seconds|facts)\] ([^\n]{1,4000})\n")
_SECONDS = re.compile(r"[0-9]{1,9}(?:\.[0-9]+)?(?:e-[0-9]+)?")
_CARRY = 4096
_TAIL = 32 * 1024
_STACK_SECONDS = 0.3
_MOST_STACKS = 3
_GRACE_SECONDS = 5.0
_REPORT_SECONDS = 0.1


class Watch:
    """Each phase runs on a clock (`clocks`, else "work"), and each clock has a limit.

    Time on a clock adds up, so no order of markers can put the deadline off for ever. Only a new step
    of a sequence winds the clocks back, and only as often as there are steps.
    """

    def __init__(self, child: Child, channel: Channel, request: dict[str, Any]) -> None:
        self.child, self.channel = child, channel
        self.clocks: dict[str, str] = request.get("clocks", {})
        self.limits: dict[str, float] = request.get("limits", {})
        self.steps: int = request.get("steps", 0)
        self.open = list(child.pipes)
        self.phase, self.step = "start", 0
        self.imported = False
        self.facts = "{}"
        self.op_seconds = 0.0
        self.spent: dict[str, float] = {}
        self.longest_work = 0.0
        self.ends_at = float("inf")
        self.began = self.ticked = self.reported = time.monotonic()
        self.carry = self.stderr = b""

    @property
    def clock(self) -> str:
        return self.clocks.get(self.phase, "work")

    def until_end(self, spared: set[int]) -> dict[str, Any]:
        while self.child.poll() is None and self._remaining() > 0:
            self._read(min(self._remaining(), 0.25), self.child.wakers)
            self._obey(self.channel.request())
            self._report()
        self._remaining()
        timed_out = self.child.poll() is None
        if not timed_out:
            self._drain()
        seen = {
            "status": self.child.poll(),
            "timed_out": timed_out,
            "phase": self.phase,
            "clock": self.clock,
            "step": self.step or None,
            "imported": self.imported,
            "seconds": max(self.longest_work, self.spent.get("work", 0.0)),
            "op_seconds": self.op_seconds or None,
            "facts": self.facts,
            "process": self._ask_for_stacks(spared) if timed_out else None,
            "survivor": processes.kill_descendants(spared),
        }
        self._drain()
        return {**seen, "wall": time.monotonic() - self.began, "stderr": self.stderr.decode(errors="replace")}

    def _remaining(self) -> float:
        now = time.monotonic()
        self.spent[self.clock] = self.spent.get(self.clock, 0.0) + now - self.ticked
        self.ticked = now
        return min(self.limits.get(self.clock, float("inf")) - self.spent[self.clock], self.ends_at - now)

    def _obey(self, request: dict[str, Any] | None) -> None:
        if request and request["do"] == "interrupt":
            processes.send(-self.child.pid, signal.SIGINT)
            self.ends_at = time.monotonic() + _GRACE_SECONDS
        elif request:
            self.ends_at = 0

    def _report(self) -> None:
        if self.limits and self.ticked - self.reported > _REPORT_SECONDS:
            self.reported = self.ticked
            progress = {"phase": self.phase, "spent": self.spent.get(self.clock, 0.0)}
            self.channel.send({"progress": {**progress, "limit": self.limits[self.clock]}})

    def _read(self, seconds: float, wakers: Sequence[int] = ()) -> bool:
        ready = [fd for fd in self.channel.wait([*self.open, *wakers], seconds) if fd in self.open]
        for fd in ready:
            data = os.read(fd, 2**16)
            if not data:
                self.open.remove(fd)
            elif fd == self.child.pipes[0]:
                self._scan(self.carry + data)
            else:
                self.stderr = (self.stderr + data)[-_TAIL:]
        return bool(ready)

    def _drain(self) -> None:
        # A pipe holds a few reads at most. More than that is a descendant that is still writing.
        for _ in range(20):
            if not self._read(0):
                return

    def _scan(self, data: bytes) -> None:
        end = 0
        for match in _MARKER.finditer(data):
            end = match.end()
            name, value = match.group(1).decode(), match.group(2).decode(errors="replace")
            self._remaining()
            if name == "phase":
                self.phase = value[:40]
                self.imported |= value == "import"
            elif name == "step" and self.step < self.steps:
                self.step += 1
                self.longest_work = max(self.longest_work, self.spent.get("work", 0.0))
                self.spent = {}
            elif name == "seconds" and _SECONDS.fullmatch(value):
                self.op_seconds += float(value)
            elif name == "facts":
                self.facts = value
        self.carry = data[max(end, len(data) - _CARRY) :]

    def _ask_for_stacks(self, spared: set[int]) -> dict[str, Any] | None:
        """Abort parents before children: a parent that saw its child die would move on."""
        pids = processes.descendants(spared)
        stood = [state for state in map(processes.describe, pids) if state]
        for pid in pids[:_MOST_STACKS]:
            processes.send(pid, signal.SIGABRT)
            deadline = time.monotonic() + _STACK_SECONDS
            while processes.describe(pid) and time.monotonic() < deadline:
                self._read(0.01)
        return min(stood, key=lambda state: state["state"] != "D", default=None)
