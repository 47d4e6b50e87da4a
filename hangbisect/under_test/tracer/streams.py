"""Which stream an op's kernels go to, and whether it is safe to query or wait for the GPU now."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any, Callable, Iterable, NamedTuple

import torch

from ..os import this_process

GPU_TYPE = "cuda"  # on ROCm too


def gpu_among(devices: Iterable[Any]) -> Any:
    """Return the first of these devices that is a GPU, or None."""
    return next((device for device in devices if device.type == GPU_TYPE), None)


class Stream(NamedTuple):
    is_idle: Callable[[], bool]
    wait: Callable[[], None]


class Streams:
    """All of the tracer's queries and waits on GPU streams.

    While a graph is captured, a query or a wait can break the capture, even from another thread and about another
    stream. So none is made then.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], Stream] = {}
        self._raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
            lambda index: torch.cuda.current_stream(index).cuda_stream
        )
        self._capturing: dict[int, Any] = {}  # a weak reference to each graph, by its id
        self._query_lock = threading.RLock()
        this_process.after_fork_in_child(lambda: setattr(self, "_query_lock", threading.RLock()))

    def notice_captures(self) -> None:
        """Wrap torch's graphs, so that every thread knows when a capture is under way."""
        graph_class = torch.cuda.CUDAGraph
        real_begin, real_end = graph_class.capture_begin, graph_class.capture_end

        @functools.wraps(real_begin)
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            key = id(graph)
            with self._query_lock:
                self._capturing[key] = weakref.ref(graph, functools.partial(self._capturing.pop, key))
            try:
                return real_begin(graph, *args, **kwargs)
            except BaseException:
                self._capturing.pop(key, None)
                raise

        @functools.wraps(real_end)
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return real_end(graph, *args, **kwargs)
            finally:
                self._capturing.pop(id(graph), None)

        graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end

    def current(self, index: int | None) -> Stream | None:
        """Return this thread's stream on that GPU, or None while a graph is captured."""
        if self._capturing:
            return None
        if index is None:
            index = torch.cuda.current_device()
        key = index, self._raw_stream(index)
        # An extension may capture by itself. The default stream is never captured.
        if key[1] and torch.cuda.is_current_stream_capturing():
            return None
        return self._known.get(key) or self._add(key)

    def _add(self, key: tuple[int, int]) -> Stream:
        # The subclass's methods only forward to these.
        bare: Any = super(torch.cuda.Stream, torch.cuda.current_stream(key[0]))
        stream = self._known[key] = Stream(bare.query, bare.synchronize)
        return stream

    def is_this_stream_captured(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def mark(self, device: Any) -> Callable[[], bool]:
        """Record an event on this thread's stream. Return a function that says if the GPU has reached it."""
        return torch.cuda.current_stream(device).record_event().query  # type: ignore[no-any-return]

    def ask(self, query: Callable[[], bool]) -> bool | None:
        """Call `query` and return its answer, or None while a graph is captured. No capture can begin meanwhile."""
        with self._query_lock:
            return None if self._capturing else query()
