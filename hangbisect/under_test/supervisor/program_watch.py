"""Watching a program: an op or a collective that does not end, a silence, the time, a full disk, and Ctrl-C."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Callable

from ..common import protocol, ranks, trace_files
from ..common.gpu_state import GpuState
from ..common.protocol import Observation, RunProgram, Snapshot, StopCause
from ..common.stopwatch import Stopwatch
from ..os import processes
from ..os.interface import STDERR, STDOUT
from . import sampling
from .deadline import Deadline
from .op_workers import OpWorkers
from .queue_look import QueueLook
from .trace_folder import RING_BYTES, OpInFlight, TraceFolder
from .tree import StartedTree

_LOOK_SECONDS = 0.1
_SLOW_LOOK_SECONDS = 1.0  # for the ranks and the disk
_DUMP_SECONDS = 0.3
_DISK_BLOCK = 4096


def cannot_record(request: RunProgram, problem: str | None) -> Observation:
    return Observation(
        refusal=f"cannot record in {request.folder}: {problem or 'a process could not make its file there'}. "
        f"The trace needs {RING_BYTES // 2**20} MiB for each process: make room and resume, or give another --out"
    )


class ProgramWatch:
    def __init__(
        self, tree: StartedTree, folder: TraceFolder, request: RunProgram, learn_secrets: Callable[[], None]
    ) -> None:
        self._tree, self._folder, self._request, self._learn_secrets = tree, folder, request, learn_secrets
        self._stopwatch = Stopwatch()
        self._active_at: dict[int, float] = {}  # when each process last began or ended an op
        self._silent_since = 0.0
        self._op_deadlines: dict[OpInFlight, tuple[float, Deadline]] = {}  # each with the time that it began
        limit = None if request.is_traced else request.stop_after
        self._untraced_deadline = Deadline(tree, limit, limit, tree.channel.send) if limit else None
        self._reports_of_this_silence = self._pauses = 0
        self._next_look_at_ranks = self._next_look_at_disk = 0.0
        self._ranks_at_last_look: object = None
        self._interrupted: Observation | None = None  # what was seen at the first Ctrl-C
        self._kill_at = float("inf")

    def until_end(self) -> Observation:
        """Watch the program until it ends or has to be stopped, and kill all that is left of it."""
        tree, began = self._tree, time.monotonic()
        seen = (
            self._watch_while(lambda: tree.child.poll() is None, self._reason_to_stop) or self._after_the_command()
        )
        left_running = tuple(task.id for task in tree.processes())
        self._folder.look()  # which logs the ends of those that ended by themselves
        seen = replace(seen, seconds=self._stopwatch.read(), left_running=left_running, survivor=tree.kill())
        return replace(seen, wall=time.monotonic() - began, stderr=tree.tail(STDERR), stdout=tree.tail(STDOUT))

    def _watch_while(
        self, goes_on: Callable[[], bool], look: Callable[[], Observation | None]
    ) -> Observation | None:
        looked_at = self._stopwatch.read()
        while goes_on():
            self._tree.read(_LOOK_SECONDS)
            self._obey(self._tree.channel.request())
            if self._stopwatch.read() >= self._kill_at:
                return self._interrupted
            if self._stopwatch.read() - looked_at >= _LOOK_SECONDS and goes_on():
                if stop := look():
                    return stop
                looked_at = self._stopwatch.read()
        return None

    def _after_the_command(self) -> Observation:
        """Wait for the ops that the command's surviving processes are running: a kill would hide a hang."""
        unfinished = set(self._look_at_ops())

        def overdue() -> Observation | None:
            unfinished.intersection_update(self._look_at_ops())
            return self._overdue_op(list(unfinished))

        stop = self._watch_while(lambda: bool(unfinished) and not self._interrupted, overdue)
        seen = self._interrupted or stop or self._recording_failure(at_the_end=True) or Observation()
        return replace(seen, status=self._tree.child.poll())

    def _obey(self, interrupt: protocol.Interrupt | None) -> None:
        if interrupt is None:
            return
        if not self._interrupted:
            self._interrupted = self._look_before_interrupting()
            self._tree.child.interrupt()
        if interrupt.grace is not None:
            self._kill_at = min(self._kill_at, self._stopwatch.read() + interrupt.grace)

    def _look_before_interrupting(self) -> Observation:
        """Report the program's status. An op that stays in flight all the while is taken to be stuck."""
        before = self._look_at_ops()
        snapshot = self._report_status()
        self._tree.read(_LOOK_SECONDS)
        stuck = min(set(before) & set(self._look_at_ops()), key=lambda op: op.began, default=None)
        if stuck is None:
            return Observation(stopped_for="user")
        return Observation(stopped_for="user", stuck_op=(stuck.pid, stuck.number), snapshot=snapshot)

    def _look_at_ops(self) -> list[OpInFlight]:
        """Note which processes have been active, pass on any wrong value, and return the ops in flight."""
        active, ops = self._folder.look()
        if active:
            self._silent_since, self._reports_of_this_silence = self._stopwatch.read(), 0
            self._active_at.update(dict.fromkeys(active, self._silent_since))
        for event in self._folder.new_events():
            if event["event"] == "value" and event["kind"] == "wrong":
                self._tree.channel.send(protocol.Alarm(event["words"]))
        return ops

    def _reason_to_stop(self) -> Observation | None:
        if not self._request.is_traced:
            return None if self._interrupted else self._untraced_overdue()
        ops, stop_after = self._look_at_ops(), self._request.stop_after
        stop = self._deadlock_of_ranks() or self._overdue_op(ops)
        if stop or self._interrupted:  # after Ctrl-C it may take as long as it needs to save its work
            return stop
        if stop_after is not None and self._stopwatch.read() >= stop_after:
            return self._observation("time", stop_after)
        return self._recording_failure() or self._on_silence(is_in_an_op=bool(ops))

    def _untraced_overdue(self) -> Observation | None:
        deadline = self._untraced_deadline
        if deadline and deadline.has_expired(self._stopwatch.read()) and self._tree.child.poll() is None:
            return replace(self._observation("time", deadline.limit), progress=deadline.progress)
        return None

    def _recording_failure(self, *, at_the_end: bool = False) -> Observation | None:
        """Return a refusal if the recording has gaps: a hang could go unnoticed, and a pass would mean nothing."""
        if not self._request.is_traced or (self._stopwatch.read() < self._next_look_at_disk and not at_the_end):
            return None
        self._next_look_at_disk = self._stopwatch.read() + _SLOW_LOOK_SECONDS
        if self._folder.has_an_unrecorded_process():
            return cannot_record(self._request, self._folder.lack_of_room(RING_BYTES))
        problem = self._folder.lack_of_room(_DISK_BLOCK)
        return cannot_record(self._request, problem) if problem else None

    def _silent_for(self) -> float:
        return self._stopwatch.read() - self._silent_since

    def _on_silence(self, *, is_in_an_op: bool) -> Observation | None:
        request, under_way = self._request, self._folder.has_had_an_op
        if request.stall_after is not None:
            limit = request.stall_after if under_way else request.startup
            if self._silent_for() >= limit and not self._connecting(self._folder.ranks()) and not self._is_paused():
                return self._observation("silence", limit)
        # An op in flight has a deadline of its own. A silence is reported again each time that its length has
        # doubled.
        first_report = request.timeout if under_way else request.startup
        if not is_in_an_op and self._silent_for() >= first_report * 2**self._reports_of_this_silence:
            self._reports_of_this_silence += 1
            self._folder.remove_empty_dumps()
            self._report_status()
        return None

    def _is_paused(self) -> bool:
        """Return whether the program is paused. If so its silence is timed afresh, a limited number of times."""
        self._pauses += 1
        if self._pauses <= protocol.PATIENCE and any(task.is_paused for task in self._tree.processes()):
            self._silent_since = self._stopwatch.read()
            return True
        return False

    def _connecting(self, known: dict[int, ranks.Rank]) -> set[int]:
        """Return the ranks that are in a group's first collective, and still within the start-up allowance."""
        now = self._stopwatch.read()
        return {
            number
            for number, rank in known.items()
            if _is_in_a_first_collective(rank, known)
            and now - self._active_at.get(rank.pid, now) < self._request.startup
        }

    def _deadlock_of_ranks(self) -> Observation | None:
        request, now = self._request, self._stopwatch.read()
        quiet = {pid for pid, at in self._active_at.items() if now - at >= request.timeout}
        if not quiet or now < self._next_look_at_ranks:
            return None
        self._next_look_at_ranks = now + _SLOW_LOOK_SECONDS
        known = self._folder.ranks()
        dead = {number for number, rank in known.items() if not processes.state_of(rank.pid)}
        overdue = {number for number, rank in known.items() if rank.pid in quiet and rank.waits_in} - dead
        if not dead:
            overdue -= self._connecting(known)
        # A rank notices the end of a collective a moment late, so two checks in a row must agree.
        before, self._ranks_at_last_look = self._ranks_at_last_look, (known, dead)
        if before != (known, dead) or not ranks.is_deadlock(known, overdue, dead):
            return None
        self._next_look_at_ranks = now + request.timeout
        had_the_allowance = not dead and any(_is_in_a_first_collective(known[number], known) for number in overdue)
        seen = self._observation("collective", request.startup if had_the_allowance else request.timeout)
        elsewhere = {p.pid for p in (seen.snapshot or Snapshot()).processes if ranks.is_outside_torch(p)}
        waiting = {number for number in overdue if dead or known[number].pid not in elsewhere}
        # A snapshot takes time, in which the ranks may go on.
        return seen if self._folder.ranks() == known and ranks.is_deadlock(known, waiting, dead) else None

    def _overdue_op(self, ops: list[OpInFlight]) -> Observation | None:
        now = self._stopwatch.read()
        self._op_deadlines = {op: self._op_deadlines.get(op) or (now, self._deadline_of(op)) for op in ops}
        for op, (began, deadline) in self._op_deadlines.items():
            # Checking a deadline takes time, in which the op may end.
            if deadline.has_expired(now - began) and op in self._folder.in_flight(op.pid):
                seen = self._observation("op", deadline.limit)
                return replace(seen, progress=deadline.progress, stuck_op=(op.pid, op.number))
        return None

    def _deadline_of(self, op: OpInFlight) -> Deadline:
        limit = self._request.startup if op.op == trace_files.IMPORT else self._request.timeout
        return Deadline(self._tree, limit, limit, self._tree.channel.send, OpWorkers(op).find)

    def _observation(self, cause: StopCause, limit: float) -> Observation:
        state = self._tree.most_stuck()
        return Observation(stopped_for=cause, limit=limit, process=state, snapshot=self._snapshot())

    def _report_status(self) -> Snapshot:
        files = {name: protocol.pack(data) for name, data in self._folder.contents().items()}
        snapshot = self._snapshot()
        self._learn_secrets()
        self._tree.channel.send(protocol.StatusReport(snapshot, files))
        return snapshot

    def _snapshot(self) -> Snapshot:
        silent_for = self._silent_for() if self._request.is_traced else 0.0
        earlier = self._queues(None)
        snapshot = self._tree.snapshot()
        with_stacks = tuple(map(self._with_python_stacks, snapshot.processes))
        return replace(snapshot, processes=with_stacks, silent_for=silent_for, gpu=self._queues(earlier))

    def _queues(self, earlier: GpuState | None) -> GpuState:
        pids = [task.id for task in self._tree.processes()][: sampling.MOST_PROCESSES]
        return QueueLook(pids, earlier).finish(lambda: self._tree.read(0.02))

    def _with_python_stacks(self, process: protocol.ProcessStacks) -> protocol.ProcessStacks:
        """Ask the tracer for the Python stacks of a process in which the sampler saw none."""
        before = self._folder.dump_of(process.pid) or ""
        can_be_asked = trace_files.prints_stacks_on_signal(self._folder.path, process.pid)
        if not can_be_asked or any(thread.python for thread in process.threads):
            return process
        processes.request_stack_dump(process.pid)
        waited = Stopwatch()
        while waited.read() < _DUMP_SECONDS:
            self._tree.read(0.05)
        return sampling.with_dumped_stacks(process, (self._folder.dump_of(process.pid) or "")[len(before) :])


def _is_in_a_first_collective(rank: ranks.Rank, known: dict[int, ranks.Rank]) -> bool:
    """Return whether the rank waits in its group's first collective, which all members have begun alike.

    NCCL builds the group's communicator there, which can take a minute.
    """
    waiting = rank.waits_in
    if waiting is None or waiting.place != 1:
        return False
    # A member on another machine has no ring here, and may have begun it too.
    return not known.keys() & set(ranks.absent_from(waiting, known)) and not ranks.first_difference(known)
