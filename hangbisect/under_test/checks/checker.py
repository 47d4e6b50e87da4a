"""`trace --check`: compares each new case with the reference, and watches every result for a NaN or an infinity."""

from __future__ import annotations

import math
import re
import threading
from collections import defaultdict
from typing import Any, Callable, NamedTuple

import torch as torch

from ..os import this_process
from .origins import ByStorage, Event, Origin, Origins, has_nan
from .own_warnings import quietly
from .reference.comparison import Judgement
from .reference.expectation import MOST_COPIED, ExpectedResult, expect
from .reference.schema import Named, OpSchema, schema_of
from .reference.tensors import FLOATS, extremes, is_finite, is_plain, passes_on, tensors_in

__tracebackhide__ = True  # so that pytest places an op's error in the program
# These launch no kernel, but the checker must see them: bad values from uninitialised memory are not a finding.
ALLOCATES = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_SCALER_LOOKS, _SCALER_UPDATES = "_amp_foreach_non_finite_check_and_unscale", "_amp_update_scale"
_COPIES = ("_to_copy", "to", "copy")
_LEAVES_GAPS = ("_cudnn_rnn_flatten_weight", "resize", "resize_as", "set")
# These ops write only a few values, so checking all of a large tensor would cost far more than they do.
_WRITES_A_FEW = re.compile(r"_?index_(put|copy|fill|add).*|scatter.*|put")
_LARGE = 2**20
_MOST_TENSORS_COPIED = 8  # on a repeated call, since an optimiser overwrites hundreds in every step
# A program may make a NaN and mask it in every step. After this many from one op and shape, the rest are assumed to
# have the same cause.
_MOST_JUDGED_IN_A_PLACE = 8
_MOST_PLACES = 4096
_backward_pass = getattr(torch._C, "_current_graph_task_id", lambda: -1)  # torch 1.13 cannot tell
_NO_REFERENCE = Judgement("undefined", "it made a NaN or an infinity from finite inputs; no reference tells why")
_FROM_A_MASK = Judgement("undefined", "it made a NaN from the -inf of a mask")


class _Finished(NamedTuple):
    """An op that has just run."""

    op: OpSchema
    a: Named
    result: Any
    overwritten: list[Any]  # the float inputs that it wrote over
    was_finite: bool  # whether those inputs were finite, as far as is known without a copy of them
    expectation: ExpectedResult | None
    judgement: Judgement | None
    where: Callable[[], Event]


