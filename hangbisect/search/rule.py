"""Putting the evidence into words, and finding the nearest shape to the user's own that works.

A rule is a guess with a test: it names a shape near the start that should pass. It is stated only if that
shape does pass, and if it agrees with every probe so far.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from hangbisect.case import Case
from hangbisect.search.evidence import Evidence

Sizes = Mapping[str, int]

_MOST_WRONG_GUESSES = 2
_ALIGNMENTS = (256, 128, 64, 32, 16, 8, 4, 2)
_MOST_FACTORS = 4


@dataclass(frozen=True)
class Rule:
    words: str
    holds: Callable[[Sizes], bool]
    ways_out: tuple[Sizes, ...]  # changes to the start that should each pass


@dataclass(frozen=True)
class Explanation:
    rule: Rule | None
    nearest: Case | None


def explain(evidence: Evidence, origin: Case, smallest: Case) -> Explanation:
    """`origin` and `smallest` both fail, and differ in dims alone."""
    facts = _Facts(evidence, origin, smallest)
    wrong_guesses = 0
    found = None
    if evidence.thorough and smallest.dims:
        for rule in _guesses(facts):
            if not facts.agree(rule):
                continue
            if all(evidence.passes(origin.resized(way)) for way in rule.ways_out):
                found = rule
                break
            wrong_guesses += 1
            if wrong_guesses == _MOST_WRONG_GUESSES:
                break
    return Explanation(found, facts.nearest_pass())


class _Facts:
    def __init__(self, evidence: Evidence, origin: Case, smallest: Case) -> None:
        self.evidence, self.origin, self.smallest = evidence, origin, smallest
        self.start, self.least = origin.axes, smallest.axes
        self.needed = [dim for dim in self.least if self.least[dim] > evidence.space.floor(dim)]

    def failing(self) -> list[Sizes]:
        family = self.evidence.family(self.origin)
        return [self.start, *(case.axes for case in family if self.evidence.failure(case))]

    def passing(self) -> list[Sizes]:
        return [case.axes for case in self.evidence.family(self.origin) if self.evidence.passed(case)]

    def agree(self, rule: Rule) -> bool:
        return all(map(rule.holds, self.failing())) and not any(map(rule.holds, self.passing()))

    def nearest_pass(self) -> Case | None:
        """Of the passes that change the start in one dim, the one that changes it least."""
        near = [axes for axes in self.passing() if sum(axes[d] != self.start[d] for d in axes) == 1]
        cases = map(self.origin.resized, near)
        return max(cases, key=lambda case: case.size, default=None)


def _guesses(facts: _Facts) -> Iterator[Rule]:
    """From the most particular rule to the most general."""
    yield from _relations(facts)
    if facts.evidence.may_guess and (padded := _misaligned(facts)):
        yield padded
    bounds = _bounds(facts)
    if bounds:
        yield bounds
    yield from _products(facts)
    yield from _islands(facts)


def _relations(facts: _Facts) -> Iterator[Rule]:
    start, least = facts.start, facts.least
    for a, b in itertools.combinations(facts.needed, 2):
        if len(facts.needed) == 2 and all(axes[a] == axes[b] for axes in facts.failing()):
            yield Rule(
                f"when {a} equals {b}, from {least[a]} up",
                lambda axes, a=a, b=b: axes[a] == axes[b] >= least[a],  # type: ignore[misc]
                ({a: start[a] - 1}, {b: start[b] - 1}),
            )
    for a, b in itertools.permutations(least, 2):
        # One dim ending just above another is what "greater than" shrinks to.
        if a in facts.needed and least[a] == least[b] + 1:
            low = f", with {b} from {least[b]} up" if b in facts.needed else ""
            yield Rule(
                f"when {a} is greater than {b}{low}",
                lambda axes, a=a, b=b: axes[a] > axes[b] >= least[b],  # type: ignore[misc]
                ({a: start[b]},),
            )


def _misaligned(facts: _Facts) -> Rule | None:
    """Where no failure has been aligned, see whether rounding the start helps."""
    start, least, evidence = facts.start, facts.least, facts.evidence
    # With nothing needed, even the floor fails: any dim may be the misaligned one.
    suspects = [
        dim
        for dim in facts.needed or list(least)
        if start[dim] > 8 and all(axes[dim] % 8 for axes in facts.failing())
    ]

    def rounded(dims: list[str], alignment: int) -> dict[str, int]:
        sizes = {dim: start[dim] // alignment * alignment for dim in dims}
        return {dim: size for dim, size in sizes.items() if size >= least[dim]}

    def works(sizes: Sizes) -> bool:
        return bool(sizes) and evidence.passes(facts.origin.resized(sizes))

    coarsest = {dim: size for step in reversed(_ALIGNMENTS) for dim, size in rounded(suspects, step).items()}
    if not works(coarsest):
        return None
    for dim in list(coarsest):
        rest = {other: size for other, size in coarsest.items() if other != dim}
        if works(rest):
            coarsest = rest
    dim, *others = coarsest
    if others:
        return None
    alignment = min(_ALIGNMENTS[0], coarsest[dim] & -coarsest[dim])
    while alignment > 2:
        finer = alignment // 2
        # An odd multiple of the finer alignment is the size that tells the two apart.
        size = (start[dim] - finer) // alignment * alignment + finer
        if any(axes[dim] % finer == 0 for axes in facts.failing()) or size < least[dim]:
            break
        if not works({dim: size}):
            break
        alignment = finer
    return Rule(
        f"{_from(facts)}, but not with {dim} at multiples of {alignment}",
        lambda axes: axes[dim] % alignment != 0 and all(axes[d] >= least[d] for d in facts.needed),
        (rounded([dim], alignment),),
    )


def _bounds(facts: _Facts) -> Rule | None:
    """A lower bound on each needed dim, and an alignment if passes lie between the failures."""
    start, least, needed = facts.start, facts.least, facts.needed
    if not needed:
        return Rule("at the least size of every dim", lambda axes: True, ())

    def above(axes: Sizes) -> bool:
        return all(axes[dim] >= least[dim] for dim in needed)

    for dim in needed:
        period = math.gcd(*(axes[dim] for axes in facts.failing()))
        # Failures that share a small divisor are chance, unless something between them has passed.
        suspect = (period >= 8 and facts.evidence.may_guess) or (period > 1 and any(map(above, facts.passing())))
        beside = facts.origin.resized({dim: start[dim] - 1})
        if suspect and start[dim] > least[dim] and facts.evidence.passes(beside):
            period = _least_period(facts, dim, period)
            return Rule(
                f"{_from(facts)}, and only with {dim} at multiples of {period}",
                lambda axes, dim=dim, n=period: above(axes) and axes[dim] % n == 0,  # type: ignore[misc]
                (),
            )
    ways_out = tuple({dim: least[dim] - 1} for dim in needed)
    if all(least[dim] == start[dim] for dim in needed):
        sizes = " and ".join(f"{dim} {least[dim]}" for dim in needed)
        return Rule(f"at {sizes}, and at no smaller size that was tried", above, ways_out)
    return Rule(_from(facts), above, ways_out)


def _least_period(facts: _Facts, dim: str, period: int) -> int:
    for divisor in range(2, min(period, _ALIGNMENTS[0] + 1)):
        if period % divisor == 0 and facts.evidence.fails(
            facts.smallest.resized({dim: facts.least[dim] + divisor})
        ):
            return divisor
    return period


def _products(facts: _Facts) -> Iterator[Rule]:
    start, least = facts.start, facts.least
    spare = [dim for dim in least if dim not in facts.needed and start[dim] > least[dim]][:_MOST_FACTORS]
    for count in range(len(spare) + 1):
        for more in itertools.combinations(spare, count):
            dims = [dim for dim in least if dim in facts.needed or dim in more]
            if len(dims) < 2 or not facts.needed:
                continue

            def product(axes: Sizes, dims: list[str] = dims) -> int:
                return math.prod(axes[dim] for dim in dims)

            limit = product(least)
            safe = max((product(axes) for axes in facts.passing() if product(axes) < limit), default=0)
            widest = max(dims, key=start.__getitem__)
            size = safe // (product(start) // start[widest])
            yield Rule(
                f"when {' x '.join(dims)} reaches {_number(limit)}",
                lambda axes, limit=limit, product=product: product(axes) >= limit,  # type: ignore[misc]
                ({widest: size},) if size >= facts.evidence.space.floor(widest) else (),
            )


def _islands(facts: _Facts) -> Iterator[Rule]:
    """No formula fits: say which sizes of the one needed dim failed, and which passed between them."""
    if len(facts.needed) != 1:
        return
    (dim,) = facts.needed
    failing = {axes[dim] for axes in facts.failing()}
    between = sorted({axes[dim] for axes in facts.passing() if axes[dim] > facts.least[dim]} - failing)
    if between and (again := [size for size in failing if size > between[0]]):
        gap = [size for size in between if size < min(again)]
        yield Rule(
            f"with {dim} at {facts.least[dim]} and again at {min(again)}, "
            f"but not at {', '.join(map(str, dict.fromkeys((gap[0], gap[-1]))))}",
            lambda axes: axes[dim] in failing and axes not in facts.passing(),
            ({dim: gap[-1]},),
        )


def _from(facts: _Facts) -> str:
    return " and ".join(f"{dim} from {facts.least[dim]} up" for dim in facts.needed) or "at any size"


def _number(value: int) -> str:
    return f"2^{value.bit_length() - 1}" if value >= 2**16 and value.bit_count() == 1 else str(value)
