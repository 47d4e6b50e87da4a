"""Shrinking saved inputs from the passing side: which tensors matter, then slices of them, then simpler values.

Each pass tries its smallest candidates first, and ends at its first failure. A value that stands out, such as a
NaN or the greatest, is the first guess at where the fault lies; without one, windows are scanned.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hangbisect.model.case import Case
from hangbisect.model.outcome import Outcome, same_failure
from hangbisect.saved_inputs.arrays import Array, read_arrays
from hangbisect.saved_inputs.description import described
from hangbisect.saved_inputs.indices import bad_index
from hangbisect.saved_inputs.inputs import Inputs
from hangbisect.search.split import first_failing, least_subset

_PASSES_FOR_A_FAILURE = 25
_WIDTHS_AROUND_A_VALUE = (1, 2, 8, 64, 512)
_MOST_TILES = 32
_MOST_TENSORS_TRIED = 4
_MOST_VALUES_TRIED_ALONE = 8
_MOST_VALUES_ROUNDED = 256


@dataclass(frozen=True)
class ShrunkInputs:
    start: Case
    smallest: Case  # it has no files if its values are written into its script
    outcome: Outcome  # of the smallest
    words: str  # what is left, such as "one NaN, in a tensor of 2x2"
    programs_mistake: bool = False  # an index or a label is out of range, and the op passes without it


def shrink_inputs(
    case: Case,
    data: bytes,
    probe: Callable[[Case], Outcome],
    attach: Callable[[bytes], str],
    publish: Callable[[ShrunkInputs], None],
) -> ShrunkInputs | None:
    """None if the saved data does not fail, or is not of this case. Each better result is published at once."""
    saved = Inputs(case, tuple(read_arrays(data)))
    if not saved.fits_its_case():
        return None
    start = saved.as_case(attach, as_saved=True)
    outcome = probe(start)
    if not outcome.failed:
        return None
    result = ShrunkInputs(start, start, outcome, described(saved))
    publish(result)
    if mistake := _as_a_mistake(saved, result, lambda inputs: _run_as_is(inputs, probe, attach)):
        publish(mistake)
        return mistake
    search = _Search(saved, result, probe, attach, publish)
    _choose_tensors(search)
    _find_anchor(search)
    _slice(search)
    _simplify_values(search)
    return search.result


def _run_as_is(
    inputs: Inputs, probe: Callable[[Case], Outcome], attach: Callable[[bytes], str]
) -> tuple[Case, Outcome]:
    case = inputs.as_case(attach, as_saved=True)
    return case, probe(case)


def _as_a_mistake(
    saved: Inputs, result: ShrunkInputs, run: Callable[[Inputs], tuple[Case, Outcome]]
) -> ShrunkInputs | None:
    """One index takes another path through a kernel than many, and its error may be worded otherwise."""
    bad = bad_index(saved)
    if bad is None or not run(bad.mended)[1].passed:
        return None
    case, outcome = run(bad.alone)
    if outcome.verdict != result.outcome.verdict:
        return None
    return ShrunkInputs(result.start, case, outcome, bad.words, programs_mistake=True)


class _Search:
    """The best inputs so far. Any that fail as the start did become the best, so offer only smaller ones."""

    def __init__(
        self,
        saved: Inputs,
        result: ShrunkInputs,
        probe: Callable[[Case], Outcome],
        attach: Callable[[bytes], str],
        publish: Callable[[ShrunkInputs], None],
    ) -> None:
        self.best, self.result, self.target = saved, result, result.outcome
        self.probe, self.attach, self.publish = probe, attach, publish
        self.had_bad_index = bad_index(saved) is not None
        self.outcomes: dict[bytes, Outcome] = {}
        self.last_was_untestable = False

    def fails(self, inputs: Inputs) -> bool:
        if (inputs.case, inputs.arrays) == (self.best.case, self.best.arrays):
            return True
        self.last_was_untestable = True
        if any(inputs.case.dims[dim] < floor for dim, floor in inputs.case.floors.items()):
            return False
        if not self.had_bad_index and bad_index(inputs):
            return False  # on a GPU, every failed assert reads the same
        # Any other exception than the start's is our doing.
        case = inputs.as_case(
            self.attach, **({"error": self.target.message} if self.target.verdict == "error" else {})
        )
        if case.key not in self.outcomes:
            self.outcomes[case.key] = self.probe(case)
        outcome = self.outcomes[case.key]
        self.last_was_untestable = outcome.verdict == "unsupported"
        if not same_failure(self.target, outcome):
            return False
        self.best, self.result = inputs, ShrunkInputs(self.result.start, case, outcome, described(inputs))
        self.publish(self.result)
        return True

    def take_first_failing(self, candidates: Iterator[Inputs]) -> bool:
        return any(map(self.fails, candidates))

    def least(self, top: int, of_size: Callable[[int], Inputs]) -> None:
        first_failing(0, top, lambda size: self.fails(of_size(size)), lambda _: _PASSES_FOR_A_FAILURE)

    def arrays(self) -> list[tuple[int, Array]]:
        numbered = [(number, array) for number, array in enumerate(self.best.arrays) if array and array.count]
        return numbered[:_MOST_TENSORS_TRIED]


def _choose_tensors(search: _Search) -> None:
    """The others are made up again. That comes first, or every later probe would carry a copy of each weight."""
    saved = search.best
    numbers = list(range(len(saved.arrays)))
    least_subset(
        numbers, lambda kept: bool(kept) and search.fails(saved.keeping(kept)), lambda: _PASSES_FOR_A_FAILURE
    )


def _find_anchor(search: _Search) -> None:
    """Try small boxes around each value that stands out, and thin ones that run the length of one dim."""
    best, sizes = search.best, search.best.case.dims
    guesses = [best.anchored(n, array.position(at)) for n, array in search.arrays() for at in array.odd_places]
    boxes = [{dim: min(width, size) for dim, size in sizes.items()} for width in _WIDTHS_AROUND_A_VALUE]
    boxes += [boxes[1] | {dim: size} for dim, size in sizes.items()]
    boxes = sorted((box for box in boxes if box != sizes), key=lambda box: math.prod(box.values()))
    search.take_first_failing(guess.around_anchor(box) for box in boxes for guess in guesses)


def _slice(search: _Search) -> None:
    """Dims of one size go together first, as a square matrix needs, and then each alone."""
    sizes = search.best.case.dims
    equal = [[dim for dim in sizes if sizes[dim] == size] for size in dict.fromkeys(sizes.values())]
    tied = [dims for dims in equal if len(dims) > 1]
    for dims in (*tied, *([dim] for dim in sizes)):
        if search.best.anchor:
            _close_in(search, dims)
        else:
            _scan(search, dims, may_be_tied=any(dims[0] in group and dims != group for group in tied))


def _close_in(search: _Search, dims: list[str]) -> None:
    """If the anchor was only near the value that matters, that value is then at one end."""
    whole = search.best
    search.least(whole.case.dims[dims[0]], lambda width: whole.around_anchor(dict.fromkeys(dims, width)))
    part, size = search.best, search.best.case.dims[dims[0]]
    search.take_first_failing(part.cut(dict.fromkeys(dims, end)) for end in (range(1), range(size - 1, size)))


def _scan(search: _Search, dims: list[str], *, may_be_tied: bool) -> None:
    """Go down through tiles while one fails alone. Then take what can be taken off each end."""
    while (size := search.best.case.dims[dims[0]]) > 1:
        best, levels = search.best, math.ceil(math.log(size, _MOST_TILES))
        width = math.ceil(size ** (1 - 1 / levels))
        tiles = [range(1), *(range(start, min(start + width, size)) for start in range(0, size, width))]
        for number, tile in enumerate(tiles):
            if search.fails(best.cut(dict.fromkeys(dims, tile))):
                break
            if number and search.last_was_untestable:
                if may_be_tied:
                    return
                break
        if search.best is best:
            break
    whole = search.best
    search.least(size, lambda width: whole.cut(dict.fromkeys(dims, range(width))))
    head, end = search.best, search.best.case.dims[dims[0]]
    search.least(end, lambda width: head.cut(dict.fromkeys(dims, range(end - width, end))))


def _simplify_values(search: _Search) -> None:
    for number, array in search.arrays():
        best = search.best
        search.take_first_failing(best.with_array(number, simpler) for simpler in _simpler(array))


def _simpler(array: Array) -> Iterator[Array]:
    """Simplest first. One of the program's values is always kept: all zeros might fail for another reason."""
    few = range(array.count) if array.count <= _MOST_VALUES_TRIED_ALONE else ()
    places = dict.fromkeys([*array.odd_places, *few])
    alone = (array.alone(place, among=among) for among in (0, 1, None) for place in places)
    if array.count > _MOST_VALUES_ROUNDED or "float" not in array.dtype:
        return alone
    return itertools.chain(alone, [array.holding(round(number, 0) for number in array.numbers())])
