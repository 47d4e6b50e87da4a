"""`Formula`: how the reference computes one result of an op, and along which axes that result can be sliced."""

import re
from typing import Any, Callable, Dict, List, NamedTuple

from .schema import Named

Windows = Dict[str, slice]  # the slice to take, by the label of an axis


class Formula(NamedTuple):
    """How to compute one result of an op, and which parts of its inputs a slice of that result needs."""

    compute: Callable[[Named], Any]  # computes the result from the named arguments
    axes: Dict[str, str]  # the axis labels of each argument that can be sliced: see formulas._PATTERNS
    result: str = "-"
    products: float = 0  # multiplications for the whole result
    crop: Callable[[Named, Windows], Named] = lambda a, windows: a
    step_from: str = ""  # the argument that the result is a small step away from. The step is what is compared
    subject: str = ""  # names the result in a message, where the op has several kinds


def labels_of(pattern: str, rank: int) -> List[str]:
    """Return the pattern's label for each axis. A tensor of lower rank gets the last labels, as in broadcasting."""
    head, rest, tail = re.split(r"([*-]|$)", pattern, maxsplit=1)
    spare = range(rank - len(head) - len(tail), 0, -1)
    labels = [*head, *(str(n) if rest == "*" else "X" for n in spare), *tail]
    return labels[len(labels) - rank :]
