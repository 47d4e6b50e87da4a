"""Interprets a sample of ROCm's queues: the work that does not end, and the case that would run it again."""

import re
from collections.abc import Iterator, Sequence

from hangbisect.codegen.kinds import describe as describe_case
from hangbisect.model.errors import UsageError
from hangbisect.model.settings import Entry
from hangbisect.readers import tensile
from hangbisect.readers.shape_list import ShapeList
from hangbisect.under_test.common.gpu_state import CardState, GpuQueue, GpuState, Packet

Row = tuple[str, str]  # a label and its text

_LABELS = {
    "kernel": "Oldest unfinished kernel",
    "copy": "Oldest unfinished copy",
    "barrier": "Oldest unfinished packet",
    "other": "Oldest unfinished packet",
}
_COLLECTIVE_KERNEL = re.compile(r"[nr]ccl|msccl", re.IGNORECASE)
_MOST_SHOWN = 2
_LONGEST_NAME = 72


def describe(state: GpuState, *, with_the_stuck: bool = True) -> list[Row]:
    """Return rows for the stuck queues, the cards, and what could not be read."""
    stuck = most_telling(state.queues) if with_the_stuck else []
    rows = [row for queue in stuck[:_MOST_SHOWN] for row in _rows_of(queue, _owner(queue, state))]
    if len(stuck) > _MOST_SHOWN:
        rows.append(("Other stuck queues", str(len(stuck) - _MOST_SHOWN)))
    rows += [("Card", f"{card.name}: {text}") for card in state.cards if (text := _card_text(card))]
    rows += [
        ("Queues off the GPU", f"the driver has evicted those of pid {pid} for {time} ms in all")
        for pid, time in state.evicted_ms.items()
        if time
    ]
    return rows + [("Not read", problem) for problem in state.problems[:_MOST_SHOWN]]


def entries(state: GpuState) -> list[Entry]:
    """Return a case for each distinct product that is the oldest unfinished kernel of a stuck queue."""
    shapes = ShapeList()
    for queue in most_telling(state.queues):
        if queue.oldest:
            _add_product(shapes, queue.oldest)
    return shapes.entries


def most_telling(queues: Sequence[GpuQueue]) -> list[GpuQueue]:
    """Return the stuck queues, without those that only wait for another that is returned. Collectives come last."""
    stuck = sorted((queue for queue in queues if queue.is_stuck), key=_is_in_a_collective)
    working = [queue for queue in stuck if _is_working(queue)]
    explained = {(queue.host, queue.pid) for queue in working}
    return working + [queue for queue in stuck if (queue.host, queue.pid) not in explained]


def needs_no_peer(queue: GpuQueue) -> bool:
    """Return whether the queue is stopped at a kernel or a copy in which other ranks have no part."""
    return _is_working(queue) and not _is_in_a_collective(queue)


def _is_in_a_collective(queue: GpuQueue) -> bool:
    return bool(queue.oldest and _COLLECTIVE_KERNEL.search(queue.oldest.kernel or ""))


def _is_working(queue: GpuQueue) -> bool:
    own_work = "copy" if queue.engine == "dma" else "kernel"
    return queue.oldest is not None and queue.oldest.kind == own_work


def _owner(queue: GpuQueue, state: GpuState) -> str:
    if any(other.host != queue.host for other in state.queues):
        return f"pid {queue.pid} on {queue.host}: "
    return f"pid {queue.pid}: " if any(other.pid != queue.pid for other in state.queues) else ""


def _rows_of(queue: GpuQueue, owner: str) -> Iterator[Row]:
    oldest = queue.oldest
    assert oldest is not None
    behind = queue.write - queue.read - 1 if queue.engine == "compute" else 0
    waiting = f"  ({behind} more {'waits' if behind == 1 else 'wait'} behind it)" if behind else ""
    yield _LABELS[oldest.kind], f"{owner}{_packet_text(oldest)}{waiting}"
    shapes = ShapeList(unit="kernel")
    _add_product(shapes, oldest)
    for entry in shapes.entries:
        differences = "".join(f"; {remark}" for _, remark in shapes.remarks.values())
        yield "That is", describe_case(entry.case) + differences
    for reason in shapes.skipped:
        yield "That is", f"a matrix product that {reason}"
    if queue.before and queue.before[-1].kernel:
        is_the_same = queue.before[-1].kernel == oldest.kernel
        yield "Just before it", "the same kernel, which ended" if is_the_same else _packet_text(queue.before[-1])


def _add_product(shapes: ShapeList, packet: Packet) -> None:
    if reading := tensile.read_kernel(packet.kernel or "", packet.arguments):
        try:
            shapes.add("the kernel", reading)
        except UsageError:
            shapes.skip("the kernel", "has sizes that make no case")


def _packet_text(packet: Packet) -> str:
    if packet.kind == "kernel":
        name = packet.kernel or "its name could not be read"
        return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}…"
    if packet.kind == "copy":
        sizes = packet.arguments
        shape = f", in {sizes['rows']} rows of {sizes['row_bytes']}" if "rows" in sizes else ""
        return f"a DMA copy with {sizes['bytes']} bytes to go{shape}"
    return "a barrier, which waits for a signal" if packet.kind == "barrier" else "one of an unknown kind"


def _card_text(card: CardState) -> str:
    parts = []
    if card.busy_percent is not None:
        parts.append(f"{card.busy_percent}% busy")
    if card.watts is not None:
        parts.append(f"{card.watts} W of {card.most_watts}" if card.most_watts else f"{card.watts} W")
    if card.core_dump:
        parts.append(f"the driver has left a dump, which it soon deletes: copy {card.core_dump}")
    return ", ".join(parts)
