"""What a search's passes say of the sizes at which an op works, and finding such passes from below."""

import math
from collections.abc import Iterator, Sequence

from hangbisect.model.case import Case
from hangbisect.ops.catalogue import OPS
from hangbisect.ops.families import ALIGNMENT, Family, Sizes
from hangbisect.remedies.trials import Trials

FEW_FAILURES = 2
_FIRST_SIZE = 8
# Fewer pieces than this are not worth the risk of a hang, and more than `_MANY_PIECES` are worth one more.
_FEW_PIECES = 4
_MANY_PIECES = 16
# A layer with two rows says nothing of one with thousands, which would be cut into thousands of pieces.
_ROOMY_SIZE = 256
_MOST_ROOMY_BYTES = 2**30
_MOST_ROOMY_FLOPS = {False: 10**10, True: 10**13}  # by whether it is a GPU's


def piece_count(whole: Sizes, piece: Sizes) -> int:
    return math.prod(-(-size // piece[axis]) for axis, size in whole.items())


def within(sizes: Sizes, other: Sizes) -> bool:
    return all(size <= other[axis] for axis, size in sizes.items())


def sizes_like(start: Case, family: Family, cases: Sequence[Case]) -> list[Sizes]:
    """The sizes of those cases that differ from the start in nothing else."""
    alike = (case for case in cases if case.dims.keys() == start.dims.keys())
    return [
        family.sizes(case)
        for case in alike
        if case.dims.get("repeat") == start.dims.get("repeat") and case.resized(start.dims).key == start.key
    ]


def largest_trusted(passes: Sequence[Sizes], failures: Sequence[Sizes]) -> list[Sizes]:
    """A pass vouches for smaller calls, unless one of those has failed."""
    trusted = [sizes for sizes in passes if not any(within(failure, sizes) for failure in failures)]
    largest: list[Sizes] = []
    for sizes in sorted(trusted, key=lambda sizes: -math.prod(sizes.values())):
        if not any(within(sizes, larger) for larger in largest):
            largest.append(sizes)
    return largest


def smallest_piece(start: Case, family: Family) -> Sizes:
    whole = family.sizes(start)
    return whole | {axis: min(_FIRST_SIZE, 1 << (whole[axis] // 16).bit_length()) for axis in family.cuttable}


def grown_piece(start: Case, family: Family, trials: Trials) -> Sizes | None:
    """A large piece that passes, or None if a tiny one fails.

    The shortest side grows first. A limit is mostly on the longest, which is then the last to be cut and needs no
    failure to be found. A side that does fail grows no more.
    """
    whole, piece, passing = family.sizes(start), smallest_piece(start, family), None
    growing = [axis for axis in family.cuttable if piece[axis] < whole[axis]]
    attempt, axis = piece, None
    while growing:
        if attempt == whole or trials.outcome(family.resized(start, attempt)).failed:
            if axis is None or passing is None:
                return None
            growing.remove(axis)
        else:  # a size that cannot be tested is stepped over
            piece = attempt
            passing = piece if trials.outcome(family.resized(start, piece)).passed else passing
            growing = [axis for axis in growing if piece[axis] < whole[axis]]
        if not growing or (passing and _is_enough(whole, passing, trials.failures)):
            break
        axis = min(growing, key=lambda axis: _next_size(piece[axis], whole[axis]))
        attempt = piece | {axis: _next_size(piece[axis], whole[axis])}
    return passing and _roomier(start, family, passing, trials)


def _next_size(size: int, whole: int) -> int:
    return min(whole, size * 4 if size * 16 < whole else 1 << size.bit_length())


def _is_enough(whole: Sizes, piece: Sizes, failures: int) -> bool:
    count, cut = piece_count(whole, piece), sum(piece[axis] < size for axis, size in whole.items())
    if count <= _FEW_PIECES and cut == 1:
        return True
    return failures >= FEW_FAILURES + (count > _MANY_PIECES)


def _roomier(start: Case, family: Family, piece: Sizes, trials: Trials) -> Sizes:
    whole = family.sizes(start)
    roomy = piece | {axis: _ROOMY_SIZE for axis in family.gemm_axes if piece[axis] == whole[axis] < _ROOMY_SIZE}
    case = family.resized(start, roomy)
    affordable = OPS[case.op].flops(case) <= _MOST_ROOMY_FLOPS[trials.machine.backend != "cpu"]
    affordable = affordable and OPS[case.op].memory(case) <= _MOST_ROOMY_BYTES
    return roomy if affordable and trials.failures < FEW_FAILURES and trials.outcome(case).passed else piece


def paddings(whole: Sizes, family: Family, passes: Sequence[Sizes]) -> Iterator[Sizes]:
    """The multiples that round the start up to a size that passed."""
    for sizes in passes:
        larger = {axis: size for axis, size in sizes.items() if size != whole[axis]}
        multiples = {axis: math.gcd(size, ALIGNMENT) for axis, size in larger.items()}
        rounded = {axis: whole[axis] + -whole[axis] % multiple for axis, multiple in multiples.items()}
        if larger and rounded == larger and larger.keys() <= set(family.cuttable):
            yield multiples
