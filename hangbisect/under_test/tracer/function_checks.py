"""`--check` for a compiled function as a whole: compares its first calls, and their backward passes, with eager."""

from __future__ import annotations

import functools
import json
import sys
from typing import Any, Callable

import torch

from ..checks.captured_graphs import CannotRepeat, CapturedGraph, FunctionComparison, current_modes
from ..checks.checker import Checker
from ..checks.reference.comparison import Judgement
from ..common import trace_files
from ..workaround.compiled_code import name_of_compiled_function
from . import arguments
from .descriptions import fitted
from .kernels import describe_kernel
from .recorder import Recorder
from .region_checks import MOST_TENSORS_NAMED, unseen_by_the_program, with_a_deadline
from .signal_handlers import is_from_a_handler, uninterrupted
from .streams import gpu_among

_MOST_SHAPES = 4
# Another backend, such as TensorRT's, may use fewer digits on purpose.
_EXACT_BACKENDS = ("inductor", "aot_", "cudagraphs")


def compiled_and_compared(
    recorder: Recorder, checker: Checker, capture: Any, module: Any, compile_graph: Callable[[], Any]
) -> Any:
    """Compile the captured graph, and return a wrapper that calls the compiled code and checks its results."""
    function, backend = name_of_compiled_function(), str(getattr(capture.compiler_fn, "__name__", "unknown"))
    graph, compiled = CapturedGraph(module), compile_graph()
    if getattr(compiled, "__self__", compiled) is module:  # it runs in eager, where each op is checked
        return compiled
    if not backend.startswith(_EXACT_BACKENDS):
        recorder.note_unchecked(f"what the backend {backend} made of {function}")
        return compiled
    checks = _FunctionChecks(recorder, checker, function, graph)

    def run(*inputs: Any) -> Any:
        finish = uninterrupted(checks.begin, inputs, sys._getframe(1))
        outputs = compiled(*inputs)
        if finish:
            uninterrupted(finish, outputs)
        uninterrupted(checks.watch, inputs, outputs, sys._getframe(1))
        return outputs

    return run if isinstance(compiled, torch.nn.Module) else functools.update_wrapper(run, compiled)


