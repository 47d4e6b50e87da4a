"""A rule: which sizes fail, in words and as an expression."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Rule:
    words: str
    expression: str  # Python over a dict `dims`, true where a case fails
    dims: tuple[str, ...]  # those that it speaks of
    widest: str  # the expression again, with each limit that is only bracketed at the low end of its bracket
    rank: int = 0  # how far-fetched its form is: 0 for lower bounds alone
    is_periodic: bool = False

    def holds(self, dims: Sizes) -> bool:
        return bool(function_of(self.expression)(dims))

    def may_hold(self, dims: Sizes) -> bool:
        return bool(function_of(self.widest)(dims))


def size_of(dim: str) -> str:
    """The dim in an expression. Its name is a user's text, so it is only ever a string literal."""
    return f"dims[{dim!r}]"


@functools.lru_cache(maxsize=4096)
def function_of(expression: str) -> Callable[[Sizes], int]:
    """The expression itself is what runs, so the condition that the user gets is the one that was tested."""
    function: Callable[[Sizes], int] = eval(f"lambda dims: {expression}", {"__builtins__": {}})
    return function
