"""Signs that processes are making progress. CPU use and output do not count, since a hang has those too."""

from __future__ import annotations

import re
from typing import Collection, NamedTuple, Sequence

from ..os import processes
from ..os.interface import Task

WRITING = "writing files"
CHILDREN = "starting and ending child processes"
MOVING = "moving on through its code"

_LOG = re.compile(r"\.(log|out|err)(\.\d+)?$|/logs?/")


class Workers(NamedTuple):
    """The processes whose progress counts. In one of them it may be only some threads that count."""

    processes: Sequence[Task]
    partial_pid: int | None = None
    threads: frozenset[int] = frozenset()  # the threads that count in that process
    threads_run_children: bool = False  # if so, that process's ended children may be theirs

    def include(self, pid: int, thread: int) -> bool:
        return pid != self.partial_pid or thread in self.threads


class Activity(NamedTuple):
    """The counts that are compared between one sample and the next."""

    pids: frozenset[int]
    ended_children: int
    doubtful_ended_children: int  # the same, for a process in which only some threads count
    threads_run_children: bool
    written: int | None  # bytes, apart from the output that we read. None if output was under way
    written_to_disks: int
    file_sizes: int
    log_sizes: int
    has_other_outlets: bool  # it has pipes or logs, so what it writes need not be to a file


def activity(workers: Workers, our_outputs: Collection[str] = (), output_so_far: int = 0) -> Activity:
    """Take one sample of the workers' counts. The output that we read ourselves is left out."""
    whole = [task for task in workers.processes if task.id != workers.partial_pid]
    partial = [task for task in workers.processes if task.id == workers.partial_pid]
    counts = [processes.io_counts(task.id) for task in whole]
    counts += [processes.io_counts(task.id, thread) for task in partial for thread in workers.threads]
    files = [
        file for task in workers.processes for file in processes.open_files(task.id) if file.path not in our_outputs
    ]
    logs = {file for file in files if file.kind == "standard output" or _LOG.search(file.path)}
    return Activity(
        pids=frozenset(task.id for task in workers.processes),
        ended_children=sum(task.ended_children for task in whole),
        doubtful_ended_children=sum(task.ended_children for task in partial),
        threads_run_children=workers.threads_run_children,
        written=sum(count.written for count in counts) - output_so_far,
        written_to_disks=sum(count.written_to_disks for count in counts),
        file_sizes=sum(file.size for file in files if file.kind == "file" and file not in logs),
        log_sizes=sum(file.size for file in logs),
        has_other_outlets=bool(logs) or any(file.kind == "other" for file in files),
    )


def with_the_most_written(before: Activity | None, after: Activity) -> Activity:
    """Return `after` with the higher `written` of the two: the count dips while output is half written."""
    counts = [look.written for look in (before, after) if look and look.written is not None]
    return after._replace(written=max(counts, default=None))


def sign_between(before: Activity, after: Activity) -> str:
    """Return what shows progress between two samples (`WRITING` or `CHILDREN`), or "" if nothing does."""
    if after.pids != before.pids or after.ended_children != before.ended_children:
        return CHILDREN
    if after.threads_run_children and after.doubtful_ended_children != before.doubtful_ended_children:
        return CHILDREN
    if after.log_sizes != before.log_sizes:
        return ""
    # Disks count whole pages, and a folder in memory has no disk.
    to_a_file = after.file_sizes != before.file_sizes or not after.has_other_outlets
    wrote = before.written is not None and after.written is not None and after.written > before.written
    return WRITING if after.written_to_disks > before.written_to_disks or (wrote and to_a_file) else ""


def has_moved_on(
    earlier: Sequence[dict[int, list[str]]], now: dict[int, list[str]], again: dict[int, list[str]]
) -> bool:
    """Return whether a thread has settled at a call path that no earlier sample showed.

    A loop moves, but never settles.
    """
    for thread in now.keys() & again.keys() & earlier[-1].keys():
        place = _common_start(now[thread], again[thread])
        if not any(paths.get(thread, [])[: len(place)] == place for paths in earlier):
            return True
    return False


def _common_start(one: list[str], other: list[str]) -> list[str]:
    differs = (depth for depth, (a, b) in enumerate(zip(one, other)) if a != b)
    return one[: next(differs, min(len(one), len(other)))]
