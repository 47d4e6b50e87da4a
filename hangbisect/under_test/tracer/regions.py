"""Marking the calls of each graph that torch.compile makes, so that the ops and kernels in it name its function."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from ..common import trace_files
from ..workaround.compiled_code import name_of_compiled_function
from . import places
from .descriptions import opening
from .recorder import Recorder


def notice_regions(recorder: Recorder, output_graph: Any) -> None:
    """Wrap the call of the backend, which no cache skips."""
    real = output_graph.OutputGraph.call_user_compiler

    @functools.wraps(real)
    def call_user_compiler(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if graph.export:
            return real(graph, *args, **kwargs)
        function = name_of_compiled_function()
        # It is listed first, since the compiler itself may fail.
        record = opening({"op": trace_files.COMPILING, "region": {"function": function}}) + b"}"
        recorder.list_once(hash(function), record)
        return _marked(function, real(graph, *args, **kwargs))

    output_graph.OutputGraph.call_user_compiler = call_user_compiler


def _marked(function: str, compiled: Callable[..., Any]) -> Callable[..., Any]:
    def run_region(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            size = sum(value.numel() for value in args if type(value) is torch.Tensor)
        region = function, size  # noqa: F841 (`places` reads it from this frame)
        return compiled(*args, **kwargs)

    places.REGION_CODES.add(run_region.__code__)
    # torch looks for attributes on what a backend returns.
    return run_region if isinstance(compiled, torch.nn.Module) else functools.update_wrapper(run_region, compiled)
