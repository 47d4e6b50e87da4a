"""Cuts a result, and the inputs that it comes from, into slices (excerpts) small enough to check on a CPU."""

from typing import Any, Dict, Iterator, List, NamedTuple, Tuple

from .formula import Formula, Windows, labels_of
from .schema import Named
from .tensors import is_finite, tensors_in, with_tensors

# Work is counted in values, and 32 multiplications count as one. Above _WHOLE, only some slices are checked.
_EXCERPT, _WHOLE, _MOST_IN_AN_EXCERPT = 2**19, 2**22, 2**24


class Excerpt(NamedTuple):
    """A slice (`window`) of one result, with the parts of the inputs that it is computed from."""

    formula: Formula
    inputs: Named
    place: int  # its position among the op's results
    shape: Tuple[int, ...]  # of the whole result, as the formula sees it
    window: Tuple[slice, ...]


def _window(shape: Tuple[int, ...], pattern: str, windows: Windows) -> Tuple[slice, ...]:
    labelled = zip(shape, labels_of(pattern, len(shape)))
    return tuple(windows[label] if label in windows and size > 1 else slice(0, size) for size, label in labelled)


def _first_not_finite(tensor: Any) -> List[int]:
    """Return the position of the first NaN or infinity.

    It is found by bisection, since a mask might not fit in memory.
    """
    position = []
    while tensor.dim():
        low, high = 0, len(tensor)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if is_finite(tensor[low:middle]) else (low, middle)
        position.append(low)
        tensor = tensor[low]
    return position


def excerpts_of(formula: Formula, a: Named, place: int, got: Any, *, finite: bool) -> Iterator[Excerpt]:
    """Yield the slices of a result to check: all of a small one.

    Of a large one, yield the start, the end, some between, and the slice with the first NaN or infinity.
    """
    labels = labels_of(formula.result, got.dim())
    sizes = {label: size for label, size in zip(labels, got.shape) if not label.isupper()}
    for name, pattern in formula.axes.items():
        for tensor in tensors_in(a.get(name)):
            for label, size in zip(labels_of(pattern, tensor.dim()), tensor.shape):
                if size not in (1, sizes.get(label)):
                    sizes.pop(label, None)

    def excerpt(lengths: Dict[str, int], starts: Dict[str, int]) -> Excerpt:
        windows = {label: slice(starts.get(label, 0), starts.get(label, 0) + n) for label, n in lengths.items()}

        def cut(name: str) -> Any:
            return with_tensors(a[name], lambda t: t[_window(t.shape, formula.axes.get(name, "-"), windows)])

        inputs = formula.crop({name: cut(name) for name in a}, windows)
        return Excerpt(formula, inputs, place, tuple(got.shape), _window(got.shape, formula.result, windows))

    def work(lengths: Dict[str, int]) -> float:
        part = excerpt(lengths, {})
        values = sum(t.numel() for t in tensors_in(list(part.inputs.values())))
        return float(values + got[part.window].numel() * (1 + formula.products / 32 / got.numel()))

    lengths, cost = sizes, work(sizes)
    if cost <= _WHOLE:
        yield excerpt(lengths, {})
        return
    while cost > _EXCERPT:
        halved = min(({**lengths, label: -(-n // 2)} for label, n in lengths.items()), key=work, default=lengths)
        if work(halved) > 0.95 * cost:
            break
        lengths, cost = halved, work(halved)
    if cost > _MOST_IN_AN_EXCERPT:
        return
    if not finite:
        at = dict(zip(labels, _first_not_finite(got)))
        yield excerpt(lengths, {label: min(at[label], sizes[label] - n) for label, n in lengths.items()})
    steps = 0 if lengths == sizes else max(1, min(5, int(_WHOLE / 2 / cost)))
    for step in range(steps + 1):
        yield excerpt(lengths, {label: (sizes[label] - n) * step // max(steps, 1) for label, n in lengths.items()})
