"""Marks the calls of each graph that torch.compile makes, so that its ops can name the compiled function."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable

import torch

from ..common import trace_files
from ..workaround.compiled_code import name_of_compiled_function
from . import places
from .descriptions import opening
from .recorder import Recorder

if TYPE_CHECKING:
    from ..checks.checker import Checker


def notice_regions(recorder: Recorder, checker: Checker | None, output_graph: Any) -> None:
    """Wrap Dynamo's call of the backend, which no cache skips, so that each compiled graph is marked and listed."""
    begin, real = output_graph.OutputGraph.__init__, output_graph.OutputGraph.call_user_compiler

    @functools.wraps(begin)
    def begin_capture(*args: Any, **kwargs: Any) -> None:
        # The capture may fail before there is a graph, and turning torch.compile off is then a remedy.
        recorder.list_once(hash(trace_files.COMPILING), opening({"op": trace_files.COMPILING}) + b"}")
        begin(*args, **kwargs)

    @functools.wraps(real)
    def call_user_compiler(graph: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if graph.export:
            return real(graph, module, *args, **kwargs)
        function = name_of_compiled_function()
        # It is listed first, since the compiler itself may fail.
        record = opening({"op": trace_files.COMPILING, "region": {"function": function}}) + b"}"
        recorder.list_once(hash(function), record)
        compile_graph = functools.partial(real, graph, module, *args, **kwargs)
        if checker is None:
            return _marked(function, compile_graph())
        from .function_checks import compiled_and_compared

        return _marked(function, compiled_and_compared(recorder, checker, graph, module, compile_graph))

    output_graph.OutputGraph.__init__ = begin_capture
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
