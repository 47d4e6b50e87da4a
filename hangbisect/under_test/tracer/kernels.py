"""Records as ops the launches that bypass the dispatcher: generated kernels, and CUDA graph replays."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from typing import Any, Callable, Iterator

import torch

from ..common import trace_files
from . import arguments
from .compiler import hide_from_compiler
from .descriptions import Description, opening
from .recorder import Recorder
from .signal_handlers import uninterrupted
from .streams import GPU_TYPE, gpu_among

GENERATED = "kernels that torch.compile generated"
_MOST_CACHED = 4096


def describe_kernel(name: str, args: Any, named: dict[str, Any], identity: int | None) -> Description:
    devices: list[Any] = []
    fields = {
        "op": name,
        "launches": True,
        "args": [arguments.encoded(value, devices) for value in args],
        "kwargs": {word: arguments.encoded(value, devices) for word, value in named.items()},
    }
    return Description(name, opening(fields), gpu_among(devices), identity)


class Kernels:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._known: dict[Any, Description] = {}
        self._thread = threading.local()

    def describe(self, name: str, args: Any, named: dict[str, Any]) -> Description:
        key = arguments.key([*args, *named.values()], name)
        if key not in self._known:
            if len(self._known) >= _MOST_CACHED:
                self._known.clear()
            self._known[key] = describe_kernel(name, args, named, hash(key))
        return self._known[key]

    def run(self, described: Description, kind: str, function: Any, args: Any, kwargs: Any, caller: Any) -> Any:
        """Record the launch, call `function`, and wait for it.

        Unless its result is compared, list `kind` as unchecked.
        """
        if not getattr(self._thread, "is_compared", False):
            self.recorder.note_unchecked(kind)
        return self.recorder.run(described, function, function, args, kwargs, caller, None)

    @contextlib.contextmanager
    def being_compared(self) -> Iterator[None]:
        """Within this context, this thread's kernels belong to a graph whose results `--check` compares."""
        before, self._thread.is_compared = getattr(self._thread, "is_compared", False), True
        try:
            yield
        finally:
            self._thread.is_compared = before

    def notice_replays(self) -> None:
        real = torch.cuda.CUDAGraph.replay

        def launch(graph: Any, caller: Any) -> Any:
            described = self.describe(trace_files.GRAPH_REPLAY, [torch.device(GPU_TYPE)], {})
            return self.run(described, "replays of CUDA graphs", real, (graph,), {}, caller)

        @functools.wraps(real)
        def replay(graph: Any) -> Any:
            return uninterrupted(launch, graph, sys._getframe(1))

        hide_from_compiler(replay)
        torch.cuda.CUDAGraph.replay = replay

    def notice_cpp_kernels(self, codecache: Any) -> None:
        """Wrap the C++ kernels of each module that Inductor loads, be it new or from its cache."""
        real = codecache.PyCodeCache.load_by_key_path

        def load(*args: Any, **kwargs: Any) -> Any:
            module = real(*args, **kwargs)
            # Under `cpp_wrapper` the whole graph is one C++ function.
            whole = {"call": "cpp_wrapper"} if hasattr(module, "inductor_entry") else {}
            for variable, value in list(vars(module).items()):
                name = whole.get(variable, variable)
                if name.startswith("cpp_") and callable(value) and not hasattr(value, "is_recorded"):
                    setattr(module, variable, self._recorded(name, value))
            return module

        codecache.PyCodeCache.load_by_key_path = staticmethod(load)

    def _recorded(self, name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def launch(args: Any, caller: Any) -> Any:
            return self.run(self.describe(name, args, {}), GENERATED, kernel, args, {}, caller)

        def run(*args: Any) -> Any:
            return uninterrupted(launch, args, sys._getframe(1))

        vars(run)["is_recorded"] = True
        return run
