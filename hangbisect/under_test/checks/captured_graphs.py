"""Compares a compiled function as a whole with the torch calls that torch.compile captured from it.

`compiled_graphs` starts from what Inductor is given, so it cannot see a fault in earlier passes, such as a
decomposition or a fused attention pattern. This module sees those, but only by the norm of a whole result's error.
"""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from .compiled_graphs import ALLOCATES, Call, Nudges, copy_of, draws_random_numbers, name_of, tolerance_for
from .reference.comparison import Judgement
from .reference.schema import schema_of
from .reference.tensors import DTYPE_NAMES, is_plain, tensors_in

_PURE_MODULES = re.compile(
    r"_operator|math|builtins|torch(\.functional|\.nn\.functional|\._C\._(nn|fft|linalg|special)|\._ops\.aten)?"
)
_METHODS_WITH_AN_EFFECT = re.compile(r"backward|register_\w+|re(quires|tain)_grad_?|record\w*|wait\w*|synchronize")
_ENTER, _EXIT = "_enter_autocast", "_exit_autocast"
# The modes that these change are restored afterwards.
_HARMLESS = (_ENTER, _EXIT, "_set_grad_enabled", "_log_api_usage_once", "_assert", "_check")
_MOST_BYTES_COPIED = 2**30
_SHARE_OF_THE_TOLERANCE = 1 / 4  # a norm of errors varies far less than a single one
_TIMES_THE_SPREAD = 4


class CannotRepeat(Exception):
    """Raised if running the graph again could have a side effect, or give other values. The message says why."""


class Modes(NamedTuple):
    """The grad mode and the autocast settings that a call ran under."""

    grad: bool
    autocasts: dict[str, Any]  # the autocast dtype, by device type


def current_modes() -> Modes:
    casting = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return Modes(torch.is_grad_enabled(), {kind: torch.get_autocast_dtype(kind) for kind in casting})


class CapturedGraph:
    """Dynamo's graph, as it was before any backend rewrote it."""

    def __init__(self, module: Any) -> None:
        nodes = list(module.graph.nodes)
        self.inputs = [node for node in nodes if node.op == "placeholder"]
        self.steps = [(node, node.target, node.args, node.kwargs) for node in nodes if node.op.startswith("call_")]
        self.outputs = list(nodes[-1].args[0])
        self.obstacle = next((_callee(node) for node in nodes if not _only_computes(node)), None)
        last_user = {used: node for node in nodes for used in node.all_input_nodes}
        self.last_uses = {
            node: [used for used in node.all_input_nodes if last_user[used] is node] for node in nodes
        }

    def run(self, inputs: list[Any]) -> list[Any]:
        values = dict(zip(self.inputs, inputs))
        autocasts = []
        try:
            for node, target, args, kwargs in self.steps:
                args, kwargs = map_arg((args, kwargs), values.__getitem__)
                if isinstance(target, str):
                    target, args = getattr(args[0], target), args[1:]
                values[node] = target(*args, **kwargs)
                if name_of(target) == _ENTER:
                    autocasts.append(values[node])
                elif name_of(target) == _EXIT:
                    autocasts.remove(args[0])
                for used in self.last_uses[node]:
                    del values[used]
        finally:
            for autocast in reversed(autocasts):
                autocast.__exit__(None, None, None)
        return list(map_arg(self.outputs, values.__getitem__))


def _callee(node: Any) -> str:
    return node.target if isinstance(node.target, str) else name_of(node.target)


def _only_computes(node: Any) -> bool:
    """Return whether the node is torch's own, and has no side effect other than through its ops."""
    if node.op == "call_method":
        return not _METHODS_WITH_AN_EFFECT.fullmatch(node.target)
    if node.op != "call_function":
        return node.op in ("placeholder", "output")
    name, module = _callee(node), getattr(node.target, "__module__", None) or ""
    is_public = not name.startswith(("_", "set_", "use_", "manual_seed")) or name.startswith("_foreach")
    return name in _HARMLESS or (is_public and bool(_PURE_MODULES.fullmatch(module)))


