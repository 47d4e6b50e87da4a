"""Which threads and processes work for one op in flight. Only their progress gives the op more time."""

from __future__ import annotations

import time

from ..os import processes
from ..os.interface import Task
from .progress import Workers
from .trace_folder import OpInFlight

# A library's threads that compile kernels are busy. Those that a program starts to log or to poll mostly sleep.
_LEAST_SHARE_OF_A_CORE = 0.1


class OpWorkers:
    """Finds the op's own thread, busy threads that started during the op, and the processes that these started.

    The system does not say which thread started a process. A new one counts as the op's if, when it appears, one of
    the op's threads is waiting for a child or has just read something, as it does from a child's pipe.
    """

    def __init__(self, op: OpInFlight) -> None:
        self._op, self._began = op, processes.ticks_at(op.began)
        self._reads: dict[int, int] | None = None  # each thread's read count at the last check
        self._is_the_ops: dict[int, bool] = {}  # by pid

    def find(self) -> Workers:
        pid = self._op.pid
        process = processes.find(pid)
        threads = self._threads()
        reads = {thread: processes.io_counts(pid, thread).reads for thread in threads}
        is_first_look = self._reads is None  # then there is nothing to compare with
        runs_children = is_first_look or any(
            count > (self._reads or {}).get(thread, 0) or processes.waits_for_a_child(pid, thread)
            for thread, count in reads.items()
        )
        self._reads = reads
        started = self._started_by_the_op(runs_children)
        return Workers([process, *started] if process else [], pid, threads, runs_children)

    def _threads(self) -> frozenset[int]:
        live = processes.threads(self._op.pid)
        # After a fork a record may still name the parent's thread, which has become the child's first.
        own = [thread for thread in live if thread.id == self._op.thread] or live[:1]
        return frozenset(thread.id for thread in (*own, *filter(self._is_a_helper, live)))

    def _is_a_helper(self, thread: Task) -> bool:
        age = processes.ticks_at(time.monotonic()) - thread.born
        return thread.born > self._began and thread.cpu_ticks > age * _LEAST_SHARE_OF_A_CORE

    def _started_by_the_op(self, runs_children: bool) -> list[Task]:
        earlier, self._is_the_ops = self._is_the_ops, {}
        descendants = processes.descendants(self._op.pid)
        for task in descendants:
            if task.parent == self._op.pid:
                self._is_the_ops[task.id] = earlier.get(task.id, runs_children and task.born >= self._began)
            else:
                self._is_the_ops[task.id] = self._is_the_ops.get(task.parent, False)
        return [task for task in descendants if self._is_the_ops[task.id]]
