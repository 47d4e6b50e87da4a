"""Observing running processes that we did not start: their stacks, and what moves in them. They are not changed."""

from __future__ import annotations

import os
import platform
import time
from dataclasses import replace
from typing import Any, Callable, Mapping, Sequence

from ..common.flag_names import is_among
from ..common.gpu_state import GpuState
from ..common.motion import ProcessMotion, ThreadMotion
from ..common.protocol import Observe, Observed, Snapshot
from ..common.stopwatch import Stopwatch
from ..common.torch_version import torch_versions
from ..os import processes, starting, system_log
from ..os.interface import Task, ThreadCounts
from . import lock_lines, selection, stack_counts, stack_memory
from .bounded_reads import BoundedReads
from .channel import Channel
from .queue_look import QueueLook
from .sampling import MOST_PROCESSES, Sampling
from .selection import Process
from .stack_memory import Copies

# Healthy GPU-bound work leaves its wait for as little as a thousandth of the time.
_SAMPLES_A_SECOND_ON_A_GPU = 1000
_SAMPLES_A_SECOND = 50
_BYTES_THAT_A_PIPE_TAKES_WHOLE = 4096

Counts = Mapping[int, ThreadCounts]  # by thread


class Onlooker:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._reads = BoundedReads(self._idle)

    def observe(self, request: Observe, sampler: str | None) -> Observed:
        if not request.pids:
            candidates = self._read(_without_ours(processes.of_this_user()))
            roots = selection.chosen(candidates, request.job, os.environ.get("SLURM_STEP_ID"))
            return self._look_at(roots, request, sampler)
        given = {pid: processes.find(pid) for pid in request.pids}
        roots = [_process_of(task) for task in given.values() if task]
        return replace(
            self._look_at(roots, request, sampler),
            absent=tuple(pid for pid, task in given.items() if task is None),
            ended=tuple(pid for pid in roots if not processes.threads(pid)),
        )

    def _look_at(self, roots: Sequence[int], request: Observe, sampler: str | None) -> Observed:
        first, host = _trees(roots), platform.node()
        if not first:
            return Observed(host)
        found = {process.task.id: process for process in self._read(first)}
        queues = QueueLook(list(found)[:MOST_PROCESSES]).finish(self._idle)
        rates = {pid: _rate(process, request) for pid, process in list(found.items())[:MOST_PROCESSES]}
        on_a_gpu = [found[pid].task for pid, rate in rates.items() if rate == _SAMPLES_A_SECOND_ON_A_GPU]
        copy_stacks = self._stack_copier(on_a_gpu, sampler)
        copies, before = copy_stacks(), {pid: processes.thread_counts(pid) for pid in found}
        waited = Stopwatch()
        with stack_counts.counting(sampler, rates, request.seconds, self._idle) as stacks:
            while waited.read() < request.seconds:
                self._channel.wait(min(0.5, request.seconds - waited.read()))
            tasks, seconds = _trees(roots), waited.read()
            after = {task.id: processes.thread_counts(task.id) for task in tasks}
        rewritten = {
            tid for pid, now in copy_stacks().items() for tid in stack_memory.rewritten(copies.get(pid, {}), now)
        }
        shown = _most_telling(tasks, before, after)
        unlimited = {tid for task in shown for tid in after[task.id] if processes.waits_without_limit(task.id, tid)}
        queues = QueueLook([task.id for task in shown], queues).finish(self._idle)
        sampling = Sampling(sampler, shown, native=False).finish(self._idle)
        if request.in_full:
            reasons = {
                pid: _why_no_pause(process, _written(before[pid], after[pid]) / seconds)
                for pid, process in found.items()
                if pid in sampling.dumps
            }
            sampling.add_native_stacks({pid: why for pid, why in reasons.items() if why}).finish(self._idle)
        ranks = selection.ranks([p for pid, p in found.items() if pid in sampling.dumps or p.has_gpu_software])

        def motion(pid: int) -> ProcessMotion:
            dumped = {thread["os_thread_id"]: thread for thread in sampling.dumps.get(pid, ())}
            threads = []
            for tid in sampling.thread_ids(pid):
                grown = _growth(before.get(pid, {}).get(tid), after[pid].get(tid), seconds)
                sampled = _with_samples(grown, stacks, pid, dumped.get(tid))
                threads.append(
                    replace(
                        sampled, id=tid, waits_without_limit=tid in unlimited, rewrote_its_stack=tid in rewritten
                    )
                )
            if pid not in found:
                return ProcessMotion(pid, tuple(threads), is_new=True)
            plain = ProcessMotion(pid, tuple(threads), found[pid].is_readable, found[pid].has_a_gpu)
            plain = replace(plain, handles_termination=processes.handles_termination(pid))
            return replace(plain, world_size=ranks[pid].world_size, job=ranks[pid].job) if pid in ranks else plain

        sleepers = sampling.unexplained_sleepers()
        at_locks = self._reads.of_each(sleepers, lambda pid: lock_lines.threads_at_a_lock(sleepers[pid]))
        snapshot = sampling.snapshot(at_locks={thread for threads in at_locks.values() for thread in threads})
        placed = tuple(
            replace(process, rank=ranks[process.pid].number if process.pid in ranks else None, host=host)
            for process in snapshot.processes
        )
        typical = max(found.values(), key=lambda process: (process.has_a_gpu, process.has_gpu_software))
        return Observed(
            host,
            Snapshot(placed, snapshot.problem, gpu=_on(host, queues)),
            tuple(motion(process.pid) for process in placed),
            round(seconds, 1),
            len(tasks) - len(shown),
            torch_versions(typical.torch_folder),
            {name: value for name, value in typical.environment.items() if is_among(name, request.names)},
            system_log.of_last(_age(tasks), {task.id: task.name for task in tasks}) if request.in_full else None,
        )

    def _idle(self) -> None:
        self._channel.wait(0.02)

    def _read(self, tasks: Sequence[Task]) -> list[Process]:
        """Return the processes with their environment and mapped files, or without them if a read blocks."""
        bare = {task.id: Process(task) for task in tasks}

        def read(pid: int) -> Process:
            has_a_gpu = bool(processes.open_gpu_device(pid))
            environment, files = processes.environment(pid), processes.mapped_files(pid)
            return Process(bare[pid].task, environment, files, has_a_gpu, processes.may_read(pid))

        answers = list({**bare, **self._reads.of_each(bare, read)}.values())
        for process in answers:
            self._channel.secrets.learn(process.environment)
        return answers

    def _stack_copier(self, tasks: Sequence[Task], sampler: str | None) -> Callable[[], dict[int, Copies]]:
        """Return a function that copies the stack memory of these processes' Python threads."""
        dumps = Sampling(sampler, tasks, native=False).finish(self._idle).dumps
        idents = {
            pid: {thread["os_thread_id"]: thread["thread_id"] for thread in dump if thread["os_thread_id"]}
            for pid, dump in dumps.items()
        }
        return lambda: self._reads.of_each(idents, lambda pid: stack_memory.copies(pid, idents[pid]))


