"""`--check` for compiled code: each graph that Inductor is given is kept, and some of its calls are compared."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import sys
from typing import Any, Callable, Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..checks.checker import Checker
from ..checks.compiled_graphs import Call, EagerGraph, GraphComparison
from ..checks.own_warnings import no_warnings
from ..checks.reference.comparison import Judgement
from ..common import trace_files
from . import arguments
from .descriptions import Description, fitted, opening
from .kernels import Kernels, describe_kernel
from .recorder import Recorder
from .signal_handlers import is_from_a_handler, uninterrupted
from .streams import gpu_among

# With dynamic shapes every call may have new ones.
_MOST_SHAPES = 16
_MOST_OPS_NAMED = 3
MOST_TENSORS_NAMED = 6
_IN_EAGER = "the eager run that --check compares with"


def compare_inductors_graphs(kernels: Kernels, checker: Checker, compile_fx: Any) -> None:
    """Wrap the two functions through which Inductor receives graphs. A torch without them is left alone."""
    if not hasattr(compile_fx, "compile_fx_forward"):
        return
    # A hit in AOTAutograd's cache would skip them. Inductor's own cache comes later, and still saves the compiling.
    for name in ("enable_autograd_cache", "enable_remote_autograd_cache"):
        torch._functorch.config._config[name].env_value_force = False

    def keeping_the_graph(real: Callable[..., Any], op: str) -> Callable[..., Any]:
        @functools.wraps(real)
        def compile_graph(module: Any, *args: Any, **kwargs: Any) -> Any:
            graph = EagerGraph(module)
            compiled = real(module, *args, **kwargs)
            if getattr(compiled, "current_callable", None):
                compiled.current_callable = _ComparedGraph(kernels, checker, op, graph, compiled.current_callable)
            return compiled

        return compile_graph

    compile_fx.compile_fx_forward = keeping_the_graph(compile_fx.compile_fx_forward, trace_files.COMPILED_FORWARD)
    compile_fx.compile_fx_backward = keeping_the_graph(
        compile_fx.compile_fx_backward, trace_files.COMPILED_BACKWARD
    )


@contextlib.contextmanager
def unseen_by_the_program() -> Iterator[None]:
    without_hooks = torch._C.DisableTorchFunction()
    with _disable_current_modes(), without_hooks, torch._C._DisableAutocast(), torch.no_grad(), no_warnings():
        yield


def with_a_deadline(recorder: Recorder, gpu: Any, caller: Any) -> Call:
    """Return a function that runs the eager ops of a comparison. They may hang too, so each is recorded."""
    in_eager = Description(_IN_EAGER, opening({"op": _IN_EAGER}), gpu, None)
    return lambda function, args, kwargs: recorder.run(in_eager, function, function, args, kwargs, caller, None)


class _ComparedGraph:
    """Wraps a graph's compiled code: calls it once per call, and compares some of the results with eager."""

    def __init__(self, kernels: Kernels, checker: Checker, op: str, graph: EagerGraph, compiled: Any) -> None:
        self._kernels, self._recorder, self._checker = kernels, kernels.recorder, checker
        self._op, self._graph, self._compiled = op, graph, compiled
        self._calls = 0
        self._shapes: set[Any] = set()

    def __call__(self, inputs: list[Any]) -> Any:
        self._calls += 1
        finish = uninterrupted(self._begin, inputs, sys._getframe(1))
        with self._kernels.being_compared() if finish or self._shapes else contextlib.nullcontext():
            outputs = self._compiled(inputs)
        if finish:
            uninterrupted(finish, outputs)
        return outputs

    def _begin(self, inputs: list[Any], caller: Any) -> Callable[[Any], None] | None:
        """Return a function that judges this call's outputs, or None if the call is not to be compared.

        The first call with each set of shapes is compared, and calls 2, 4, 8 and so on: a CUDA graph is replayed
        only from the second, and some faults need the data of a later step.
        """
        shapes = arguments.key(value for value in inputs if isinstance(value, torch.Tensor))
        is_new = shapes not in self._shapes and len(self._shapes) < _MOST_SHAPES
        if self._checker.found_wrong or not (is_new or math.log2(self._calls).is_integer()):
            return None
        tensors = list(arguments.tensors_among(inputs))
        described = describe_kernel(self._op, tensors[:MOST_TENSORS_NAMED], {}, None)
        gpu = gpu_among(tensor.device for tensor in tensors)
        if gpu and not self._recorder.may_wait_for(gpu):
            return None
        if is_new:
            self._shapes.add(shapes)
        call = with_a_deadline(self._recorder, gpu, caller)
        record = fitted(described.text + self._recorder.place_of(caller))
        is_backward = self._op == trace_files.COMPILED_BACKWARD
        try:
            with unseen_by_the_program():
                comparison = GraphComparison(self._graph, inputs, call, reuses_inputs=is_backward)
        except RuntimeError:  # such as no memory for the copies
            return lambda _: self._report(Judgement("unchecked"), set(), record, is_new)
        return functools.partial(self._finish, comparison, record, is_new)

    def _finish(self, comparison: GraphComparison, record: bytes, is_new: bool, outputs: Any) -> None:
        try:
            with unseen_by_the_program():
                judgement = comparison.judge(outputs)
        except Exception as error:  # such as no memory
            if is_from_a_handler(error):
                raise
            judgement = Judgement("unchecked")
        self._report(judgement, comparison.left_out, record, is_new)

    def _report(self, judgement: Judgement, left_out: set[str], record: bytes, is_new: bool) -> None:
        call = json.loads(record)
        what = f"the {self._op} of {call['region']['function']}" if "region" in call else f"a {self._op}"
        if is_new:
            self._checker.report({"event": "reference", "op": self._op, "checked": judgement.kind != "unchecked"})
        if judgement.kind == "wrong":
            self._checker.report_wrong(judgement, lambda: {"call": call})
        elif judgement.kind == "unchecked":
            self._recorder.note_unchecked(what)
        elif left_out:
            self._recorder.note_unchecked(
                f"the results of {', '.join(sorted(left_out)[:_MOST_OPS_NAMED])} in {what}"
            )
