"""Telling from a thread's stack memory that it has left a wait, if only for an instant between two samples.

Each launch of a kernel leaves new counters and addresses there. On an H100, a wait that spins changed at most
12 words in 2 places within a second, and the least of the healthy loops 18 words in 3.
"""

from __future__ import annotations

from typing import Dict, Mapping, Tuple

from ..os import processes

_BYTES = 2**19
_WORD, _BLOCK = 8, 4096
_BYTES_BETWEEN_PLACES = 512
_LEAST_WORDS, _LEAST_PLACES = 14, 3
_LEAST_WORDS_ANYWHERE = 128

# Two copies for each thread, since one may catch a wait in the midst of a rare call.
Copies = Dict[int, Tuple[bytes, bytes]]


def copies(pid: int, idents: Mapping[int, int]) -> Copies:
    """Copy the stacks of the threads with these ids, each given with Python's id for it. It may block."""
    first, second = (processes.stack_memory(pid, idents, _BYTES) for _ in range(2))
    return {thread: (first[thread], second[thread]) for thread in first.keys() & second.keys()}


def rewritten(before: Copies, after: Copies) -> set[int]:
    """Return the threads whose stacks have changed by more than a wait changes them."""
    both = before.keys() & after.keys()
    return {thread for thread in both if all(map(_differ_widely, before[thread], after[thread]))}


def _differ_widely(one: bytes, other: bytes) -> bool:
    size = min(len(one), len(other))
    one, other = one[len(one) - size :], other[len(other) - size :]  # a stack grows at its start
    blocks = (at for at in range(0, size, _BLOCK) if one[at : at + _BLOCK] != other[at : at + _BLOCK])
    words = (at for block in blocks for at in range(block, block + _BLOCK, _WORD))
    changed = [at for at in words if one[at : at + _WORD] != other[at : at + _WORD]]
    gaps = sum(later - earlier >= _BYTES_BETWEEN_PLACES for earlier, later in zip(changed, changed[1:]))
    return len(changed) >= (_LEAST_WORDS if gaps + 1 >= _LEAST_PLACES else _LEAST_WORDS_ANYWHERE)
