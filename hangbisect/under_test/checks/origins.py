"""Follows a NaN or an infinity from its origin, the op that made it, to see whether the program discards it.

An origin is harmless once every tensor that holds its values has been used, and the last uses gave finite results.
"""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Generic, TypeVar

from torch.multiprocessing.reductions import StorageWeakRef

from .reference.tensors import extremes, storage_of

Event = Dict[str, Any]
T = TypeVar("T")

# If one of these ops gives a finite result from an infinity, that result is right. With `rsqrt` or `div` it is not.
_DISCARDS = re.compile(
    r"where|masked_.*|nan_to_num|(_foreach_)?(clamp.*|zero|copy)|clip|hardtanh|relu6?|f?(max|min)(imum)?|tri[lu]"
    r"|fill.*|_?index.*|gather|scatter|nll_loss.*|cross_entropy.*|.*softmax|logsumexp|.*attention.*|sigmoid|tanh|exp"
    r"|normal|uniform"
)
# These give integers, through which nothing can be followed. T5 casts log(0) to an integer, and then drops it.
_TAKES_INFINITY = re.compile("arg(max|min|sort)|[gl][te]|multinomial|_to_copy|to")
# Each skipped step halves GradScaler's scale, so after this many the scale is not why a backward pass fails.
_MOST_SKIPS = 32


class ByStorage(Generic[T]):
    """Maps a tensor's storage, which all its views share, to a value. It does not keep the storage alive."""

    def __init__(self) -> None:
        self.values: dict[StorageWeakRef, T] = {}
        self.sweep_at = 256

    def get(self, tensor: Any, default: T) -> T:
        return self.values.get(_place(tensor), default)

    def set(self, tensor: Any, value: T) -> None:
        if len(self.values) >= self.sweep_at:
            self.values = {place: held for place, held in self.values.items() if not place.expired()}
            self.sweep_at = 2 * len(self.values) + 256
        if value:
            self.values[_place(tensor)] = value
        else:
            self.values.pop(_place(tensor), None)


def _place(tensor: Any) -> StorageWeakRef:
    return StorageWeakRef(storage_of(tensor))


def has_nan(tensor: Any) -> bool:
    return math.isnan(extremes(tensor)[1])


@dataclass(eq=False)
class Origin:
    event: Event
    exact: bool  # the true value is not finite either, as with log(0), so any finite result from it is right
    in_backward: bool
    from_a_mask: bool = False  # rows of padding give NaNs in by-products too, such as attention's weights
    # The storages that hold its values, and that no op has read yet.
    unused: set[StorageWeakRef] = field(default_factory=set)
    step_was_skipped: bool = False


class Origins:
    def __init__(self, report: Callable[[Event], None]) -> None:
        self.report = report
        self.ids = itertools.count(1)
        # The origins that are not yet harmless, oldest first, with their events' ids.
        self.open: dict[Origin, int] = {}
        self.held: ByStorage[set[Origin]] = ByStorage()
        self.skipping_for_forward = self.skipped_for_forward = False
        self.is_skipping = False
        self.skips_in_a_row = 0

    @property
    def beyond_masking(self) -> bool:
        """Whether the oldest origin left unread values in a freed tensor, and so can never be masked."""
        oldest = next(iter(self.open), None)
        return oldest is not None and not oldest.from_a_mask and any(place.expired() for place in oldest.unused)

    def announce(self, event: Event) -> int:
        number = next(self.ids)
        self.report({**event, "id": number})
        return number

    def of(self, tensors: list[Any]) -> set[Origin]:
        return {origin for tensor in tensors for origin in self.held.get(tensor, set())}

    def spread(self, origins: set[Origin], name: str, inputs: list[Any], results: list[Any]) -> None:
        """Record that `results` hold NaNs or infinities that came from `origins`, the ops that first made them.

        An origin that had been judged harmless is reported again, unless its step was skipped.
        """
        for origin in origins:
            if origin not in self.open:
                if origin.step_was_skipped:
                    continue
                self.open[origin] = self.announce(origin.event)
            if name != "abs":  # `isfinite` calls abs, and only compares its result
                origin.unused = (origin.unused - set(map(_place, inputs))) | set(map(_place, results))
        for result in results:
            self.held.set(result, origins)

    def absorb(self, name: str, inputs: list[Any], *, gave_floats: bool) -> None:
        """Note that an op has read or overwritten these tensors, and that all its results are finite."""
        for origin in self.of(inputs) & self.open.keys():
            if gave_floats:
                harmless = origin.exact or bool(_DISCARDS.fullmatch(name))
            else:
                harmless = origin.exact and bool(_TAKES_INFINITY.fullmatch(name)) and not any(map(has_nan, inputs))
            if harmless:
                origin.unused -= set(origin.unused if origin.from_a_mask else map(_place, inputs))
            if not origin.unused:
                self._call_harmless(origin)

    def scaler_skips_step(self) -> None:
        """Note that GradScaler skips this step.

        Overflows in the backward pass are ignored, since a lower scale fixes them. One in the forward pass stays
        reported if the step before had one too.
        """
        self.is_skipping = True
        for origin in list(self.open):
            origin.step_was_skipped = True
            self.skipping_for_forward |= not origin.in_backward
            persists = self.skips_in_a_row >= _MOST_SKIPS if origin.in_backward else self.skipped_for_forward
            if not persists:
                self._call_harmless(origin)

    def scaler_ends_step(self, *, skipped: bool) -> None:
        self.is_skipping = False
        self.skips_in_a_row = self.skips_in_a_row + 1 if skipped else 0
        self.skipped_for_forward, self.skipping_for_forward = self.skipping_for_forward, False
        for origin in [origin for origin in self.open if origin.step_was_skipped and not skipped]:
            self._call_harmless(origin)

    def _call_harmless(self, origin: Origin) -> None:
        self.report({"event": "harmless", "id": self.open.pop(origin)})
