"""Checks whether an op's result is right. Call `expect` before the op, and `judge` after it."""

import itertools
from typing import Any, Iterator, List, Optional

import torch

from .comparison import ExcerptComparison, Judgement
from .excerpts import Excerpt, excerpts_of
from .formulas import formula_of
from .optimizer_formulas import FUSED_STEP
from .schema import Named, OpSchema, any_of, has_tag, schema_of
from .tensors import is_finite, is_plain, storage_of, tensors_in, with_tensors

MOST_COPIED = 2**26  # the most values to copy before an op overwrites them. Beyond it, only slices are kept
_MOST_RESULTS = 4
_NO_REFERENCE = any_of(r""".*empty.* .*resize.* set as_strided.* view_copy _amp_.* .*flatten_weight nextafter
    nan_to_num .*pin_memory from_file _?print.* _assert.* _cufft.* .*fractional.* _nested.* .*quantize.*
    .*(bag|ctc_loss|rnn).*_backward""")
_KINDS = ("wrong", "overflow", "undefined", "right", "unchecked")


def _spread_over(places: List[int]) -> List[int]:
    """Return an even sample of the list: its first item, its last, and a few between."""
    return [places[(len(places) - 1) * n // (_MOST_RESULTS - 1)] for n in range(_MOST_RESULTS)]


class ExpectedResult:
    """Holds what an op was given, with a copy of whatever it will overwrite, so that its result can be judged."""

    def __init__(self, op: OpSchema, a: Named) -> None:
        self.op, self.given, self.before = op, a, a
        self.kept: Optional[List[Excerpt]] = None
        places = [t.device for t in tensors_in(list(a.values()))] + [torch.device(a.get("device") or "cpu")]
        self.gpus = {place for place in places if place.type != "cpu"}
        written = tensors_in([a[name] for name in op.written])
        storages = {storage_of(t)._cdata for t in written}
        at_risk = {id(t): t for t in tensors_in(op.inputs(a)) if storages and storage_of(t)._cdata in storages}
        if sum(t.numel() for t in at_risk.values()) <= MOST_COPIED:
            copies = {key: t.detach().clone() for key, t in at_risk.items()}
            self.before = {name: with_tensors(value, lambda t: copies.get(id(t), t)) for name, value in a.items()}
        else:
            self.kept = [
                excerpt._replace(
                    inputs={k: with_tensors(v, lambda t: t.to("cpu", copy=True)) for k, v in excerpt.inputs.items()}
                )
                for excerpt in self._excerpts(written, None)
            ]

    def _excerpts(self, results: List[Any], not_finite: Optional[int]) -> Iterator[Excerpt]:
        places = [n for n, result in enumerate(results) if result is not None and result.numel()]
        lists = [value for value in self.given.values() if isinstance(value, (list, tuple))]
        count = len(lists[0]) if FUSED_STEP(self.op.name) or self.op.name.startswith("_foreach_") else 0
        # An op on lists of tensors has a list of results for each list that it writes.
        alike = itertools.groupby(places, lambda place: place // count if count else 0)
        sample = {place for _, group in alike for place in _spread_over(list(group))}
        for place in sorted(sample if not_finite is None else {*sample, not_finite}):
            a, index, got = dict(self.before), place, results[place]
            a.update({name: with_tensors(a[name], lambda t: t.new_empty(0)) for name in self.op.outs})
            if count:
                index, n = divmod(place, count)
                a = {
                    name: value[n : n + 1] if isinstance(value, (list, tuple)) else value
                    for name, value in a.items()
                }
            formula = formula_of(self.op, a, index, got, not self.gpus)
            seen = got.view(a["input"].shape) if formula.result == "bg-" else got
            yield from excerpts_of(formula, a, place, seen, finite=place != not_finite)

    def _judgements(self, result: Any) -> Iterator[Judgement]:
        for gpu in self.gpus:  # a copy to the host may still be on its way
            if gpu.type == "cuda":
                torch.cuda.current_stream(gpu).synchronize()
        results = self.op.results(self.given, result)
        not_finite = next((n for n, t in enumerate(results) if not is_finite(t)), None)
        if any(t is not None for t in results) and not any(t.numel() for t in tensors_in(results)):
            yield Judgement("right")
        for excerpt in self._excerpts(results, not_finite) if self.kept is None else self.kept:
            got = results[excerpt.place].detach().view(excerpt.shape)[excerpt.window]
            try:
                yield ExcerptComparison(self.op, excerpt, got, not self.gpus).judge()
            except Exception as error:  # such as an op that the CPU lacks
                yield Judgement("unchecked", f"the reference raised {type(error).__name__}: {error}"[:200])

    def judge(self, result: Any) -> Judgement:
        """Compare slices of the result with the reference, and return the worst judgement."""
        found = []
        try:
            for judgement in self._judgements(result):
                found.append(judgement)
                if judgement.kind == "wrong":
                    break
        except Exception as error:
            found.append(Judgement("unchecked", f"it could not be cut: {type(error).__name__}: {error}"[:200]))
        nothing = Judgement("unchecked", "it gives no tensor, or one too large that cannot be cut")
        return min([*found, nothing], key=lambda judgement: _KINDS.index(judgement.kind))


def expect(func: Any, args: Any, kwargs: Named) -> Optional[ExpectedResult]:
    """Return an object that will judge the op's result, or None if the op has no reference.

    Call it before the op runs.
    """
    op = schema_of(func)
    a = op.named(args, kwargs)
    chance = next((a[name] for name in ("dropout_p", "dropout") if name in a), 1) and a.get("train") is not False
    random = has_tag(op, "nondeterministic_seeded") and chance and "backward" not in op.name
    if "::" in op.name or random or a.get("dropout_p") or _NO_REFERENCE(op.name) or has_tag(op, "inplace_view"):
        return None
    if not all(is_plain(t) and not (t.is_conj() or t.is_neg()) for t in tensors_in(list(a.values()))):
        return None
    try:
        return ExpectedResult(op, a)
    except Exception:  # such as no memory for a copy. Invalid arguments are left for the op itself to refuse
        return None
