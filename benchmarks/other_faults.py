"""Simulated faults of other shapes, in two to four dims of unlike sizes, some with floors.

Each geometry takes a random generator and returns a test of one, two or three sizes. `limit(f)` is the value of
`f` at a random point below the start. The search was tuned on TUNED. It was never tuned on HELD_OUT: keep it so.
"""

import inspect
import itertools
import math
import random

from benchmarks.faults import Fault


def _reaches(measure):
    """The geometry in which a measure fails from some limit up."""

    def geometry(rng, limit):
        low = limit(measure)
        return lambda *sizes: measure(*sizes) >= low

    geometry.count = len(inspect.signature(measure).parameters)
    geometry.rises = True
    return geometry


def _shaped(test, *parameters):
    """The geometry in which `test` gets its sizes, a limit for each, and a pick of each parameter."""
    count = (len(inspect.signature(test).parameters) - len(parameters)) // 2

    def geometry(rng, limit):
        limits = [limit(lambda *sizes, n=n: sizes[n]) for n in range(count)]
        picks = [rng.choice(values) for values in parameters]
        return lambda *sizes: test(*sizes, *limits, *picks)

    geometry.count, geometry.rises = count, False
    return geometry


def _tiles(size, tile):
    return -(-size // tile)


TUNED = {
    "s x s x h": _reaches(lambda h, s: s * s * h),
    "m + n": _reaches(lambda m, n: m + n),
    "3m + 5n": _reaches(lambda m, n: 3 * m + 5 * n),
    "m - n": _reaches(lambda n, m: m - n),
    "m / n": _reaches(lambda n, m: m / n),
    "m x n": _reaches(lambda m, n: m * n),
    "m x n x k": _reaches(lambda m, n, k: m * n * k),
    "max(m, n)": _reaches(lambda m, n: max(m, n)),
    "tiles of 64": _reaches(lambda m, n: _tiles(m, 64) * _tiles(n, 64)),
    "m or n": _shaped(lambda m, n, a, b: m >= a or n >= b),
    "three windows": _shaped(lambda m, a: a // 30 <= m <= a // 21 or a // 6 <= m <= a // 5 or m >= a),
    "not multiples": _shaped(lambda m, a, k: m >= a and m % k != 0, (3, 8, 64)),
    "one remainder": _shaped(lambda m, a, k: m >= a and m % k == k - 1, (2, 4, 7)),
    "a bit is set": _shaped(lambda m, a, bit: m >= a and m >> bit & 1, (2, 4, 6)),
    "n is odd too": _shaped(lambda m, n, a, b: m >= a and n % 2 == 1),
}

HELD_OUT = {
    "m x m + n x n": _reaches(lambda m, n: m * m + n * n),
    "7m + 2n + k": _reaches(lambda m, n, k: 7 * m + 2 * n + k),
    "min(m, 3n)": _reaches(lambda m, n: min(m, 3 * n)),
    "m x n^1.5": _reaches(lambda m, n: m * n**1.5),
    "m x (n + k)": _reaches(lambda m, n, k: m * (n + k)),
    "mn + nk + mk": _reaches(lambda m, n, k: m * n + n * k + m * k),
    "m x log n": _reaches(lambda n, m: m * n.bit_length()),
    "tiles of 128 by 32": _reaches(lambda m, n: _tiles(m, 128) * _tiles(n, 32)),
    "m x n / k": _reaches(lambda k, m, n: m * n / k),
    "(m and n) or k": _shaped(lambda m, n, k, a, b, c: (m >= a and n >= b) or k >= c),
    "product and a bound": _shaped(lambda m, n, a, b: m * n >= a * b and n >= b // 3),
    "a gap above": _shaped(lambda m, a, k: m >= a // 8 and not a // k < m < a, (2, 3, 4)),
    "sum is a multiple": _shaped(lambda m, n, a, b, k: m >= a and (m + n) % k == 0, (2, 3, 4)),
    "last tile half full": _shaped(lambda m, a, k: m >= a and m % k >= k // 2, (16, 32, 128)),
    "even bit count": _shaped(lambda m, a: m >= a and m.bit_count() % 2 == 0),
    "near the diagonal": _shaped(lambda m, n, a, b, k: m >= a and n < k * m and m < k * n, (2, 4)),
}


def corpus(count, seed, geometries):
    rng = random.Random(seed)
    for name in itertools.islice(itertools.cycle(geometries), count):
        while not (fault := _draw(rng, name, geometries[name])):
            pass
        yield fault


def _draw(rng, name, geometry):
    """None if the start passes, or the least sizes fail already."""
    dims = rng.randint(max(2, geometry.count), 4)
    uses = rng.sample(range(dims), geometry.count)
    start = [rng.choice([rng.randint(200, 3000), 64 * rng.randint(4, 48)]) for _ in range(dims)]
    for dim in uses[:-2] if geometry.rises else uses[2:]:
        start[dim] = rng.randint(8, 48)  # as a batch is, and so that the least product can be found by trial
    floors = [rng.choice([1, 1, 1, 1, 2, 8]) for _ in start]

    def limit(measure):
        draw = rng.choice([rng.uniform, lambda low, top: math.exp(rng.uniform(math.log(low), math.log(top)))])
        return measure(*(round(draw(floors[dim], start[dim])) for dim in uses))

    test = geometry(rng, limit)

    def fails(sizes):
        return bool(test(*(sizes[dim] for dim in uses)))

    if not fails(start) or fails(floors):
        return None
    least = _least_product(test, [range(floors[dim], start[dim] + 1) for dim in uses], geometry.rises)
    idle = math.prod(floor for dim, floor in enumerate(floors) if dim not in uses)
    return Fault(name, tuple(start), fails, least * idle, frozenset(uses), tuple(floors))


def _least_product(test, ranges, rises):
    *outer, last = ranges
    least = math.prod(sizes[-1] for sizes in ranges)
    for sizes in itertools.product(*outer):
        size = min(last[-1], (least - 1) // math.prod(sizes))
        if not rises:
            size = next((n for n in range(last[0], size + 1) if test(*sizes, n)), None)
        elif size < last[0] or not test(*sizes, size):
            size = None
        while rises and size and size > last[0] and test(*sizes, size - 1):
            size -= 1
        least = size * math.prod(sizes) if size else least
    return least
