"""Watching a traced program: an op or a collective that does not end, a silence, the time, and Ctrl-C."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import sys
import time
from dataclasses import replace

from ..common import protocol, ranks, trace_files
from ..common.protocol import Observation, RunProgram, Snapshot, StopCause
from ..common.secrets import Secrets
from ..common.stopwatch import Stopwatch
from ..os import linux
from . import children, sampling, transfer
from .channel import Channel
from .expiry import Deadline
from .trace_folder import OpInFlight, TraceFolder
from .tree import Tree

_LOOK_SECONDS = 0.1
_DUMP_SECONDS = 0.3
_STARTUP = os.path.join(os.path.dirname(os.path.dirname(__file__)), "tracer", "startup")


def run_program(
    home: str, channel: Channel, spared: set[int], sampler: str | None, request: RunProgram
) -> Observation:
    config = os.path.join(home, "tracer.json")
    env = children.environment(request.env)
    if request.tracer:
        env[trace_files.CONFIG_VARIABLE] = config
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (_STARTUP, env.get("PYTHONPATH"))))
    try:
        folder = TraceFolder(request.folder)
        with open(config, "w", encoding="utf-8") as file:
            json.dump({**request.tracer, "folder": request.folder, "supervisor": os.getpid()}, file)
        for path, digest in request.files.items():
            transfer.place(home, digest, path)
        child = children.start(_command(request, env), env, request.stdin_and_stdout)
    except OSError as error:
        return Observation(refusal=f"{error.filename or request.argv[0]}: {error.strerror}")
    tree = Tree(
        child,
        channel,
        spared,
        sampler,
        lambda stream, data: channel.send(protocol.Output(stream, protocol.pack(data))),
    )
    try:
        return _ProgramWatch(tree, folder, request).until_end()
    finally:
        child.close()
        folder.remove_empty_dumps()
        folder.hide_in_dumps(Secrets(env))


def _command(request: RunProgram, env: dict[str, str]) -> list[str]:
    program, *arguments = request.argv
    if request.under_own_python:
        env["PATH"] = os.pathsep.join(filter(None, (os.path.dirname(sys.executable), env.get("PATH"))))
        if re.fullmatch(r"python[\d.]*", program):
            return [sys.executable, *arguments]
    is_source = program.endswith(".py") and not shutil.which(program)
    return [sys.executable, *request.argv] if is_source else request.argv


class _ProgramWatch:
    def __init__(self, tree: Tree, folder: TraceFolder, request: RunProgram) -> None:
        self._tree, self._folder, self._request = tree, folder, request
        self._stopwatch = Stopwatch()
        self._active_at: dict[int, float] = {0: 0.0}  # when each process last began or ended an op
        self._flights: dict[OpInFlight, tuple[float, Deadline]] = {}
        self._snapshots_of_this_silence = 0
        self._interrupts = self._pauses = 0
        self._next_look_at_ranks = 0.0
        self._ranks_at_last_look: object = None
        self._killed_at = float("inf")

    def until_end(self) -> Observation:
        tree, began, looked_at = self._tree, time.monotonic(), 0.0
        stop = None
        while stop is None and tree.child.poll() is None:
            tree.read(_LOOK_SECONDS)
            self._obey(tree.channel.request())
            if self._stopwatch.read() - looked_at >= _LOOK_SECONDS and tree.child.poll() is None:
                stop = self._reason_to_stop()
                looked_at = self._stopwatch.read()
        self._folder.look()
        seen = stop or Observation(status=tree.child.poll())
        seen = replace(seen, seconds=self._stopwatch.read(), survivor=tree.kill())
        if self._interrupts and not stop:
            seen = replace(seen, stopped_for="user")
        return replace(seen, wall=time.monotonic() - began, stderr=tree.stderr.decode(errors="replace"))

    def _obey(self, interrupt: protocol.Interrupt | None) -> None:
        if interrupt is None:
            return
        self._interrupts += 1
        if self._interrupts == 1:
            self._tell_standing()
            linux.send(-self._tree.child.pid, signal.SIGINT)
        if interrupt.grace is not None:
            self._killed_at = min(self._killed_at, self._stopwatch.read() + interrupt.grace)

    def _reason_to_stop(self) -> Observation | None:
        request, now = self._request, self._stopwatch.read()
        active, flights = self._folder.look()
        self._active_at.update(dict.fromkeys(active, now))
        if active:
            self._snapshots_of_this_silence = 0
        for event in self._folder.new_events():
            if event["event"] == "value" and event["kind"] == "wrong":
                self._tree.channel.send(protocol.Alarm(event["words"]))
        if now >= self._killed_at:
            return Observation(stopped_for="user")
        deadlock = self._deadlock_of_ranks(now)
        if deadlock:
            return deadlock
        overdue = self._overdue_op(flights, now)
        if overdue:
            flight, deadline = overdue
            stopped = self._observation("op", deadline.limit)
            return replace(stopped, progress=deadline.progress, stuck_op=(flight.pid, flight.number))
        if self._interrupts:
            return None  # it may take as long as it needs to save its work
        if request.stop_after is not None and now >= request.stop_after:
            return self._observation("time", request.stop_after)
        return self._on_silence(is_in_an_op=bool(flights))

    def _silent_for(self) -> float:
        return self._stopwatch.read() - max(self._active_at.values())

    def _on_silence(self, *, is_in_an_op: bool) -> Observation | None:
        request, under_way = self._request, self._folder.has_had_an_op
        if request.stall_after is not None:
            limit = request.stall_after if under_way else request.startup
            if self._silent_for() >= limit and not self._is_paused():
                return self._observation("silence", limit)
        # An op in flight has a deadline of its own. A silence is looked at again each time that it has doubled.
        first_notice = request.timeout if under_way else request.startup
        if not is_in_an_op and self._silent_for() >= first_notice * 2**self._snapshots_of_this_silence:
            self._snapshots_of_this_silence += 1
            self._folder.remove_empty_dumps()
            self._tell_standing()
        return None

    def _is_paused(self) -> bool:
        """A program that has been stopped begins its silence anew, as often as our patience allows."""
        self._pauses += 1
        if self._pauses <= protocol.PATIENCE and any(task.state == "T" for task in self._tree.tasks()):
            self._active_at[0] = self._stopwatch.read()
            return True
        return False

    def _deadlock_of_ranks(self, now: float) -> Observation | None:
        quiet = {pid for pid, at in self._active_at.items() if pid and now - at >= self._request.timeout}
        if not quiet or now < self._next_look_at_ranks:
            return None
        self._next_look_at_ranks = now + 1
        known = self._folder.ranks()
        dead = {number for number, rank in known.items() if not linux.describe(rank.pid)}
        overdue = {number for number, rank in known.items() if rank.pid in quiet and rank.waits_in} - dead
        # A rank notices the end of a collective a moment late, so it takes two looks that agree.
        before, self._ranks_at_last_look = self._ranks_at_last_look, (known, dead)
        if before != (known, dead) or not ranks.is_deadlock(known, overdue, dead):
            return None
        self._next_look_at_ranks = now + self._request.timeout
        seen = self._observation("collective", self._request.timeout)
        elsewhere = {p.pid for p in (seen.snapshot or Snapshot()).processes if ranks.is_outside_torch(p)}
        waiting = {number for number in overdue if dead or known[number].pid not in elsewhere}
        # A snapshot takes time, in which the ranks may go on.
        return seen if self._folder.ranks() == known and ranks.is_deadlock(known, waiting, dead) else None

    def _overdue_op(self, flights: list[OpInFlight], now: float) -> tuple[OpInFlight, Deadline] | None:
        self._flights = {
            flight: self._flights.get(flight) or (now, self._deadline_of(flight)) for flight in flights
        }
        for flight, (began, deadline) in self._flights.items():
            # Looking at a deadline takes time, in which the op may end.
            if deadline.has_expired(now - began) and flight in self._folder.in_flight(flight.pid):
                return flight, deadline
        return None

    def _deadline_of(self, flight: OpInFlight) -> Deadline:
        """Only the op's own thread, and what has been started since it began, can show that it gets somewhere."""
        began = linux.ticks_since_boot() - 2 * int(_LOOK_SECONDS * linux.TICKS_A_SECOND)
        limit = self._request.startup if flight.op == trace_files.IMPORT else self._request.timeout

        def tasks() -> list[linux.Task]:
            started = [task for task in linux.descendants(of=flight.pid) if task.born >= began]
            return [*filter(None, [linux.process(flight.pid)]), *started]

        return Deadline(
            self._tree,
            limit,
            limit,
            tasks,
            lambda thread: thread.born < began and thread.id != (flight.thread or flight.pid),
        )

    def _observation(self, cause: StopCause, limit: float) -> Observation:
        state, silent_for = self._tree.most_stuck(), self._silent_for()
        return Observation(
            stopped_for=cause, limit=limit, process=state, snapshot=replace(self._snapshot(), silent_for=silent_for)
        )

    def _tell_standing(self) -> None:
        files = {name: protocol.pack(data) for name, data in self._folder.contents().items()}
        silent_for = self._silent_for()
        self._tree.channel.send(protocol.Standing(replace(self._snapshot(), silent_for=silent_for), files))

    def _snapshot(self) -> Snapshot:
        snapshot = self._tree.snapshot()
        return replace(snapshot, processes=tuple(map(self._with_python_stacks, snapshot.processes)))

    def _with_python_stacks(self, process: protocol.ProcessStacks) -> protocol.ProcessStacks:
        """Where the sampler saw nothing, the tracer's signal handler prints the Python stacks."""
        before = self._folder.dump_of(process.pid)
        if before is None or any(thread.python for thread in process.threads):
            return process
        linux.send(process.pid, signal.SIGURG)
        waited = Stopwatch()
        while waited.read() < _DUMP_SECONDS:
            self._tree.read(0.05)
        return sampling.with_dumped_stacks(process, (self._folder.dump_of(process.pid) or "")[len(before) :])
