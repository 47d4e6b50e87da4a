"""Choosing what to try, from the least harmful up, and keeping the fastest that works."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from hangbisect.codegen.kinds import kind_of
from hangbisect.model.case import Case, Change, Harm, changed, merged
from hangbisect.model.machine import Machine
from hangbisect.model.outcome import Outcome
from hangbisect.model.workaround import Workaround, harm_of
from hangbisect.ops.catalogue import choosing_case, family_of
from hangbisect.ops.definitions.aten import tensor_tables
from hangbisect.ops.families import ALIGNMENT, ATTENTION, Sizes
from hangbisect.remedies import piece_sizes
from hangbisect.remedies.methods import WIDER, Methods
from hangbisect.remedies.trials import Trials

T = TypeVar("T")

_MOST_SUGGESTIONS = 5
_MOST_PASSES_IN_A_FILE = 3
_MOST_PIECES = 1024
# A more harmful workaround has to be clearly faster: one timing is noisy.
_CLEARLY_FASTER, _NOISE_SECONDS = 0.7, 0.002


def find_workaround(
    start: Case,
    *,
    passed: Sequence[Case],
    cures: Sequence[Change],
    machine: Machine,
    probe: Callable[[Case], Outcome],
    attach: Callable[[bytes], str],
    remedies: Sequence[Change],
    may_hang: bool,
    failed: Sequence[Case] = (),
) -> Workaround | None:
    """A workaround under which `start` passed, with right values and gradients.

    Unless it `may_hang`, it tries only what the `cures` and the cases that `passed` suggest. A pass is not
    trusted for smaller sizes if one of those has `failed`.
    """
    hunt = _Hunt(start, Trials(machine, probe, attach), passed, failed)
    suggested = sorted(hunt.suggestions(cures), key=lambda workaround: harm_of(workaround))[:_MOST_SUGGESTIONS]
    found: list[Change] = []
    for suggestion in suggested:
        can_be_chosen = not found or harm_of(suggestion) < Harm.SLOWING_FLAG
        if can_be_chosen and (verified := hunt.verified(suggestion)):
            found.append(verified)
    for guess in hunt.guesses(remedies) if may_hang and not found else ():
        if guess and (verified := hunt.verified(guess)):
            found.append(verified)
        if any(harm_of(one) != Harm.SLOWING_FLAG for one in found) or (found and not hunt.may_improve):
            break
    best = _fastest(found, hunt.trials.seconds)
    return Workaround(kind_of(start).description(start), best) if best else None


def _fastest(found: Sequence[Change], seconds: dict[str, float]) -> Change | None:
    if not found:
        return None
    best, *others = sorted(found, key=lambda workaround: harm_of(workaround))
    for other in others:
        if harm_of(other) >= Harm.SLOWING_FLAG:
            continue
        if seconds[str(other)] + _NOISE_SECONDS < _CLEARLY_FASTER * seconds[str(best)]:
            best = other
    return best


class _Hunt:
    def __init__(self, start: Case, trials: Trials, passed: Sequence[Case], failed: Sequence[Case]) -> None:
        self.start, self.trials = start, trials
        # A case that needs its very inputs says nothing by its sizes.
        self.has_data = bool(start.files) or any("values" in tensor for tensor in tensor_tables(start))
        self.case = start if self.has_data else choosing_case(start)
        self.methods: Methods | None = None
        self.passes: list[Sizes] = []
        self.trusted: list[Sizes] = []
        if family := family_of(self.case):
            self.whole = family.sizes(self.case)
            if not self.has_data:
                self.passes = piece_sizes.sizes_like(self.case, family, [*map(choosing_case, passed)])
                failures = piece_sizes.sizes_like(self.case, family, [*map(choosing_case, failed), self.case])
                self.trusted = piece_sizes.largest_trusted(self.passes, failures)
            on_gpu = trials.machine.backend != "cpu"
            self.methods = Methods(self.case, family, self.trusted[:_MOST_PASSES_IN_A_FILE], on_gpu)

    @property
    def may_improve(self) -> bool:
        return self.trials.failures < piece_sizes.FEW_FAILURES

    def verified(self, workaround: Change) -> Change | None:
        return self.trials.verified(workaround, self.case if workaround.patches else self.start)

    def suggestions(self, cures: Sequence[Change]) -> Iterator[Change]:
        yield from filter(None, map(self._for_cure, cures))
        if not self.methods:
            return
        family = self.methods.family
        fixed = {axis: size for axis, size in self.whole.items() if axis not in family.cuttable}
        pieces = [sizes for sizes in self.trusted if piece_sizes.within(fixed, sizes)]
        # Of equals, the one that leaves whole the axes that it hurts most to cut.
        pieces.sort(key=lambda sizes: [sizes[axis] < self.whole[axis] for axis in family.cuttable])
        piece = min(pieces, key=lambda sizes: piece_sizes.piece_count(self.whole, sizes), default=None)
        if piece and piece_sizes.piece_count(self.whole, piece) <= _MOST_PIECES:
            yield self.methods.in_pieces(piece)
        yield from map(
            self.methods.padded, itertools.islice(piece_sizes.paddings(self.whole, family, self.passes), 1)
        )

    def _for_cure(self, cure: Change) -> Change | None:
        if self.methods:
            return self.methods.for_cure(cure)
        return None if cure.choices else cure

    def guesses(self, remedies: Sequence[Change]) -> Iterator[Change | None]:
        """Each is worked out, at the risk of a hang, only when those before it have not sufficed."""
        methods = self.methods
        if methods and methods.family.ops[0] == "batch_norm.default" and methods.on_gpu:
            yield methods.native_batch_norm()
        yield self._least_flags(remedies)
        if not methods:
            return
        if not self.has_data:
            if any(max(tensor.get("gaps", [1]), default=1) > 1 for tensor in tensor_tables(self.case)):
                yield methods.laid_out("contiguous")
            yield self._in_pieces(methods)
        yield from self._at_any_size(methods)
        if methods.on_gpu and self.case.op != "memcpy":
            yield methods.on_cpu()

    def _at_any_size(self, methods: Methods) -> Iterator[Change | None]:
        """Other kernels altogether are the likeliest to pass, so they come first where they are fast."""
        if methods.family.ops == ATTENTION:
            backends = ("efficient", "math") if methods.on_gpu else ("math",)
            yield from (methods.with_backend(name) for name in backends if name != self.case.choices["backend"])
        elif any("softmax" in op or "_norm" in op for op in methods.family.ops):
            yield methods.from_simpler_ops()
            yield self._least_copies(methods)
        else:
            yield self._least_copies(methods)
            if self.case.op == "aten" and not methods.family.gemm_axes and not self.has_data:
                yield methods.from_simpler_ops()

    def _least_flags(self, remedies: Sequence[Change]) -> Change | None:
        group: dict[tuple[str, ...], Change] = {}
        for remedy in sorted(remedies, key=harm_of):
            if not remedy.choices and changed(self.start, remedy) != self.start:
                group.setdefault((*remedy.env, *remedy.switches), remedy)  # one value for each
        cure = _least([*group.values()], lambda some: self.trials.outcome(changed(self.start, merged(some))).passed)
        return self._for_cure(merged(cure)) if cure else None

    def _in_pieces(self, methods: Methods) -> Change | None:
        if self.case.op == "aten" and not self._can_be_cut(methods):
            return None
        failures = self.trials.failures
        piece = piece_sizes.grown_piece(self.case, methods.family, self.trials)
        only_passed = self.case is not self.start and self.trials.failures == failures
        if only_passed and self.trials.outcome(self.case).passed:
            return None  # the fault needs what the stand-in lacks, such as a mask, so its passes say nothing
        return methods.in_pieces(piece) if piece else None

    def _can_be_cut(self, methods: Methods) -> bool:
        """Only torch knows that of an aten op, and a tiny case asks it at no risk."""
        family = methods.family
        tiny = piece_sizes.smallest_piece(self.case, family)
        halves = tiny | {axis: -(-tiny[axis] // 2) for axis in family.cuttable}
        case = family.resized(self.case, tiny)
        if halves == tiny or not self.trials.outcome(case).passed:
            return True
        return bool(self.trials.verified(Methods(case, family, (), methods.on_gpu).in_pieces(halves), case))

    def _least_copies(self, methods: Methods) -> Change | None:
        """A wider dtype, padding and a plain layout, tried all at once."""
        group = [methods.in_dtype(WIDER[self.case.choices["dtype"]])]
        odd = {axis: ALIGNMENT for axis in methods.family.gemm_axes if self.whole[axis] % ALIGNMENT}
        if odd and not self.has_data:
            # If some aligned size has passed, the dtype is less likely to be at fault.
            aligned_passed = any(outcome.passed for outcome in self.trials.outcomes.values())
            group.insert(0 if aligned_passed else 1, methods.padded(odd))
        strided = any("order" in tensor for tensor in tensor_tables(self.case))
        if not self.has_data and (strided or self.case.choices.get("layout", "contiguous") != "contiguous"):
            group.append(methods.laid_out("contiguous"))
        least = _least([*filter(None, group)], lambda some: bool(self.verified(merged(some))))
        return merged(least) if least else None


def _least(group: list[T], works: Callable[[list[T]], bool]) -> list[T] | None:
    """Few of the group that work, or None. The likeliest come first.

    Members are taken out from the end, which fails only when a needed one goes. So a lone cure costs one failure,
    or none if it is the first.
    """
    if not group or not works(group):
        return None
    needed: list[T] = []
    rest = list(group)
    while len(rest) > 1:
        member = rest.pop()
        if not works(rest + needed):
            needed.insert(0, member)
            if works(needed):
                return needed
    return rest + needed
