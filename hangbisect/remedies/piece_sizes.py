"""The sizes to try for an op's pieces, or for its padding."""

import math
from collections.abc import Iterator, Sequence

from hangbisect.model.case import Case
from hangbisect.ops.catalogue import OPS
from hangbisect.ops.families import ALIGNMENT, Family, Sizes
from hangbisect.search.evidence import Answer
from hangbisect.search.workarounds import FEW_FAILURES, WorkaroundSearch

_FIRST_SIZE = 8
# Getting below `_FEW_PIECES` is not worth the risk of a hang. Getting below `_MANY_PIECES` is worth one more.
_FEW_PIECES = 4
_MANY_PIECES = 16
# A layer with two rows says nothing of one with thousands, which would be cut into thousands of pieces.
_ROOMY_SIZE = 256
_MOST_ROOMY_BYTES = 2**30
_MOST_ROOMY_FLOPS = {False: 10**10, True: 10**13}  # by whether it runs on a GPU


def piece_count(whole: Sizes, piece: Sizes) -> int:
    return math.prod(-(-size // piece[axis]) for axis, size in whole.items())


def within(sizes: Sizes, other: Sizes) -> bool:
    return all(size <= other[axis] for axis, size in sizes.items())


def sizes_like(start: Case, family: Family, cases: Sequence[Case]) -> list[Sizes]:
    """Return the sizes of those cases that differ from `start` only in their sizes."""
    alike = (case for case in cases if case.dims.keys() == start.dims.keys())
    return [
        family.sizes(case)
        for case in alike
        if case.dims.get("repeat") == start.dims.get("repeat") and case.resized(start.dims).key == start.key
    ]


def largest_trusted(passes: Sequence[Sizes], failures: Sequence[Sizes]) -> list[Sizes]:
    """Return the largest passing sizes with no failure at or below them. Every smaller call is assumed to pass."""
    trusted = [sizes for sizes in passes if not any(within(failure, sizes) for failure in failures)]
    largest: list[Sizes] = []
    for sizes in sorted(trusted, key=lambda sizes: -math.prod(sizes.values())):
        if not any(within(sizes, larger) for larger in largest):
            largest.append(sizes)
    return largest


def smallest_piece(start: Case, family: Family) -> Sizes:
    whole = family.sizes(start)
    return whole | {axis: min(_FIRST_SIZE, 1 << (whole[axis] // 16).bit_length()) for axis in family.cuttable}


def best_piece(whole: Sizes, family: Family, trusted: Sequence[Sizes]) -> Sizes | None:
    """Return the passing size that makes the fewest pieces.

    On a tie, prefer the axes that are cheapest to split.
    """
    fixed = {axis: size for axis, size in whole.items() if axis not in family.cuttable}
    return min(
        (sizes for sizes in trusted if within(fixed, sizes)),
        key=lambda sizes: (piece_count(whole, sizes), [sizes[axis] < whole[axis] for axis in family.cuttable]),
        default=None,
    )


def guessed_piece(whole: Sizes, family: Family) -> Sizes | None:
    """Guess a piece size for a call of which no smaller size has been tried: every axis at most half as long."""
    halves = {axis: 1 << (whole[axis] // 2).bit_length() - 1 for axis in family.cuttable if whole[axis] > 1}
    return whole | halves if halves else None


def grown_piece(start: Case, family: Family, on_gpu: bool, search: WorkaroundSearch) -> Sizes | None:
    """Grow a piece from a tiny size and return the largest that passes, or None.

    An axis stops growing once it fails.
    """
    whole, piece = family.sizes(start), smallest_piece(start, family)
    if piece == whole or not search.count_until_failure([family.resized(start, piece)]):
        return None
    growing, tried = list(family.cuttable), [piece]
    while search.failures < FEW_FAILURES + (piece_count(whole, tried[-1]) > _MANY_PIECES) or len(tried) == 1:
        steps = list(_growth(tried[-1], whole, growing))
        count = search.count_until_failure([family.resized(start, sizes) for _, sizes in steps])
        tried += [sizes for _, sizes in steps[:count]]
        if count == len(steps):
            break
        growing.remove(steps[count][0])
    passing = sizes_like(start, family, search.sizes_that(Answer.PASSES))
    largest = next((sizes for sizes in reversed(tried) if sizes in passing), None)
    return largest and _roomier(start, family, largest, on_gpu, search)


def _growth(piece: Sizes, whole: Sizes, axes: Sequence[str]) -> Iterator[tuple[str, Sizes]]:
    """Yield ever larger pieces, each with the axis that grew, until a few of them make up the whole.

    The shortest axis grows first. A limit is mostly on the longest, which is then the only one left to split, and
    is found without a failure.
    """
    while (growing := [axis for axis in axes if piece[axis] < whole[axis]]) and not _is_enough(whole, piece):
        axis = min(growing, key=lambda axis: _next_size(piece[axis], whole[axis]))
        piece = piece | {axis: _next_size(piece[axis], whole[axis])}
        if piece != whole:
            yield axis, piece


def _next_size(size: int, whole: int) -> int:
    return min(whole, size * 4 if size * 16 < whole else 1 << size.bit_length())


def _is_enough(whole: Sizes, piece: Sizes) -> bool:
    cut_axes = sum(piece[axis] < size for axis, size in whole.items())
    return piece_count(whole, piece) <= _FEW_PIECES and cut_axes == 1


def _roomier(start: Case, family: Family, piece: Sizes, on_gpu: bool, search: WorkaroundSearch) -> Sizes:
    """Return the piece with its short axes made longer than the starting case's, if that passes too."""
    whole = family.sizes(start)
    roomy = piece | {axis: _ROOMY_SIZE for axis in family.gemm_axes if piece[axis] == whole[axis] < _ROOMY_SIZE}
    case = family.resized(start, roomy)
    op = OPS[case.op]
    is_affordable = op.flops(case) <= _MOST_ROOMY_FLOPS[on_gpu] and op.memory(case) <= _MOST_ROOMY_BYTES
    return roomy if is_affordable and search.failures < FEW_FAILURES and search.passes(case) else piece


def paddings(whole: Sizes, family: Family, passes: Sequence[Sizes]) -> Iterator[Sizes]:
    """Yield the per-axis multiples that would round the sizes in `whole` up to a size that passed."""
    for sizes in passes:
        larger = {axis: size for axis, size in sizes.items() if size != whole[axis]}
        multiples = {axis: math.gcd(size, ALIGNMENT) for axis, size in larger.items()}
        rounded = {axis: whole[axis] + -whole[axis] % multiple for axis, multiple in multiples.items()}
        if larger and rounded == larger and larger.keys() <= set(family.cuttable):
            yield multiples