def _process_of(task: Task) -> int:
    """Return the pid of the task's process. The task may be a thread, whose id top and the GPU's driver show."""
    older = [thread for thread in processes.threads(task.id) if (thread.born, thread.id) < (task.born, task.id)]
    first = min(older, key=lambda thread: (thread.born, thread.id), default=task)
    return first.id if processes.find(first.id) else task.id


def _trees(roots: Sequence[int]) -> list[Task]:
    """Return these processes and their descendants, parents first."""
    tasks: dict[int, Task] = {}
    for root in roots:
        if root not in tasks and (task := processes.find(root)) and processes.threads(root):
            tasks.update({one.id: one for one in (task, *processes.descendants(root))})
    return sorted(_without_ours(list(tasks.values())), key=lambda task: (task.born, task.id))


def _without_ours(tasks: Sequence[Task]) -> list[Task]:
    """Return these processes without the supervisor's own and its helpers."""
    root = starting.containing_pid()
    ours = {root, *(task.id for task in processes.descendants(root))}
    return [task for task in tasks if task.id not in ours]


def _rate(process: Process, request: Observe) -> int:
    """Return how many times a second to sample the process's stacks.

    A DataLoader worker only inherits the GPU's files.
    """
    drives_a_gpu = process.has_a_gpu and process.task.name != "pt_data_worker"
    return _SAMPLES_A_SECOND_ON_A_GPU if drives_a_gpu and request.closely else _SAMPLES_A_SECOND


def _written(before: Counts, after: Counts) -> int:
    return sum(counts.written - before.get(thread, ThreadCounts()).written for thread, counts in after.items())


def _why_no_pause(process: Process, bytes_a_second: float) -> str:
    if bytes_a_second > _BYTES_THAT_A_PIPE_TAKES_WHOLE:
        return "that could cut short one of its writes"
    # The event loops beside torch all wait again, and a wait for the GPU shows only in a native stack.
    if not process.has_gpu_software and processes.effect_of_a_pause(process.task.id) == "ends a wait early":
        return "that would end one of its waits early"
    return ""


def _most_telling(tasks: Sequence[Task], before: Mapping[int, Counts], after: Mapping[int, Counts]) -> list[Task]:
    """Return as many of the processes as a snapshot holds, in their order: the busiest few, and then the oldest."""

    def cpu_seconds(task: Task) -> float:
        then, now = before.get(task.id, {}).values(), after[task.id].values()
        return sum(counts.cpu_seconds for counts in now) - sum(counts.cpu_seconds for counts in then)

    busiest = sorted(tasks[MOST_PROCESSES // 2 :], key=cpu_seconds, reverse=True)[: MOST_PROCESSES // 8]
    kept = list(dict.fromkeys(task.id for task in (*busiest, *tasks)))[:MOST_PROCESSES]
    return [task for task in tasks if task.id in kept]


def _on(host: str, state: GpuState) -> GpuState:
    return replace(state, queues=tuple(replace(queue, host=host) for queue in state.queues))


def _age(tasks: Sequence[Task]) -> float:
    """Return the age in seconds of the oldest of these processes."""
    now = time.monotonic()
    ticks_a_second = processes.ticks_at(now + 100) - processes.ticks_at(now)
    return 100 * max((processes.ticks_at(now) - task.born for task in tasks), default=0) / ticks_a_second


def _growth(before: ThreadCounts | None, after: ThreadCounts | None, seconds: float) -> ThreadMotion:
    if after is None:  # it began only just now
        return ThreadMotion(sleeps=1)
    before = before or ThreadCounts()
    return ThreadMotion(
        share_of_a_core=round((after.cpu_seconds - before.cpu_seconds) / seconds, 3),
        sleeps=after.sleeps - before.sleeps,
        page_faults=after.page_faults - before.page_faults,
        reads=after.reads - before.reads,
        written=after.written - before.written,
    )


def _with_samples(
    motion: ThreadMotion, stacks: stack_counts.StackCounts, pid: int, dumped: dict[str, Any] | None
) -> ThreadMotion:
    counts = stacks.of(pid, dumped) if dumped else None
    if not dumped or not counts:
        return motion
    return replace(motion, samples=sum(counts.values()), changed_frames=stack_counts.changed_frames(counts, dumped))
