"""Compares the ranks' collectives: where they first differ, and who waits for whom."""

from __future__ import annotations

import math
import mmap
import re
from typing import Any, Iterable, Mapping, NamedTuple

from . import ring, trace_files
from .protocol import ProcessStacks

# The collectives in which all ranks' tensors must match. In other kinds they may differ.
_SAME_TENSOR = ("all_reduce", "broadcast", "reduce", "all_gather", "gather")
_TRANSFERS = ("send", "recv")
_TORCHS_FRAME = re.compile(r"\((lib|nv)?(torch|c10|cuda|amdhip|hsa|[nr]ccl)")


class Collective(NamedTuple):
    op: str
    rank: int
    number: int  # its position among all that its rank began
    pending: bool
    began: float
    group: str = ""
    place: int = 0  # its position among those of its group
    members: tuple[int, ...] = ()
    dtype: str = ""
    sizes: tuple[int, ...] = ()
    lines: tuple[str, ...] = ()

    @property
    def shape(self) -> str | None:
        return f"{self.dtype}{list(self.sizes)}" if self.dtype else None

    @property
    def signature(self) -> tuple[object, ...]:
        """The properties of the collective on which all ranks must agree."""
        if self.op in _TRANSFERS:
            return ()
        return (self.op, self.dtype, math.prod(self.sizes)) if self.op in _SAME_TENSOR else (self.op,)


class Rank(NamedTuple):
    pid: int
    collectives: tuple[Collective, ...]  # the last ones, oldest first

    @property
    def waits_in(self) -> Collective | None:
        """The oldest pending collective, or None.

        A send or recv counts only if it is the latest, since gloo does not complete one until it is waited for.
        """
        pending = (
            c for c in self.collectives if c.pending and (c.op not in _TRANSFERS or c is self.collectives[-1])
        )
        return next(pending, None)


def read_ranks(rings: Mapping[int, bytes | mmap.mmap]) -> dict[int, Rank]:
    """Read the ranks from each pid's ring. Where a launcher has restarted a rank, its latest process counts."""
    found = []
    for pid, memory in rings.items():
        slots = sorted(ring.slots(memory), key=lambda slot: slot.number)
        if slots:
            collectives = tuple(_collective(slot) for slot in slots if slot.record["op"] != trace_files.JOIN)
            found.append((slots[-1].began, slots[-1].record["rank"], Rank(pid, collectives)))
    return dict(sorted({number: rank for _, number, rank in sorted(found)}.items()))


def _collective(slot: ring.Slot) -> Collective:
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in slot.record.items()
    }
    return Collective(pending=slot.state == ring.IN_FLIGHT, began=slot.began, **fields)


def _by_turn(ranks: Mapping[int, Rank]) -> Iterable[list[Collective]]:
    turns: dict[tuple[str, int], dict[int, Collective]] = {}
    for collective in sorted((c for rank in ranks.values() for c in rank.collectives), key=lambda c: c.began):
        turns.setdefault((collective.group, collective.place), {})[collective.rank] = collective
    return ([turn[rank] for rank in sorted(turn)] for turn in turns.values())


def first_difference(ranks: Mapping[int, Rank]) -> list[Collective] | None:
    """Return each rank's part in the first collective on which they differ in kind, size or dtype."""
    return next((turn for turn in _by_turn(ranks) if _differ(turn)), None)


def _differ(turn: list[Collective]) -> bool:
    # NCCL gathers tensors of unequal sizes, so a gather that has ended was healthy.
    harmless = all(c.op.endswith("gather") and not c.pending for c in turn)
    return len({collective.signature for collective in turn}) > 1 and not harmless


def absent_from(collective: Collective, ranks: Mapping[int, Rank]) -> list[int]:
    """Return the ranks in the collective's group that have not begun it."""

    def has_begun(rank: Rank) -> bool:
        return any(c.group == collective.group and c.place >= collective.place for c in rank.collectives)

    return [member for member in collective.members if member not in ranks or not has_begun(ranks[member])]


def is_outside_torch(process: ProcessStacks) -> bool:
    """Return whether native stacks show that the process is not waiting in a collective, even if it began one."""
    own = (
        frame for thread in process.threads if not thread.name.startswith("hangbisect") for frame in thread.native
    )
    return any(thread.native for thread in process.threads) and not any(map(_TORCHS_FRAME.search, own))


def is_deadlock(ranks: Mapping[int, Rank], overdue: set[int], dead: set[int]) -> bool:
    """Return whether the `overdue` ranks, which have waited past the timeout, can never continue.

    It is not a deadlock while a missing rank is busy elsewhere and may still arrive.
    """
    for waiting in filter(None, (ranks[number].waits_in for number in overdue)):
        absent = set(absent_from(waiting, ranks))
        everyone_waits = absent <= overdue and overdue | dead >= set(ranks)
        has_just_come = any(rank.waits_in and number not in overdue | dead for number, rank in ranks.items())
        all_are_in_it = not absent and not has_just_come and waiting.op not in _TRANSFERS
        if first_difference(ranks) or absent & dead or all_are_in_it or (absent and everyone_waits):
            return True
    return False
