"""Finding where passing turns to failing, when a failure costs more than a pass.

Every search over a size is `first_failing`, and every narrowing of a set is `least_subset`.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

# After this many passes in a row, the boundary is more likely right at the top than elsewhere in the last gap.
_CONVINCING_RUNGS = 6


def stride(span: int, cost: float) -> int:
    """Return the step for trying sizes upward through `span`: a power of two, so that the sizes are aligned.

    `cost` is the cost of a failure, in passes. A sweep of b sizes takes about (b - 1) / 2 passes and at most one
    failure, and leaves 1/b of the span. Two or three sweeps are cheapest at a cost of 75, and log2(span) at 1.
    """

    def expense(scans: int) -> float:
        rungs: float = span ** (1 / scans)
        return scans * (rungs - 1) * (cost / rungs + 0.5)

    scans = min(range(1, max(1, span.bit_length() - 1) + 1), key=expense)
    step: int = 2 ** round(math.log2(span) * (scans - 1) / scans)
    return step if step < span else step // 2 or 1


def first_failing(low: int, high: int, fails: Callable[[int], bool], cost: Callable[[int], float]) -> int:
    """Return the least failing value in (low, high], given that `high` fails.

    `cost(low)` is the price of a failure in units of what a probe just above `low` costs.
    """
    while high - low > 1:
        price = cost(low)
        rungs = _rungs(low, high, stride(high - low, price))
        for rung in rungs:
            if fails(rung):
                high = rung
                break
            low = rung
            if cost(low) != price:
                break
        else:
            if len(rungs) >= _CONVINCING_RUNGS and high - low > 1:
                if not fails(high - 1):
                    return high
                high -= 1
    return high


def _rungs(low: int, high: int, step: int) -> list[int]:
    rungs = list(range((low // step + 1) * step, high, step))
    if len(rungs) < _CONVINCING_RUNGS:
        return rungs
    # Real limits sit just past a power of two far more often than anywhere else.
    past_powers = (2**bits + 1 for bits in range(high.bit_length()))
    return sorted({*rungs, *(rung for rung in past_powers if low < rung < high)})


def least_subset(
    items: Sequence[T],
    suffices: Callable[[list[T]], bool],
    cost: Callable[[], float],
    *,
    by_removal: bool = False,
    expect: Callable[[list[list[T]]], None] = lambda subsets: None,
) -> list[T]:
    """Return a small subset of `items` for which `suffices` holds, in their order. It must hold for all of them.

    The search comes from the side on which probes pass. Steps that suffice to fail are built up from none, and
    remedies that suffice to cure are found `by_removal` from all. `cost()` is the price of a failure, in passes.
    Before a round of removals, `expect` is given the subsets that will be tried for as long as they suffice.
    """
    kept: list[T] = []
    pool = list(items)
    while pool and not suffices(kept):
        # The item that ends the shortest sufficient prefix is needed, and none after it is.
        if by_removal:
            expect([pool[:-n] + kept for n in _rungs(0, len(pool), stride(len(pool), cost()))])
            removed = first_failing(0, len(pool), lambda n: not suffices(pool[:-n] + kept), lambda _: cost())
            length = len(pool) - removed + 1
        elif (alone := next((item for item in pool if suffices([item, *kept])), None)) is not None:
            return [alone, *kept]
        else:
            length = first_failing(1, len(pool), lambda n: suffices(pool[:n] + kept), lambda _: cost())
        kept.insert(0, pool[length - 1])
        del pool[length - 1 :]
    return kept
