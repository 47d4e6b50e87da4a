"""A rule: which sizes fail, in words and as an expression."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Rule:
    words: str
    expression: str  # Python over a dict `dims`, true where a case fails
    dims: tuple[str, ...]  # the dims that it mentions
    widest: str  # the same expression, with each limit that is only known to a range set to that range's low end
    rank: int = 0  # how complicated its form is: 0 for lower bounds alone
    is_periodic: bool = False

    def holds(self, dims: Sizes) -> bool:
        return bool(function_of(self.expression)(dims))

    def may_hold(self, dims: Sizes) -> bool:
        return bool(function_of(self.widest)(dims))


def size_of(dim: str) -> str:
    """Return Python that reads this dim in a rule's expression.

    The name is a user's text, so it is only ever quoted.
    """
    return f"dims[{dim!r}]"


@functools.lru_cache(maxsize=4096)
def function_of(expression: str) -> Callable[[Sizes], int]:
    """Compile a rule's expression, so that the condition that the user gets is the one that was tested."""
    function: Callable[[Sizes], int] = eval(f"lambda dims: {expression}", {"__builtins__": {}})
    return function