class _GuardedOps(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that runs each op through `call`, refuses side effects, and may perturb the results."""

    def __init__(self, call: Call, shared: set[int], nudge: Nudges | None) -> None:
        super().__init__()
        self._call, self._shared, self._nudge = call, shared, nudge
        self.tolerance = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if draws_random_numbers(func, args, kwargs):
            raise CannotRepeat("it draws random numbers")
        if func.namespace not in ("aten", "prim", "prims"):
            raise CannotRepeat(f"it calls {func}")
        schema = schema_of(func)
        written = tensors_in([schema.named(args, kwargs)[argument] for argument in schema.written])
        if any(_address(tensor) in self._shared for tensor in written):
            raise CannotRepeat("it changes a parameter")
        result = self._call(func, args, kwargs)
        made = [tensor for tensor in tensors_in(result) if tensor.dtype in DTYPE_NAMES]
        self.tolerance = max(self.tolerance, tolerance_for(name, made))
        if ALLOCATES.fullmatch(name):
            return result.fill_(math.nan if made else 0)  # NaNs are never compared
        if self._nudge:
            given = set(map(_address, tensors_in([args, list(kwargs.values())])))
            for tensor in made:
                if _address(tensor) not in given:
                    tensor.copy_(self._nudge(tensor))
        return result


def _address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


class FunctionComparison:
    """Compares one call of a compiled function with eager.

    Create it before the call, which may change its inputs.
    """

    def __init__(self, graph: CapturedGraph, inputs: tuple[Any, ...], call: Call, modes: Modes) -> None:
        if graph.obstacle:
            raise CannotRepeat(f"it uses {graph.obstacle}")
        tensors = {place: value for place, value in enumerate(inputs) if isinstance(value, torch.Tensor)}
        if not all(map(is_plain, tensors.values())):
            raise CannotRepeat("it takes a special kind of tensor")
        # Weights are too large to copy. A vector may be a running mean, which batch norm changes without declaring
        # it.
        self._copied = [place for place, t in tensors.items() if type(t) is not torch.nn.Parameter or t.ndim < 2]
        if sum(tensors[place].untyped_storage().nbytes() for place in self._copied) > _MOST_BYTES_COPIED:
            raise CannotRepeat("its inputs are too large to copy")
        self._graph, self._call = graph, call
        self._needs_grad = [place for place, tensor in tensors.items() if tensor.requires_grad]
        self._shared = {_address(t) for place, t in tensors.items() if place not in self._copied}
        self._given = self._with_copies([v.data if place in tensors else v for place, v in enumerate(inputs)])
        self._modes = modes

    def _with_copies(self, inputs: list[Any]) -> list[Any]:
        copies: dict[int, Any] = {}
        return [copy_of(value, copies) if place in self._copied else value for place, value in enumerate(inputs)]

    @contextlib.contextmanager
    def _as_in_the_call(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._modes.grad))
            for kind, dtype in self._modes.autocasts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            yield

    def judge_outputs(self, inputs: tuple[Any, ...], outputs: Any) -> Judgement:
        """Compare the call's outputs, and any changes to its inputs, with those of an eager run."""

        def named(given: Any, returned: Any) -> dict[str, Any]:
            results = {f"result {node}": value for node, value in zip(self._graph.outputs, returned)}
            return {**results, **{f"input {self._name(place)}": given[place] for place in self._copied}}

        def in_eager(given: list[Any]) -> dict[str, Any]:
            versions = {place: _version(given[place]) for place in self._copied}
            with self._as_in_the_call():
                returned = self._graph.run(given)
            changed = [place for place in versions if _version(given[place]) != versions[place]]
            stray_aliases.update(_aliases(inputs, outputs, changed) - _aliases(given, returned, changed))
            return named(given, returned)

        stray_aliases: set[tuple[int, int]] = set()
        judgement = self._judge(named(inputs, outputs), in_eager)
        for output, place in sorted(stray_aliases)[:1]:
            result = f"the compiled result {self._graph.outputs[output]}"
            return Judgement("wrong", f"{result} shares the memory of {self._name(place)}, which eager's does not")
        return judgement

    def judge_gradients(self, of_outputs: dict[int, Any], of_inputs: dict[int, Any]) -> Judgement:
        """Compare the inputs' gradients with eager's, given the outputs' gradients. Both are keyed by position."""

        def named(gradients: Any) -> dict[str, Any]:
            return {f"gradient of {self._name(place)}": value for place, value in zip(of_inputs, gradients)}

        def in_eager(given: list[Any]) -> dict[str, Any]:
            for place in self._needs_grad:
                given[place] = given[place].detach().requires_grad_()
            with self._as_in_the_call():
                outputs = self._graph.run(given)
            ends, starts = [outputs[place] for place in of_outputs], [given[place] for place in of_inputs]
            return named(torch.autograd.grad(ends, starts, list(of_outputs.values()), allow_unused=True))

        return self._judge(named(of_inputs.values()), in_eager)

    def _name(self, place: int) -> str:
        """Return an input's name without what Dynamo adds to it, as in `l_self_modules_fc_parameters_bias_`."""
        name = re.sub(r"^l_(self_)?|_$", "", self._graph.inputs[place].name)
        return re.sub(r"_?(modules|parameters|buffers)_", ".", name).lstrip(".")

    def _judge(self, got: dict[str, Any], in_eager: Callable[[list[Any]], dict[str, Any]]) -> Judgement:
        def run(nudge: Nudges | None) -> tuple[dict[str, Any], float]:
            given = self._with_copies(self._given)
            with _GuardedOps(self._call, self._shared, nudge) as ops:
                return in_eager(given), ops.tolerance

        want, tolerance = run(None)
        errors = {name: _distance(got[name], want[name]) for name in got if _are_alike(got[name], want[name])}
        sizes = {name: _distance(0, want[name]) for name in errors}
        room = {name: _SHARE_OF_THE_TOLERANCE * tolerance * sizes[name] for name in errors}
        # Cancellation, or a near tie in a comparison, may move a value far more than one rounding does.
        for sign in (+1, -1):
            if doubts := [name for name in errors if errors[name] > room[name]]:
                nudged, _ = run(Nudges(sign))
                for name in doubts:
                    room[name] += _TIMES_THE_SPREAD * _distance(nudged[name], want[name])
        for name, error in errors.items():
            if error > room[name]:
                return Judgement(
                    "wrong",
                    f"the compiled {name} differs from eager's by {error:.3g}, in a norm of {sizes[name]:.3g}",
                )
        return Judgement("right")


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _aliases(inputs: Any, outputs: Any, places: list[int]) -> set[tuple[int, int]]:
    """Return the positions (output, input) of each pair that shares memory, among the inputs in `places`."""
    pairs = ((n, place) for n, output in enumerate(outputs) if torch.is_tensor(output) for place in places)
    return {(n, place) for n, place in pairs if torch._C._is_alias_of(outputs[n], inputs[place])}


def _are_alike(got: Any, want: Any) -> bool:
    """Return whether both are float tensors of one shape.

    Integers are not compared, since a tie may fall either way.
    """
    are_floats = all(isinstance(value, torch.Tensor) and value.dtype in DTYPE_NAMES for value in (got, want))
    return are_floats and got.shape == want.shape


def _distance(got: Any, want: Any) -> float:
    """Return the norm of the difference where eager's value is finite. Fused code may avoid eager's overflows."""
    want = want if want.dtype is torch.float64 else want.float()
    difference = (got - want).where(want.isfinite(), 0)
    norm = torch.linalg.vector_norm(difference, dtype=torch.float64).item()
    return math.inf if math.isnan(norm) else float(norm)
