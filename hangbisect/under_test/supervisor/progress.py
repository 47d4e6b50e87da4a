"""Signs that processes are getting somewhere. CPU use and output are none, since a hang has those too."""

from __future__ import annotations

import re
from typing import Callable, NamedTuple, Sequence

from ..os import linux

WRITING = "writing files"
CHILDREN = "starting and ending child processes"
MOVING = "moving on through its code"

_LOG = re.compile(r"\.(log|out|err)(\.\d+)?$|/logs?/")
_NOT_A_FILE = ("pipe:", "/dev/null", "/dev/pts/", "/dev/tty", "anon_inode:[eventfd]")


class Activity(NamedTuple):
    """Counts that are compared from one look to the next."""

    pids: frozenset[int]
    ended_children: int
    written: int | None  # to anything but the output that we read. None if output was under way
    written_to_disks: int
    file_sizes: int
    log_sizes: int
    has_other_outlets: bool  # so what it writes need not be to a file


def activity(
    tasks: Sequence[linux.Task],
    our_pipes: set[str],
    output_so_far: int,
    is_bystander: Callable[[linux.Task], bool],
) -> Activity:
    """What a bystanding thread writes is left out."""
    written = to_disks = file_sizes = log_sizes = 0
    has_other_outlets = False
    for task in tasks:
        others = [
            linux.bytes_written(task.id, thread.id) for thread in linux.threads(task.id) if is_bystander(thread)
        ]
        whole = linux.bytes_written(task.id)
        written += whole[0] - sum(counts[0] for counts in others)
        to_disks += whole[1] - sum(counts[1] for counts in others)
        for fd, path in linux.open_files(task.id).items():
            if fd == 0 or path in our_pipes:
                continue
            if fd <= 2 or _LOG.search(path):
                log_sizes += linux.size_of_open_file(task.id, fd)
                has_other_outlets = True
            elif path.startswith(_NOT_A_FILE):
                has_other_outlets = True
            else:
                file_sizes += linux.size_of_open_file(task.id, fd)
    pids = frozenset(task.id for task in tasks)
    ended = sum(task.faults_of_ended_children for task in tasks)
    return Activity(pids, ended, written - output_so_far, to_disks, file_sizes, log_sizes, has_other_outlets)


def with_the_most_written(before: Activity | None, after: Activity) -> Activity:
    """The count dips while a write of output is half done, and its recovery is no progress."""
    counts = [look.written for look in (before, after) if look and look.written is not None]
    return after._replace(written=max(counts, default=None))


def sign_between(before: Activity, after: Activity) -> str:
    if after.pids != before.pids or after.ended_children != before.ended_children:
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
    """Whether a thread stays in a place where no earlier sample saw it. A loop changes place, but does not stay."""
    for thread in now.keys() & again.keys() & earlier[-1].keys():
        place = _common_start(now[thread], again[thread])
        if not any(paths.get(thread, [])[: len(place)] == place for paths in earlier):
            return True
    return False


def _common_start(one: list[str], other: list[str]) -> list[str]:
    differs = (depth for depth, (a, b) in enumerate(zip(one, other)) if a != b)
    return one[: next(differs, min(len(one), len(other)))]
