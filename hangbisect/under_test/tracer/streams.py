"""Which stream an op's kernels go to, and whether it may be waited for."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch

_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
    lambda n: torch.cuda.current_stream(n).cuda_stream
)


class Stream(NamedTuple):
    is_idle: Callable[[], bool]
    wait: Callable[[], None]


class Streams:
    def __init__(self) -> None:
        self._known: dict[tuple[int, int], Stream] = {}

    def current(self, index: int | None) -> Stream | None:
        """None while a graph is captured, which a wait would break."""
        if index is None:
            index = torch.cuda.current_device()
        key = index, _raw_stream(index)
        if key[1] and torch.cuda.is_current_stream_capturing():  # the default stream never is
            return None
        return self._known.get(key) or self._add(key)

    def _add(self, key: tuple[int, int]) -> Stream:
        bare: Any = super(torch.cuda.Stream, torch.cuda.current_stream(key[0]))  # its own methods only forward
        stream = self._known[key] = Stream(bare.query, bare.synchronize)
        return stream
