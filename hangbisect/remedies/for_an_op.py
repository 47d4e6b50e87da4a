"""The workarounds to try on one op's case, in groups, from the least harmful up."""

import itertools
from collections.abc import Iterator, Sequence

from hangbisect.model.case import Case, Change, Harm, changed
from hangbisect.model.workaround import harm_of
from hangbisect.ops.catalogue import choosing_case, family_of
from hangbisect.ops.definitions.aten import tensor_tables
from hangbisect.ops.families import ALIGNMENT, ATTENTION, Sizes
from hangbisect.remedies import piece_sizes
from hangbisect.remedies.methods import WIDER, Methods
from hangbisect.search.cures import one_value_each
from hangbisect.search.evidence import Answer
from hangbisect.search.trials import Group
from hangbisect.search.workarounds import WorkaroundSearch

_MOST_SUGGESTIONS = 5
_MOST_PASSES_IN_A_FILE = 3
_MOST_PIECES = 1024


def suggested_by_a_search(start: Case, on_gpu: bool, search: WorkaroundSearch) -> list[Group]:
    """Return the workarounds that the search's own cures and passes suggest, so that none should fail."""
    family = family_of(start)
    # A backend's own kernel is worked around in the public op that picks it, which this search has not run.
    if family is None or (choosing_case(start) != start and not _has_data(start)):
        return [[cure] for cure in sorted(search.cures, key=harm_of) if not cure.choices][:_MOST_SUGGESTIONS]
    passing, failing = (
        [] if _has_data(start) else piece_sizes.sizes_like(start, family, search.sizes_that(answer))
        for answer in (Answer.PASSES, Answer.FAILS)
    )
    trusted, whole = piece_sizes.largest_trusted(passing, failing), family.sizes(start)
    methods = Methods(start, family, trusted[:_MOST_PASSES_IN_A_FILE], on_gpu)
    found = list(map(methods.for_cure, search.cures))
    piece = piece_sizes.best_piece(whole, family, trusted)
    if piece and piece_sizes.piece_count(whole, piece) <= _MOST_PIECES:
        found.append(methods.in_pieces(piece))
    found += map(methods.padded, itertools.islice(piece_sizes.paddings(whole, family, passing), 1))
    return [[change] for change in sorted(filter(None, found), key=harm_of)[:_MOST_SUGGESTIONS]]


def case_to_work_on(replay: Case) -> Case:
    """Return the case in which a workaround for this replay must act: that of the op that picks its kernel."""
    return replay if _has_data(replay) else choosing_case(replay)


def for_a_replay(
    start: Case, settings: Sequence[Change], on_gpu: bool, search: WorkaroundSearch, *, is_wrong: bool = False
) -> Iterator[Group]:
    """Yield the groups to try on a replay that fails. `settings` are the flags and switches that may cure it.

    `is_wrong` says that it gives wrong values, and neither hangs nor raises.
    """
    family = family_of(start)
    methods = family and Methods(start, family, (), on_gpu)
    if methods and methods.family.ops[0] == "batch_norm.default" and on_gpu:
        yield _group(methods.native_batch_norm())
    if methods and is_wrong and not _has_data(start) and any("order" in tensor for tensor in tensor_tables(start)):
        yield _group(methods.laid_out("contiguous"))  # a kernel that misreads strides is the usual cause
    applicable = [change for change in settings if not change.choices and changed(start, change) != start]
    yield one_value_each(sorted(applicable, key=harm_of))
    if not methods:
        return
    if not _has_data(start):
        if any(max(tensor.get("gaps", [1]), default=1) > 1 for tensor in tensor_tables(start)):
            yield _group(methods.laid_out("contiguous"))
        if _can_be_cut(methods, search) and (
            piece := piece_sizes.grown_piece(start, methods.family, on_gpu, search)
        ):
            yield _group(methods.in_pieces(piece))
    # If some aligned size has passed, the dtype is less likely to be at fault than the alignment.
    copies = _on_copies(methods, padding_first=bool(search.sizes_that(Answer.PASSES)))
    # Different kernels altogether are the likeliest to pass, so they come first where they are fast.
    if methods.family.ops == ATTENTION:
        yield from ([change] for change in _other_kernels(methods))
    elif any("softmax" in op or "_norm" in op for op in methods.family.ops):
        yield from (_other_kernels(methods), copies)
    else:
        yield from (copies, _other_kernels(methods))
    yield _on_the_cpu(methods)


def without_a_replay(case: Case, on_gpu: bool) -> Group:
    """Return every workaround for an op of which only this one call is known, to be tried on the program."""
    case = choosing_case(case)
    family = family_of(case)
    if family is None:
        return []
    methods = Methods(case, family, (), on_gpu)
    piece = piece_sizes.guessed_piece(family.sizes(case), family)
    pieces = _group(methods.in_pieces(piece) if piece else None)
    copies = _on_copies(methods, padding_first=True)
    kernels = [change for change in _other_kernels(methods) if harm_of(change) >= Harm.SIMPLER_OPS]
    return sorted([*pieces, *copies, *kernels, *_on_the_cpu(methods)], key=harm_of)


def _has_data(case: Case) -> bool:
    """Return whether the case runs on the program's saved inputs, so that its sizes say nothing of the fault."""
    return bool(case.files) or any("values" in tensor for tensor in tensor_tables(case))


def _group(*changes: Change | None) -> Group:
    return [change for change in changes if change]


def _can_be_cut(methods: Methods, search: WorkaroundSearch) -> bool:
    """Return whether the op can run in pieces.

    For an aten op only torch knows, so a tiny, harmless case is tried.
    """
    family = methods.family
    tiny = piece_sizes.smallest_piece(methods.case, family)
    halves: Sizes = tiny | {axis: -(-tiny[axis] // 2) for axis in family.cuttable}
    case = family.resized(methods.case, tiny)
    if not family.is_guessed or halves == tiny or not search.passes(case):
        return True
    return search.passes(case, Methods(case, family, (), methods.on_gpu).in_pieces(halves))


def _on_copies(methods: Methods, *, padding_first: bool) -> Group:
    """Return the workarounds that run the op on wider, padded or contiguous copies, if they change anything."""
    case, family = methods.case, methods.family
    wider = methods.in_dtype(WIDER[case.choices["dtype"]])
    if _has_data(case):
        return _group(wider)
    odd = {axis: ALIGNMENT for axis in family.gemm_axes if family.sizes(case)[axis] % ALIGNMENT}
    padded = methods.padded(odd) if odd else None
    is_strided = any("order" in tensor for tensor in tensor_tables(case))
    has_a_layout = is_strided or case.choices.get("layout", "contiguous") != "contiguous"
    contiguous = methods.laid_out("contiguous") if has_a_layout else None
    return _group(padded, wider, contiguous) if padding_first else _group(wider, padded, contiguous)


def _other_kernels(methods: Methods) -> Group:
    case, family = methods.case, methods.family
    if family.ops == ATTENTION:
        backends = ("efficient", "math") if methods.on_gpu else ("math",)
        return _group(*(methods.with_backend(name) for name in backends if name != case.choices["backend"]))
    is_made_of_others = any("softmax" in op or "_norm" in op for op in family.ops)
    may_be = family.is_guessed and not family.gemm_axes and not _has_data(case)
    return _group(methods.from_simpler_ops() if is_made_of_others or may_be else None)


def _on_the_cpu(methods: Methods) -> Group:
    return _group(methods.on_cpu() if methods.on_gpu and methods.family.can_move_to_cpu else None)