class _FunctionChecks:
    def __init__(self, recorder: Recorder, checker: Checker, function: str, graph: CapturedGraph) -> None:
        self._recorder, self._checker, self._function, self._graph = recorder, checker, function, graph
        self._shapes: set[Any] = set()

    def begin(self, inputs: tuple[Any, ...], caller: Any) -> Callable[[Any], None] | None:
        """Return a function that judges this call's outputs, if it is the first call with these shapes."""
        if self._checker.found_wrong or len(self._shapes) >= _MOST_SHAPES:
            return None
        with torch._C.DisableTorchFunction():
            tensors = list(arguments.tensors_among(inputs))
            shapes, gpu = arguments.key(tensors), gpu_among(tensor.device for tensor in tensors)
            if shapes in self._shapes or (gpu and not self._recorder.may_wait_for(gpu)):
                return None
            self._shapes.add(shapes)
        call = json.loads(self._record(tensors, caller))
        # The comparison outlives this frame, and must not keep the program's variables alive.
        run_op = with_a_deadline(self._recorder, gpu, None)
        modes = current_modes()
        comparison = self._attempt(lambda: FunctionComparison(self._graph, inputs, run_op, modes))
        return comparison and functools.partial(self._finish, comparison, inputs, call, gpu)

    def _record(self, tensors: list[Any], caller: Any) -> bytes:
        with torch._C.DisableTorchFunction():
            described = describe_kernel(trace_files.COMPILED_FORWARD, tensors[:MOST_TENSORS_NAMED], {}, None)
        return fitted(described.text + self._recorder.place_of(caller))

    def _backward_of(self, call: dict[str, Any]) -> dict[str, Any]:
        region = {"function": self._function, **call.get("region", {}), "backward": True}
        return {**call, "op": trace_files.COMPILED_BACKWARD, "region": region}

    def watch(self, inputs: tuple[Any, ...], outputs: Any, caller: Any) -> None:
        """Look for a NaN in this call's outputs now, and in its gradients when they come."""
        with torch._C.DisableTorchFunction():
            tensors = list(arguments.tensors_among(inputs))
            gpu, node = gpu_among(tensor.device for tensor in tensors), _autograd_node(inputs, outputs)
        record = self._record(tensors, caller)

        def look(given: Any, results: Any, call: Callable[[], dict[str, Any]]) -> None:
            if not gpu or self._recorder.may_wait_for(gpu):
                self._attempt(lambda: self._checker.watch_compiled(given, results, lambda: {"call": call()}))

        def after_backward(from_node: Any, into_node: Any) -> None:
            uninterrupted(look, into_node, from_node, lambda: self._backward_of(json.loads(record)))

        look(inputs, outputs, lambda: json.loads(record))
        if node is not None:
            node.register_hook(torch._dynamo.disable(after_backward))

    def _finish(
        self, comparison: FunctionComparison, inputs: Any, call: dict[str, Any], gpu: Any, outputs: Any
    ) -> None:
        if self._is_right(lambda: comparison.judge_outputs(inputs, outputs), call):
            self._attempt(lambda: self._await_gradients(comparison, inputs, outputs, self._backward_of(call), gpu))

    def _await_gradients(
        self, comparison: FunctionComparison, inputs: Any, outputs: Any, call: dict[str, Any], gpu: Any
    ) -> None:
        """Hook the function's autograd node, so that its gradients are compared once they are computed."""
        node = _autograd_node(inputs, outputs)
        if node is None:
            return
        output_at = {t.output_nr: place for place, t in enumerate(outputs) if getattr(t, "grad_fn", None) is node}
        input_at = _inputs_by_edge(node, inputs)
        waiting = [comparison]

        def judge(from_node: Any, into_node: Any) -> Judgement:
            given = {number: gradient for number, gradient in enumerate(into_node) if gradient is not None}
            if given.keys() - output_at.keys():
                raise CannotRepeat("its gradients come through a view or a changed input")
            of_inputs = {place: from_node[edge] for edge, place in input_at.items() if from_node[edge] is not None}
            return waiting[0].judge_gradients({output_at[n]: given[n] for n in given}, of_inputs)

        def after_backward(from_node: Any, into_node: Any) -> None:
            if waiting and (not gpu or self._recorder.may_wait_for(gpu)):
                uninterrupted(self._is_right, lambda: judge(from_node, into_node), call)
            waiting.clear()

        node.register_hook(torch._dynamo.disable(after_backward))

    def _is_right(self, judge: Callable[[], Judgement], call: dict[str, Any]) -> bool:
        judgement = None if self._checker.found_wrong else self._attempt(judge)
        if judgement and judgement.kind == "wrong":
            self._checker.report_wrong(judgement, lambda: {"call": call})
        return bool(judgement and judgement.kind == "right")

    def _attempt(self, step: Callable[[], Any]) -> Any:
        """Return the result of calling `step`. If it raises, note what is left unchecked and return None."""
        try:
            with unseen_by_the_program():
                return step()
        except Exception as error:  # such as no memory
            if is_from_a_handler(error):
                raise
            why = error if isinstance(error, CannotRepeat) else f"its eager run raised {type(error).__name__}"
            self._recorder.note_unchecked(f"the compiled {self._function} as a whole ({why})")
            return None


def _autograd_node(inputs: Any, outputs: Any) -> Any:
    """Return the one node that a compiled call has added to the autograd graph, or None."""
    nodes = [getattr(output, "grad_fn", None) for output in outputs]
    older = [getattr(value, "grad_fn", None) for value in inputs]
    return next((n for n in nodes if type(n).__name__ == "CompiledFunctionBackward" and n not in older), None)


def _inputs_by_edge(node: Any, inputs: Any) -> dict[int, int]:
    """Return, for each of the node's edges, the position of the input that it leads to."""
    edges = node.next_functions
    leaves = {id(value): place for place, value in enumerate(inputs)}
    results = {(v.grad_fn, v.output_nr): place for place, v in enumerate(inputs) if getattr(v, "grad_fn", None)}
    places = [
        leaves.get(id(edge[0].variable)) if hasattr(edge[0], "variable") else results.get(edge) for edge in edges
    ]
    return {edge: place for edge, place in enumerate(places) if place is not None}
