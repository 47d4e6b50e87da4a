"""Shrinks saved inputs: first which tensors matter, then slices of them, then simpler values.

Each stage tries its smallest candidates first, and ends at its first failure. A value that stands out, such as a
NaN or the greatest, is the first guess at where the fault lies. Without one, slices are tried in turn.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from hangbisect.model.case import Case
from hangbisect.model.outcome import Outcome, same_failure
from hangbisect.saved_inputs.arrays import Array, read_arrays
from hangbisect.saved_inputs.description import described
from hangbisect.saved_inputs.indices import bad_index
from hangbisect.saved_inputs.inputs import Inputs
from hangbisect.search.prober import Prober
from hangbisect.search.space import FULL_TIMEOUT, NO_SHORTCUT, Effort, Probe, Space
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
    outcome: Outcome  # the smallest case's outcome
    description: str  # what is left, such as "one NaN, in a tensor of 2x2"
    programs_mistake: bool = False  # an index or a label is out of range, and the op passes without it
    failures: int = 1
    confirmed: bool = False
    complete: bool = False


def shrink_inputs(
    case: Case,
    data: bytes,
    probe: Probe,
    effort: Effort,
    attach: Callable[[bytes], str],
    publish: Callable[[ShrunkInputs], None],
) -> ShrunkInputs | None:
    """Shrink and confirm the data on which an op fails. Return None if it passes, or the data is not of this case.

    Each better result is published at once.
    """
    saved = Inputs(case, tuple(read_arrays(data)))
    if not saved.fits_its_case():
        return None
    prober = Prober(saved.as_case(attach, as_saved=True), Space(), probe, effort)
    if not prober.run_once(prober.start, FULL_TIMEOUT).failed:
        return None
    search = _ValueSearch(saved, prober, attach, publish)
    if not _finds_a_bad_index(search):
        _choose_tensors(search)
        _find_anchor(search)
        _slice(search)
        _simplify_values(search)
    result = search.result
    confirms = effort.confirm and not result.outcome.fatal
    confirmed = confirms and same_failure(result.outcome, prober.run_once(result.smallest, NO_SHORTCUT))
    result = replace(result, failures=prober.failure_count, confirmed=confirmed, complete=confirmed or not confirms)
    publish(result)
    return result


class _ValueSearch:
    """Holds the smallest inputs so far. Any that fail in the same way replace them, so offer only smaller ones."""

    def __init__(
        self, saved: Inputs, prober: Prober, attach: Callable[[bytes], str], publish: Callable[[ShrunkInputs], None]
    ) -> None:
        self.best, self.prober, self.attach, self.publish = saved, prober, attach, publish
        self.target = self.outcome_of(prober.start)
        self.had_bad_index = bad_index(saved) is not None
        self.last_was_untestable = False
        self.adopt(prober.start, described(saved))

    def outcome_of(self, case: Case) -> Outcome:
        self.prober.ask(case, strictness=FULL_TIMEOUT)
        return self.prober.evidence.runs_of(case).outcomes[-1]

    def adopt(self, case: Case, description: str, *, programs_mistake: bool = False) -> None:
        outcome, failures = self.outcome_of(case), self.prober.failure_count
        self.result = ShrunkInputs(self.prober.start, case, outcome, description, programs_mistake, failures)
        self.publish(self.result)

    def fails(self, inputs: Inputs) -> bool:
        if (inputs.case, inputs.arrays) == (self.best.case, self.best.arrays):
            return True
        self.last_was_untestable = True
        if any(inputs.case.dims[dim] < floor for dim, floor in inputs.case.floors.items()):
            return False
        if not self.had_bad_index and bad_index(inputs):
            return False  # on a GPU, every failed assert reads the same
        # Any exception other than the starting case's would be caused by our slicing.
        case = inputs.as_case(
            self.attach, **({"error": self.target.message} if self.target.verdict == "error" else {})
        )
        outcome = self.outcome_of(case)
        self.last_was_untestable = outcome.verdict == "unsupported"
        if not same_failure(self.target, outcome):
            return False
        self.best = inputs
        self.adopt(case, described(inputs))
        return True

    def take_first_failing(self, candidates: Iterator[Inputs]) -> bool:
        return any(map(self.fails, candidates))

    def least(self, top: int, of_size: Callable[[int], Inputs]) -> None:
        first_failing(0, top, lambda size: self.fails(of_size(size)), lambda _: _PASSES_FOR_A_FAILURE)

    def arrays(self) -> list[tuple[int, Array]]:
        numbered = [(number, array) for number, array in enumerate(self.best.arrays) if array and array.count]
        return numbered[:_MOST_TENSORS_TRIED]


def _finds_a_bad_index(search: _ValueSearch) -> bool:
    """Return whether an index out of range is the whole cause. If so, that one index becomes the result."""
    bad = bad_index(search.best)
    if bad is None or not search.outcome_of(bad.corrected.as_case(search.attach, as_saved=True)).passed:
        return False
    # One index takes another path through a kernel than many, and its error may be worded otherwise.
    alone = bad.alone.as_case(search.attach, as_saved=True)
    if search.outcome_of(alone).verdict != search.target.verdict:
        return False
    search.adopt(alone, bad.description, programs_mistake=True)
    return True


def _choose_tensors(search: _ValueSearch) -> None:
    """Keep only the tensors whose values matter. This comes first, or every probe would carry each weight."""
    saved = search.best
    numbers = list(range(len(saved.arrays)))
    least_subset(
        numbers, lambda kept: bool(kept) and search.fails(saved.keeping(kept)), lambda: _PASSES_FOR_A_FAILURE
    )


def _find_anchor(search: _ValueSearch) -> None:
    """Look for the value that causes the failure: try small slices, and long thin ones, around each outlier."""
    best, sizes = search.best, search.best.case.dims
    guesses = [best.anchored(n, array.position(at)) for n, array in search.arrays() for at in array.odd_places]
    boxes = [{dim: min(width, size) for dim, size in sizes.items()} for width in _WIDTHS_AROUND_A_VALUE]
    boxes += [boxes[1] | {dim: size} for dim, size in sizes.items()]
    boxes = sorted((box for box in boxes if box != sizes), key=lambda box: math.prod(box.values()))
    search.take_first_failing(guess.around_anchor(box) for box in boxes for guess in guesses)


def _slice(search: _ValueSearch) -> None:
    """Shrink each dim of the saved inputs. Dims of equal size shrink together first, as a square matrix needs."""
    sizes = search.best.case.dims
    equal = [[dim for dim in sizes if sizes[dim] == size] for size in dict.fromkeys(sizes.values())]
    tied = [dims for dims in equal if len(dims) > 1]
    for dims in (*tied, *([dim] for dim in sizes)):
        if search.best.anchor:
            _close_in(search, dims)
        else:
            _scan(search, dims, may_be_tied=any(dims[0] in group and dims != group for group in tied))


def _close_in(search: _ValueSearch, dims: list[str]) -> None:
    """Narrow these dims around the suspected value, then try each end alone, in case the real cause lies there."""
    whole = search.best
    search.least(whole.case.dims[dims[0]], lambda width: whole.around_anchor(dict.fromkeys(dims, width)))
    part, size = search.best, search.best.case.dims[dims[0]]
    search.take_first_failing(part.cut(dict.fromkeys(dims, end)) for end in (range(1), range(size - 1, size)))


def _scan(search: _ValueSearch, dims: list[str], *, may_be_tied: bool) -> None:
    """Split these dims into tiles and keep one that fails alone, for as long as one does. Then trim each end."""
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


def _simplify_values(search: _ValueSearch) -> None:
    for number, array in search.arrays():
        best = search.best
        search.take_first_failing(best.with_array(number, simpler) for simpler in _simpler(array))


def _simpler(array: Array) -> Iterator[Array]:
    """Yield simpler arrays, the simplest first.

    Each keeps one original value, since all zeros might fail differently.
    """
    few = range(array.count) if array.count <= _MOST_VALUES_TRIED_ALONE else ()
    places = dict.fromkeys([*array.odd_places, *few])
    alone = (array.alone(place, among=among) for among in (0, 1, None) for place in places)
    if array.count > _MOST_VALUES_ROUNDED or "float" not in array.dtype:
        return alone
    return itertools.chain(alone, [array.holding(round(number, 0) for number in array.numbers())])
