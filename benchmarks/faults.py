"""A seeded corpus of simulated faults over three dims, each with its true smallest product."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    geometry: str
    start: tuple[int, ...]
    fails: Callable[[tuple[int, ...]], bool]
    least: int
    uses: frozenset[int]  # the dims that its test reads
    floors: tuple[int, ...] = (1, 1, 1)


def limit(rng, top):
    """A limit in 2..top: at a power of two or just past one, log-uniform, or uniform, in equal shares."""
    kind = rng.randrange(3)
    if kind == 0:
        return min(top, 2 ** rng.randint(3, top.bit_length() - 1) + rng.randrange(2))
    if kind == 1:
        return round(math.exp(rng.uniform(math.log(2), math.log(top))))
    return rng.randint(2, top)


def uniform_limit(rng, top):
    """The hardest kind: nothing about it can be guessed."""
    return rng.randint(2, top)


def one_threshold(rng, start, i, j, draw):
    low = draw(rng, start[i])
    return lambda d: d[i] >= low, low


def two_thresholds(rng, start, i, j, draw):
    low_i, low_j = draw(rng, start[i]), draw(rng, start[j])
    return lambda d: d[i] >= low_i and d[j] >= low_j, low_i * low_j


def product(rng, start, i, j, draw):
    low = draw(rng, start[i] * start[j])
    least = min(x * -(-low // x) for x in range(1, start[i] + 1) if -(-low // x) <= start[j])
    return lambda d: d[i] * d[j] >= low, least


def aligned(rng, start, i, j, draw):
    tile = rng.choice([8, 16, 32, 48, 64, 128, 256])
    start[i] -= start[i] % tile
    low = draw(rng, start[i])
    return lambda d: d[i] >= low and d[i] % tile == 0, -(-low // tile) * tile


def misaligned(rng, start, i, j, draw):
    tile = rng.choice([4, 8, 16, 64, 256])
    start[i] -= start[i] % tile == 0
    low = draw(rng, start[i])
    return lambda d: d[i] >= low and d[i] % tile != 0, low + (low % tile == 0)


def window(rng, start, i, j, draw):
    low = rng.randint(start[i] // 2, start[i])
    high = rng.randint(start[i], start[i] + 500)
    return lambda d: low <= d[i] <= high, low


def exact_size(rng, start, i, j, draw):
    size = start[i]
    return lambda d: d[i] == size, size


def island(rng, start, i, j, draw):
    low = rng.choice([2 ** rng.randint(3, 7), rng.randint(8, 200)])
    high = low if low.bit_count() == 1 else low + rng.randint(low // 8, low // 2)
    region = rng.randint(2 * high, start[i])
    return lambda d: low <= d[i] <= high or d[i] >= region, low


def above_another(rng, start, i, j, draw):
    if start[i] < start[j]:
        i, j = j, i
    start[i] += start[i] == start[j]
    low = rng.choice([2, draw(rng, start[i])])
    return lambda d: d[i] > d[j] and d[i] >= low, low


def equal_dims(rng, start, i, j, draw):
    start[j] = start[i]
    low = draw(rng, start[i])
    return lambda d: d[i] == d[j] >= low, low * low


def only_small(rng, start, i, j, draw):
    high = rng.randint(start[i], 2 * start[i])
    low = rng.choice([1, draw(rng, start[j])])
    return lambda d: d[i] <= high and d[j] >= low, low


GEOMETRIES = (
    one_threshold,
    two_thresholds,
    product,
    aligned,
    misaligned,
    window,
    exact_size,
    island,
    above_another,
    equal_dims,
    only_small,
)
_IN_TWO_DIMS = (two_thresholds, product, above_another, equal_dims)


def narrow_island(rng, start, i, j, draw):
    """Three sizes wide, under a large region. Only passes that share a process are cheap enough to find it."""
    low = rng.randint(8, 1021)
    start[i] += 2000
    region = rng.randint(2000, start[i])
    return lambda d: low <= d[i] <= low + 2 or d[i] >= region, low


def corpus(count, seed, geometries=GEOMETRIES, draw=limit):
    rng = random.Random(seed)
    for n in range(count):
        geometry = geometries[n % len(geometries)]
        # Half of the sizes are round, as a model's are.
        start = [rng.choice([rng.randint(1000, 12000), 256 * rng.randint(4, 46)]) for _ in range(3)]
        i, j = rng.sample(range(3), 2)
        fails, least = geometry(rng, start, i, j, draw)
        assert fails(start)
        # Up to the start, `only_small` never turns on its first dim.
        uses = {j} if geometry is only_small else {i, j} if geometry in _IN_TWO_DIMS else {i}
        yield Fault(geometry.__name__, tuple(start), fails, least, frozenset(uses))
