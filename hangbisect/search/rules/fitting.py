"""Fits the rules that agree with every size seen so far, the simplest first.

A rule is made of lower bounds taken from the smallest case, and at most one other term. It has no part that is not
needed to explain a pass. Of two equally simple rules, the one that predicts more failures comes first: if it is
wrong, a pass shows that.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hangbisect.search.rules.rule import Rule, Sizes, function_of, size_of

_MODULI = range(2, 257)
_MOST_REMAINDERS = 32
_ALIGNMENTS = (1024, 512, 256, 128, 64, 32, 16, 10, 8, 7, 6, 5, 4, 3, 2)
_TILES = (8, 16, 32, 64, 128, 256)
_WEIGHTS = (1, 2, 3, 4, 5, 8)
# Terms over several dims use at most this many: first the dims that the smallest case needs, then the largest.
_MOST_DIMS = 5


@dataclass(frozen=True)
class _Term:
    words: str
    expression: str
    dims: tuple[str, ...]
    rank: int
    is_measure: bool = False  # the expression is a number, and cases fail once it reaches some limit
    is_periodic: bool = False  # a term about remainders, which is worded after the bounds instead of before


@dataclass(frozen=True)
class Seen:
    dims: Sequence[str]  # the dims that can vary
    bounds: Sizes  # the smallest case's size in each dim that it needs
    failing: Sequence[Sizes]
    passing: Sequence[Sizes]


def fitted_rules(seen: Seen) -> list[Rule]:
    bounds = {dim: size for dim, size in seen.bounds.items() if all(f[dim] >= size for f in seen.failing)}
    # For the bounds, all that matters about a pass is which of them it lies below.
    passing = [(sizes, {dim for dim in bounds if sizes[dim] < bounds[dim]}) for sizes in seen.passing]
    passing.sort(key=lambda item: len(item[1]))
    rules = [_with_bounds(term, bounds, seen.failing, passing) for term in (None, *_terms(seen))]
    return sorted(filter(None, [*rules, _any_threshold(seen)]), key=lambda rule: rule.rank)


def _with_bounds(
    term: _Term | None, bounds: Sizes, failing: Sequence[Sizes], passing: Sequence[tuple[Sizes, set[str]]]
) -> Rule | None:
    value = function_of(term.expression if term else "True")
    limit = min(map(value, failing))
    if term and not term.is_measure and not limit:
        return None
    left = []  # for each pass that the term does not explain, the bounds that would
    for sizes, below in passing:
        if value(sizes) >= limit:
            if not below:
                return None
            left.append(below)
    kept = set(bounds)
    for dim in bounds:
        if term and all(below & (kept - {dim}) for below in left):
            kept.remove(dim)
    needed = {dim: size for dim, size in bounds.items() if dim in kept}
    tests = [f"{size_of(dim)} >= {size}" for dim, size in needed.items()]
    words = " and ".join(f"{dim} from {size} up" for dim, size in needed.items())
    if term is None:
        expression = " and ".join(tests) or "True"
        return Rule(words or "at the least size of every dim", expression, tuple(needed), expression)
    accounted = [value(sizes) for sizes, below in passing if not below & kept]
    if not accounted:
        return None
    lowest = max(accounted) + 1
    own, widest = (f"{term.expression} >= {n}" if term.is_measure else term.expression for n in (limit, lowest))
    said = f"when {term.words} reaches {_limit(lowest, limit)}" if term.is_measure else term.words
    if term.is_periodic:
        said = f"{words or 'at any size'}, {said}"
    elif words:
        said += f", with {words}"
    dims = tuple(dict.fromkeys((*term.dims, *needed)))
    rank = term.rank + (term.is_measure and bool(needed))
    return Rule(said, " and ".join([own, *tests]), dims, " and ".join([widest, *tests]), rank, term.is_periodic)


def _terms(seen: Seen) -> Iterator[_Term]:
    dims = sorted(seen.dims, key=lambda dim: (dim not in seen.bounds, -seen.failing[0][dim]))[:_MOST_DIMS]
    dims = [dim for dim in seen.dims if dim in dims]
    for a, b in itertools.permutations(dims, 2):
        yield _Term(f"when {a} is greater than {b}", f"{size_of(a)} > {size_of(b)}", (a, b), 1)
        least = min(sizes[a] // max(sizes[b], 1) for sizes in seen.failing)
        for factor in sorted({1, max(1, least - 1), max(1, least)}):
            yield _sum({a: 1, b: -factor}, 3 if factor == 1 else 4)
    for a, b in itertools.combinations(dims, 2):
        yield _Term(f"when {a} equals {b}", f"{size_of(a)} == {size_of(b)}", (a, b), 1)
        for weights in itertools.product(_WEIGHTS, repeat=2):
            if math.gcd(*weights) == 1 and weights != (1, 1):
                yield _sum(dict(zip((a, b), weights, strict=True)), 5)
        yield from (_tiles((a, b), tile) for tile in _TILES)
    for count in range(2, len(dims) + 1):
        for some in itertools.combinations(dims, count):
            yield _product(some, 2)
            yield _sum(dict.fromkeys(some, 1), 3)
            yield from (_product((*some, squared), 4) for squared in some)
    for dim in seen.dims:
        yield from _residues(dim, [sizes[dim] for sizes in seen.failing])


def _sum(weights: Sizes, rank: int) -> _Term:
    def spelled(name: Sequence[str], times: str) -> str:
        parts = (
            f"{'+' if weight > 0 else '-'} {f'{abs(weight)}{times}' * (abs(weight) != 1)}{text}"
            for text, weight in zip(name, weights.values(), strict=True)
        )
        return " ".join(parts).removeprefix("+ ")

    expression = spelled(list(map(size_of, weights)), " * ")
    return _Term(spelled(list(weights), " x "), expression, tuple(weights), rank, is_measure=True)


def _product(factors: Sequence[str], rank: int) -> _Term:
    ordered = sorted(factors, key=factors.index)
    dims = tuple(dict.fromkeys(factors))
    return _Term(" x ".join(ordered), " * ".join(map(size_of, ordered)), dims, rank, is_measure=True)


def _tiles(dims: tuple[str, ...], tile: int) -> _Term:
    words = " x ".join(f"ceil({dim} / {tile})" for dim in dims)
    expression = " * ".join(f"(({size_of(dim)} + {tile - 1}) // {tile})" for dim in dims)
    return _Term(words, expression, dims, 5, is_measure=True)


def _residues(dim: str, sizes: Sequence[int]) -> Iterator[_Term]:
    common = math.gcd(*(size - sizes[0] for size in sizes))
    for modulus in _MODULI:
        if common and common % modulus == 0:
            rest = sizes[0] % modulus
            words = f"and only with {dim} at {f'{rest} past ' * bool(rest)}multiples of {modulus}"
            # Any two sizes share a remainder of some large modulus. Odd sizes are "not multiples of 2".
            if not rest or (2 < modulus <= _MOST_REMAINDERS and len(set(sizes)) > 2):
                yield _Term(
                    words, f"{size_of(dim)} % {modulus} == {rest}", (dim,), 4 if rest else 1, is_periodic=True
                )
    for modulus in _ALIGNMENTS:
        words = f"but not with {dim} at multiples of {modulus}"
        rank = 1 if modulus.bit_count() == 1 else 4
        yield _Term(words, f"{size_of(dim)} % {modulus} != 0", (dim,), rank, is_periodic=True)


def _any_threshold(seen: Seen) -> Rule | None:
    """Fit a rule of the form `a >= m or b >= n`, over two or more dims. Return None if none fits."""
    brackets = {}
    for dim in seen.dims:
        lowest = max((sizes[dim] for sizes in seen.passing), default=0) + 1
        if above := [sizes[dim] for sizes in seen.failing if sizes[dim] >= lowest]:
            brackets[dim] = (lowest, min(above))
    causes = [{dim for dim in brackets if sizes[dim] >= brackets[dim][1]} for sizes in seen.failing]
    for dim in [dim for dim in brackets if dim not in seen.bounds]:
        if all(cause & (brackets.keys() - {dim}) for cause in causes):
            del brackets[dim]
    if len(brackets) < 2 or not all(causes):
        return None
    words = " or ".join(f"{dim} from {_limit(*bracket)} up" for dim, bracket in brackets.items())
    widest, expression = (" or ".join(f"{size_of(dim)} >= {brackets[dim][n]}" for dim in brackets) for n in (0, 1))
    return Rule(words, expression, tuple(brackets), widest, 3)


def _limit(lowest: int, highest: int) -> str:
    return _number(highest) if lowest == highest else f"a limit between {_number(lowest)} and {_number(highest)}"


def _number(value: int) -> str:
    return f"2^{value.bit_length() - 1}" if value >= 2**16 and value.bit_count() == 1 else str(value)
