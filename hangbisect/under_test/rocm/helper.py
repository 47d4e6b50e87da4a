"""The helper process that reads one process's queues, or the cards' state, and prints a GpuState."""

from __future__ import annotations

import pickle
import sys

from ..common.gpu_state import GpuQueue, GpuState, Packet
from ..os import inspection
from ..os.interface import Memory
from . import compute_queues, dma_queues
from .binary import AddressSpace, Unreadable

_MOST_QUEUES = 256


def read_queues(pid: int, memory: Memory) -> GpuState:
    """Return the process's compute queues, its DMA queues that have work, and what could not be read."""
    space = AddressSpace(memory)
    headers, dma_pages = {}, []
    for page, data in space.page_headers():
        if header := compute_queues.header_in(space, page, data):
            headers[page] = header
        elif dma_queues.indices_in(data):
            dma_pages.append(page)
    queues: list[GpuQueue] = []
    copies: dict[int, Packet] = {}
    problems = [] if headers else ["its queues could not be read: it has none yet, or none of a known layout"]
    for page, owner in dma_queues.owners(space, dma_pages):
        try:
            found = dma_queues.read(pid, space, page, owner)
            queues.append(found.queue)
            copies.update(found.copies)
        except Unreadable as error:
            problems.append(f"a DMA queue could not be read: {error}")
    reader = compute_queues.ComputeQueues(pid, space, copies)
    for page, header in list(headers.items())[:_MOST_QUEUES]:
        try:
            queues.append(reader.read(page, header))
        except Unreadable as error:
            problems.append(f"a queue could not be read: {error}")
    distinct = dict.fromkeys([*problems, *reader.problems])
    return GpuState(tuple(queues), problems=tuple(f"pid {pid}: {problem}" for problem in distinct))


def main(subject: str) -> None:
    """Print a pickled GpuState for `subject`: a pid for that process's queues, or "cards" for the cards' state."""
    if subject == "cards":
        state = GpuState(cards=tuple(inspection.card_states()))
    else:
        pid = int(subject)
        found, evicted = read_queues(pid, inspection.memory_of(pid)), inspection.evicted_ms(pid)
        state = GpuState(found.queues, (), {} if evicted is None else {subject: evicted}, found.problems)
    pickle.dump(state, sys.stdout.buffer)