class Checker:
    """Checks each op's results, and reports `value`, `harmless` and `reference` events. Any thread may call it."""

    def __init__(self, report: Callable[[Event], None]) -> None:
        self.report = report
        self.origins = Origins(report)
        self.unwritten: ByStorage[int] = ByStorage()  # how many values of an `empty` tensor no op has written yet
        self.judged: dict[Any, list[Judgement]] = defaultdict(list)
        self.postponed: dict[Any, set[Any]] = defaultdict(set)
        self.found_wrong = False
        self.lock = threading.Lock()
        # Another thread may hold the lock at a fork.
        this_process.after_fork_in_child(lambda: setattr(self, "lock", threading.Lock()))

    def run(
        self,
        func: Any,
        args: Any,
        kwargs: Named,
        first_time: bool,
        where: Callable[[], Event],
        launch: Callable[[], Any],
    ) -> Any:
        """Run the op by calling `launch`, check its result, and return it.

        `where` describes the call for an event.
        """
        if self.found_wrong:
            return launch()
        op = schema_of(func)
        if op.name in ALLOCATES:
            return self._note_unwritten(launch())
        if first_time or op.written or op.name in _COPIES or self.origins.open or self.postponed.get(func):
            return self._run_and_compare(op, args, kwargs, first_time, where, launch)
        # Most calls come this way, and cost one reduction.
        result = launch()
        if not (is_plain(result) and is_finite(result)):
            self._watch(_Finished(op, op.named(args, kwargs), result, [], True, None, None, where))
        return result

    def _run_and_compare(
        self,
        op: OpSchema,
        args: Any,
        kwargs: Named,
        first_time: bool,
        where: Callable[[], Event],
        launch: Callable[[], Any],
    ) -> Any:
        func, a = op.func, op.named(args, kwargs)
        overwritten = _floats([a[name] for name in op.written if name not in op.unread(a)]) if op.written else []
        size = sum(tensor.numel() for tensor in overwritten)
        compared = self._is_due(func, args, first_time)
        watched = compared or self._is_worth_watching(op, size)
        copied = watched and 0 < size <= MOST_COPIED and len(overwritten) <= _MOST_TENSORS_COPIED
        expectation = expect(func, args, kwargs) if compared or copied else None
        was_finite = not watched or bool(copied and expectation) or not _not_finite(overwritten)
        result = launch()
        judgement = quietly(expectation.judge, result) if expectation and compared else None
        if first_time:
            checked = judgement is not None and judgement.kind != "unchecked"
            self.report({"event": "reference", "op": str(func), "checked": checked})
        if judgement and judgement.kind == "wrong":
            self.report_wrong(judgement, where)
        elif op.name in (_SCALER_LOOKS, _SCALER_UPDATES):
            self._follow_scaler(op.name, bool(a["found_inf"].item()))
        elif watched:
            self._watch(_Finished(op, a, result, overwritten, was_finite, expectation, judgement, where))
        if op.written and self.unwritten.values:
            self._count_writes(_floats([a[name] for name in op.written]))
        return result

    def _is_due(self, func: Any, args: Any, first_time: bool) -> bool:
        """Return whether to compare this call with the reference: yes, the first time that its case is seen.

        If a NaN or an infinity was being tracked then, as in a step that GradScaler skips, compare once more when
        none is.
        """
        if first_time and self.origins.open:
            self.postponed[func].add(_shapes(args))
        elif not self.origins.open and self.postponed.get(func) and _shapes(args) in self.postponed[func]:
            self.postponed[func].discard(_shapes(args))
            return True
        return first_time

    def _is_worth_watching(self, op: OpSchema, overwritten: int) -> bool:
        if not self.origins.open:
            return overwritten < _LARGE or not _WRITES_A_FEW.fullmatch(op.name)
        with self.lock:
            return not self.origins.beyond_masking

    def _watch(self, call: _Finished) -> None:
        op, a = call.op, call.a
        results = [] if op.name in _LEAVES_GAPS else _floats(op.results(a, call.result))
        if op.name in _COPIES:
            _wait_for_copy(a, results)
        if not_finite := _not_finite(results):
            self._follow(call, not_finite, self._cause(call, not_finite))
        elif self.origins.open:
            with self.lock:
                used = _floats([op.inputs(a), [a[name] for name in op.written]])
                self.origins.absorb(op.name, used, gave_floats=bool(results))

    def _cause(self, call: _Finished, not_finite: list[Any]) -> Judgement | None:
        """Return why these results are not finite, or None if the inputs account for it."""
        gone = set(map(id, call.overwritten))
        before = call.expectation.before if call.expectation else call.a
        inputs = [value for value in call.op.inputs(before) if id(value) not in gone]
        if not call.was_finite or not all(map(is_plain, tensors_in(inputs))):
            return None
        if all(passes_on(inputs, tensor) for tensor in not_finite):
            return None
        judgement = call.judgement or self._judge(call, not_finite[0].shape)
        if judgement.kind == "wrong":
            return judgement
        if any(self.unwritten.get(tensor, 0) for tensor in _floats(call.op.inputs(call.a))):
            return None
        if judgement.kind in ("overflow", "undefined"):
            return judgement
        if all(map(is_finite, inputs)):
            return _NO_REFERENCE
        is_a_mask = not self.origins.open and not self.origins.is_skipping and not self.origins.of(_floats(inputs))
        return _FROM_A_MASK if is_a_mask and any(map(has_nan, not_finite)) else None

    def _judge(self, call: _Finished, shape: Any) -> Judgement:
        if len(self.judged) >= _MOST_PLACES:
            self.judged.clear()
        earlier = self.judged[call.op.func, shape]
        if len(earlier) >= _MOST_JUDGED_IN_A_PLACE:
            if earlier[-1].kind == "undefined":  # its message says whether the reference makes it too
                return earlier[-1]
            message = "it made a NaN or an infinity from finite inputs, as it had before"
            return Judgement(earlier[-1].kind, message, earlier[-1].fits)
        expectation = call.expectation if call.overwritten else expect(call.op.func, (), call.a)
        earlier.append(quietly(expectation.judge, call.result) if expectation else _NO_REFERENCE)
        return earlier[-1]

    def _follow(self, call: _Finished, not_finite: list[Any], cause: Judgement | None) -> None:
        if cause and cause.kind == "wrong":
            self.report_wrong(cause, call.where)
            return
        with self.lock:
            carriers = [t for t in _floats(call.op.inputs(call.a)) if self.origins.of([t]) and not is_finite(t)]
            origins = self.origins.of(carriers)
            if cause:
                # An `exp` that overflows is as good as exact: 1 / (1 + exp(x)) is 0 either way.
                exact = cause.kind == "undefined" or call.op.name == "exp"
                in_backward = _backward_pass() != -1
                origins = {Origin(_event(cause, call.where), exact, in_backward, cause is _FROM_A_MASK)}
            self.origins.spread(origins, call.op.name, carriers, not_finite)

    def watch_compiled(self, inputs: Any, results: Any, where: Callable[[], Event]) -> None:
        """Follow NaNs through compiled code, as if it were one op. An infinity, which may be a mask, passes."""
        if self.found_wrong:
            return
        not_finite, given = _not_finite(_floats(results)), _floats(inputs)
        with self.lock:
            if not not_finite:
                for origin in self.origins.of(given):
                    origin.exact = True  # whatever the code did with the values, it gave finite results
                self.origins.absorb("compiled", given, gave_floats=True)
                return
            carriers = [t for t in given if self.origins.of([t]) and not is_finite(t)]
            origins = self.origins.of(carriers)
            is_new = any(map(has_nan, not_finite)) and all(extremes(t)[1] < math.inf for t in given)
            if is_new and not carriers:
                origins = {Origin(_event(_NO_REFERENCE, where), True, _backward_pass() != -1)}
            self.origins.spread(origins, "compiled", carriers, not_finite)

    def report_wrong(self, judgement: Judgement, where: Callable[[], Event]) -> None:
        """Report a wrong result. Nothing is checked after it."""
        self.found_wrong = True
        self.origins.announce(_event(judgement, where))

    def _follow_scaler(self, name: str, found: bool) -> None:
        with self.lock:
            if name == _SCALER_UPDATES:
                self.origins.scaler_ends_step(skipped=found)
            elif found:
                self.origins.scaler_skips_step()

    def _note_unwritten(self, result: Any) -> Any:
        with self.lock:
            for tensor in _floats(result):
                self.unwritten.set(tensor, tensor.numel())
        return result

    def _count_writes(self, written: list[Any]) -> None:
        with self.lock:
            for tensor in written:
                if left := self.unwritten.get(tensor, 0):
                    self.unwritten.set(tensor, max(0, left - tensor.numel()))


def _event(cause: Judgement, where: Callable[[], Event]) -> Event:
    return {"event": "value", "kind": cause.kind, "words": cause.message, "fits": list(cause.fits), **where()}


def _shapes(args: Any) -> tuple[Any, ...]:
    return tuple(tensor.shape for tensor in _floats(args))


def _floats(value: Any) -> list[Any]:
    return [tensor for tensor in tensors_in(value) if tensor.dtype in FLOATS and is_plain(tensor)]


def _not_finite(tensors: list[Any]) -> list[Any]:
    """Return the tensors that hold a NaN or an infinity. Many finite ones cost only one wait for the device."""
    many_alike = len(tensors) > 3 and len({(tensor.device, tensor.dtype) for tensor in tensors}) == 1
    if many_alike and is_finite(torch.stack(torch._foreach_norm(tensors))):
        return []
    return [tensor for tensor in tensors if not is_finite(tensor)]


def _wait_for_copy(a: Named, results: list[Any]) -> None:
    """Wait for a copy from a GPU to the host, which may not have arrived yet."""
    source = a["src" if "src" in a else "self"]
    if results and source.is_cuda and not results[0].is_cuda:
        torch.cuda.current_stream(source.device).synchronize()
