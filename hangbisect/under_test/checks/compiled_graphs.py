"""Compares a compiled graph's results with those of the same graph run op by op.

Wherever the graph outputs a value, such as one saved for the backward pass, the eager run continues from the
compiled value. So rounding errors do not pile up, and values that cannot be recomputed, such as a dropout's mask,
are known.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from typing import Any, Callable, NamedTuple

import torch
from torch.fx.node import map_aggregate, map_arg

from .reference.comparison import Judgement, spelled_value
from .reference.schema import schema_of
from .reference.tensors import DTYPE_NAMES, is_plain, tensors_in
from .reference.tolerance import differs, products_dtype, tolerance_of

Call = Callable[[Any, Any, Any], Any]  # runs a function on args and kwargs
_UNKNOWN = object()  # a value that cannot be computed without random numbers or a side effect
_HALVES = (torch.float16, torch.bfloat16)
_PURE_HIGHER_ORDER_OPS = ("flex_attention", "flex_attention_backward")
_HAS_AN_EFFECT = re.compile(r"_?(assert|print|sink_tokens|make_token|record_stream|functional_assert).*")
ALLOCATES = re.compile(r"(new_)?empty.*")
_PRODUCTS = re.compile(r"mm|conv|attention|rnn")
# Only the first result of these ops is defined. The rest are seeds, padded workspaces, or the order of a tie.
_HAS_BY_PRODUCTS = re.compile(r"(?!.*backward).*(attention|rnn|cudnn|miopen|ctc|embedding_bag|sort|topk|median).*")
# A value is perturbed by this fraction of its tolerance, which in half precision is one rounding.
_NUDGE = 1 / 16
_TIMES_THE_SPREAD = 4


class _Step(NamedTuple):
    node: Any
    function: Any  # None if it must not be run
    args: Any
    kwargs: Any
    last_uses: list[Any]  # the nodes whose values no later step needs


class _Doubt(NamedTuple):
    """A compiled value that is further from eager's than the tolerance."""

    got: Any
    want: Any
    tolerance: float


class EagerGraph:
    """An AOT forward or backward graph, as it was before Inductor rewrote it."""

    def __init__(self, module: Any) -> None:
        nodes = list(module.graph.nodes)
        self.inputs = [node for node in nodes if node.op == "placeholder"]
        self.outputs = list(nodes[-1].args[0])
        self.constants = {n: operator.attrgetter(n.target)(module) for n in nodes if n.op == "get_attr"}
        self.written: dict[int, Any] = {}  # by position of a mutated input, the node that gives its final value
        calls = [node for node in nodes if node.op == "call_function"]
        for node in calls:
            if node.target is torch.ops.aten.copy_.default and node.args[0] in self.inputs:
                self.written[self.inputs.index(node.args[0])] = node
        last_user = {used: node for node in calls for used in (node, *node.all_input_nodes)}
        self.steps = [
            _Step(n, _function_of(n), n.args, n.kwargs, [v for v in (n, *n.all_input_nodes) if last_user[v] is n])
            for n in calls
        ]
        self.undefined = set(filter(_is_a_by_product, calls))


def name_of(target: Any) -> str:
    return str(getattr(target, "__name__", "")).partition(".")[0]


def _function_of(node: Any) -> Any:
    """Return a function that computes the node's value with no side effect, or None."""
    target, aten = node.target, torch.ops.aten
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target if name_of(target) in _PURE_HIGHER_ORDER_OPS else None
    if not isinstance(target, torch._ops.OpOverload):  # such as arithmetic on sizes
        return target if getattr(target, "__module__", "") in ("_operator", "math", "builtins", "torch") else None
    if target is aten.copy_.default:
        return aten.copy.default
    if target in (aten.view.default, aten._unsafe_view.default):  # compiled values may have other strides
        return aten.reshape.default
    if ALLOCATES.fullmatch(name_of(target)):
        return lambda *args, **kwargs: target(*args, **kwargs).fill_(math.nan)  # NaNs are never compared
    is_torchs = target.namespace in ("aten", "prims", "mkldnn")
    is_pure = not (target._schema.is_mutable or _HAS_AN_EFFECT.fullmatch(name_of(target)) or _is_random(node))
    return target if is_torchs and is_pure else None


def _is_random(node: Any) -> bool:
    return draws_random_numbers(node.target, node.args, node.kwargs)


