"""What was seen of ROCm's queues and of AMD's cards, from outside the processes that use them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

# In a compute queue, a "copy" is a barrier that waits for that copy.
PacketKind = Literal["kernel", "copy", "barrier", "other"]


@dataclass(frozen=True)
class Packet:
    """One piece of work in a queue. What could not be read is None, or left out of `arguments`."""

    kind: PacketKind
    kernel: str | None = None
    grid: tuple[int, ...] | None = None  # in work-items
    workgroup: tuple[int, ...] | None = None
    arguments: dict[str, int] = field(default_factory=dict)  # each argument's bits, as an unsigned number


@dataclass(frozen=True)
class GpuQueue:
    pid: int
    read: int  # the read index: packets consumed by the GPU, or bytes of commands in a DMA queue
    write: int  # the write index: how much the process has submitted
    moving: bool | None = None  # whether it has advanced since the previous sample. None if there was none
    oldest: Packet | None = None  # the first unfinished packet
    before: tuple[Packet, ...] = ()  # the last few that have finished, in order
    behind: tuple[Packet, ...] = ()  # the first few that wait, in order
    address: int = 0  # distinguishes it from the process's other queues
    engine: Literal["compute", "dma"] = "compute"
    host: str | None = None

    @property
    def is_stuck(self) -> bool:
        """Whether the queue had work in two samples, and finished none of it in between."""
        return self.oldest is not None and self.moving is False


@dataclass(frozen=True)
class CardState:
    name: str  # such as card0
    busy_percent: int | None = None
    watts: int | None = None
    most_watts: int | None = None
    core_dump: str | None = None  # the path of the driver's dump, which is there for a few minutes after a reset


@dataclass(frozen=True)
class GpuState:
    """One sample of a machine's GPU queues and cards. It is empty where there is no ROCm."""

    queues: tuple[GpuQueue, ...] = ()
    cards: tuple[CardState, ...] = ()
    evicted_ms: dict[str, int] = field(default_factory=dict)  # by pid: how long its queues were off the GPU, in all
    problems: tuple[str, ...] = ()  # sentences, each of which says what could not be read
