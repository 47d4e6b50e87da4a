"""The activity of a running process and its threads while they were observed."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ThreadMotion:
    id: int = 0
    samples: int = 0  # how often its Python stack was sampled
    changed_frames: int = 0  # how many of that stack's innermost frames were not the same in every sample
    share_of_a_core: float = 0.0
    sleeps: int = 0  # how often it went to sleep, so also how often it woke
    page_faults: int = 0
    reads: int = 0  # the number of read calls
    written: int = 0  # bytes
    rewrote_its_stack: bool = False  # by more than a wait that spins does. Read only beside a GPU
    waits_without_limit: bool = False  # for a lock, an event or a condition


@dataclass(frozen=True)
class ProcessMotion:
    pid: int
    threads: tuple[ThreadMotion, ...] = ()  # in the same order as in the snapshot
    is_readable: bool = True  # we have the right to read its memory
    has_a_gpu: bool = False
    handles_termination: bool = False
    is_new: bool = False  # it started during the observation
    world_size: int | None = None  # the job's number of ranks, if this process is a rank
    job: str = ""  # the same for all the ranks of one job