def draws_random_numbers(op: Any, args: Any, kwargs: Any) -> bool:
    name = name_of(op)
    if not isinstance(op, torch._ops.OpOverload):
        return "rng" in name
    if "attention" in name and op.namespace == "aten":
        return "backward" not in name and bool(schema_of(op).named(args, kwargs).get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in op.tags or bool(re.search("rand|rng|seed", name))


def _is_a_by_product(node: Any) -> bool:
    is_a_later_result = node.target is operator.getitem and node.args[1] != 0
    return is_a_later_result and bool(_HAS_BY_PRODUCTS.fullmatch(name_of(node.args[0].target)))


class GraphComparison:
    """Compares one call of a compiled graph with eager.

    Create it before the call, which may overwrite its inputs.
    """

    def __init__(self, graph: EagerGraph, inputs: list[Any], call: Call, *, reuses_inputs: bool) -> None:
        """Copy the inputs that the call may overwrite: with `reuses_inputs`, all but the parameters."""
        self._graph, self._call = graph, call
        self._got = {node: inputs[place] for place, node in graph.written.items()}
        self._given = dict(graph.constants)
        copies: dict[int, Any] = {}
        for place, (node, value) in enumerate(zip(graph.inputs, inputs)):
            is_at_risk = place in graph.written or (reuses_inputs and type(value) is torch.Tensor)
            self._given[node] = copy_of(value, copies) if is_at_risk else value
        self._tolerances: dict[Any, float] = {}
        self._doubts: dict[Any, _Doubt] = {}
        self.compared: set[Any] = set()
        self.left_out: set[str] = set()  # the ops that were not run, or that raised

    def judge(self, outputs: Any) -> Judgement:
        """Return whether the compiled results are right, wrong, or could not be checked."""
        handed_out = zip(self._graph.outputs, outputs)
        self._got.update({n: got for n, got in handed_out if isinstance(n, torch.fx.Node) and n not in self._got})
        self._run(self._compare)
        if self._doubts and (wrong := self._beyond_rounding()):
            return wrong
        return Judgement("right" if self.compared or not self.left_out else "unchecked")

    def _run(self, look: Callable[[Any, Any, Any], None], alter: Callable[[Any], Any] | None = None) -> None:
        """Run the graph op by op, with `alter` applied to each op's arguments.

        For each of the graph's outputs, call `look(node, compiled value, eager value)`.
        """
        values = dict(self._given)
        for step in self._graph.steps:
            value = self._value_of(step, values, alter)
            got = self._got.get(step.node)
            if isinstance(got, torch.Tensor):
                if value is not _UNKNOWN and step.node not in self._graph.undefined and is_plain(got):
                    look(step.node, got, value)
                value = _laid_out_like(value, got.detach())
            values[step.node] = value if got is None or isinstance(got, torch.Tensor) else got
            for node in step.last_uses:
                del values[node]

    def _value_of(self, step: _Step, values: dict[Any, Any], alter: Callable[[Any], Any] | None) -> Any:
        used: list[Any] = []
        map_arg((step.args, step.kwargs), used.append)
        if step.function is None:
            if step.node.meta.get("val") is not None:
                self.left_out.add("random ops" if _is_random(step.node) else name_of(step.node.target))
            return _UNKNOWN
        if any(values[node] is _UNKNOWN for node in used):
            return _UNKNOWN
        arguments = map_arg((step.args, step.kwargs), values.__getitem__)
        # A view is not altered: it computes nothing, and may reach beyond the tensor that it is given.
        if alter and not getattr(step.node.target, "is_view", False):
            try:
                return self._call(step.function, *map_aggregate(arguments, alter))
            except (RuntimeError, TypeError):  # such as an op that takes half precision only
                pass
        try:
            value = self._call(step.function, *arguments)
        except Exception:  # such as no memory
            self.left_out.add(name_of(step.node.target))
            return _UNKNOWN
        own = tolerance_for(name_of(step.node.target), tensors_in([value, list(arguments[0])]))
        self._tolerances[step.node] = max([own, *(self._tolerances.get(node, 0) for node in used)])
        return value

    def _compare(self, node: Any, got: Any, want: Any) -> None:
        self.compared.add(node)
        doubt = _Doubt(got, want, self._tolerances[node])
        if got.shape == want.shape and _is_off(got, doubt).any():
            self._doubts[node] = doubt

    def _beyond_rounding(self) -> Judgement | None:
        """Return a `wrong` judgement for the first value whose error rounding cannot explain, or None.

        Fused code keeps half-precision values in fp32, and adds in another order. So the graph is run again in
        fp32, and with every value perturbed one way and then the other, which also tips near ties in comparisons. A
        value is wrong if it is further off than those runs put it, and in more places.
        """
        spreads: dict[Any, Any] = dict.fromkeys(self._doubts, 0)
        moved = dict.fromkeys(self._doubts, 0)

        def note(node: Any, _: Any, other: Any) -> None:
            if doubt := self._doubts.get(node):
                distance = (_as_floats(other) - _as_floats(doubt.want)).abs().nan_to_num(math.inf, math.inf)
                spreads[node] = distance.clamp(min=spreads[node])
                moved[node] += int(_is_off(other, doubt).sum())

        for alter in (_widened, Nudges(+1), Nudges(-1)):
            self._run(note, alter)
        for node, doubt in self._doubts.items():
            distance = (_as_floats(doubt.got) - _as_floats(doubt.want)).abs()
            spread = spreads[node]
            room = _TIMES_THE_SPREAD * (spread + _typical(spread)) if torch.is_tensor(spread) else 0
            bad = _is_off(doubt.got, doubt) & ~(distance <= room)
            if int(bad.sum()) > moved[node]:
                return Judgement("wrong", _describe(node, doubt, bad))
        return None


def copy_of(tensor: Any, copies: dict[int, Any]) -> Any:
    """Return the same view of a copy of the tensor's storage. `copies` caches the copied storages by address."""
    storage = tensor.untyped_storage()
    if storage.data_ptr() not in copies:
        copies[storage.data_ptr()] = storage.clone()
    return tensor.new_empty(0).set_(
        copies[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _laid_out_like(want: Any, got: Any) -> Any:
    """Return the compiled value with eager's strides, on which a later op may rely."""
    is_other_layout = isinstance(want, torch.Tensor) and want.shape == got.shape and want.stride() != got.stride()
    return torch.empty_like(want, dtype=got.dtype).copy_(got) if is_other_layout else got


def tolerance_for(name: str, tensors: list[Any]) -> float:
    dtypes = [tensor.dtype for tensor in tensors if tensor.dtype in DTYPE_NAMES]
    if dtypes and _PRODUCTS.search(name):
        dtypes.append(products_dtype(dtypes[0], tensors[0].is_cpu, uses_cudnn="conv" in name))
    return tolerance_of(torch.float32, *dtypes)


def _as_floats(tensor: Any) -> Any:
    if tensor.dtype in (*_HALVES, torch.bool):
        return tensor.float()
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()


def _typical(values: Any) -> Any:
    """Return the root mean square of the values, treating huge mask values, NaNs and infinities as 0."""
    sizes = values.abs()
    return (
        sizes.where(sizes < math.sqrt(torch.finfo(sizes.dtype).max / max(1, sizes.numel())), 0)
        .square()
        .mean()
        .sqrt()
    )


def _is_off(values: Any, doubt: _Doubt) -> Any:
    """Return a mask of the values that are too far from eager's. Fused code may avoid eager's overflows."""
    if not (doubt.want.is_floating_point() or doubt.want.is_complex()):
        return values != doubt.want
    want = _as_floats(doubt.want)
    least_step = torch.finfo(doubt.want.dtype).tiny  # below which fused code keeps more digits
    return differs(_as_floats(values), want, _typical(want) + least_step, doubt.tolerance) & want.isfinite()


def _widened(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return argument.float() if argument.dtype in _HALVES else argument
    return torch.float32 if any(argument is half for half in _HALVES) else argument


class Nudges:
    """Perturbs each value at random by about one rounding.

    Whole numbers are kept, since they may be masks or indices.
    """

    def __init__(self, sign: int) -> None:
        self._sign = sign
        self._generator_on = functools.lru_cache(None)(lambda device: torch.Generator(device).manual_seed(0))

    def __call__(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor) or argument.dtype not in DTYPE_NAMES:
            return argument
        generator = self._generator_on(argument.device)
        signs = torch.empty_like(argument).bernoulli_(generator=generator).mul_(2).sub_(1)
        nudged = torch.addcmul(argument, argument, signs, value=self._sign * _NUDGE * tolerance_of(argument.dtype))
        return argument.where(argument == argument.round(), nudged)


def _describe(node: Any, doubt: _Doubt, bad: Any) -> str:
    element = int(bad.flatten().byte().argmax())
    gave, right = (spelled_value(values.flatten()[element]) for values in (doubt.got, doubt.want))
    lines = re.findall(r'File "(?:.*/)?(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    source = "{} ({}:{})".format(node.name, *lines[-1]) if lines else node.name
    return (
        f"element {element} of the compiled {source} is {gave}, where eager has {right}; "
        f"{int(bad.sum())} of {bad.numel()} values differ"
    )
