"""The remedies that turn off one of torch's fast paths, for the calls that a program was seen to make."""

import re
from collections.abc import Iterable

from hangbisect.model import switches
from hangbisect.model.call import Call, tensors_in
from hangbisect.model.case import Change, Harm, Hook, Patch
from hangbisect.model.machine import Backend
from hangbisect.model.outcome import Verdict
from hangbisect.under_test.common.trace_files import GRAPH_REPLAY


def _optimizers_without(kernels: str) -> Change:
    hook = Hook((), f"hold_{kernels}_optimizers_off()")
    patch = Patch(f"{kernels} optimizers", f"with {kernels} optimizers off", Harm.BACKEND, (hook,))
    return Change({}, {}, patches=(patch,))


def _off(*names: str) -> Change:
    return Change({}, {}, dict.fromkeys(names, False))


_UNGRAPHED = Patch(
    "graphed callables",
    "with no CUDA graphs from make_graphed_callables",
    Harm.BACKEND,
    (Hook((), "leave_callables_ungraphed()"),),
)
# The ops that only one fast path calls, each with the remedy that keeps torch from calling it.
_AVOIDED_BY = (
    (re.compile(r"aten\._fused_(?:adam|sgd|adagrad)"), _optimizers_without("fused")),
    (re.compile("cudnn_attention"), _off("cudnn_sdp")),
    (re.compile("flash_attention"), _off("flash_sdp")),
    (re.compile("efficient_attention"), _off("mem_efficient_sdp")),
    (re.compile(switches.BY_NAME["mha_fastpath"].bears_on), _off("mha_fastpath")),
    (re.compile(r"aten\._?(?:cudnn|miopen)_"), _off("cudnn.enabled")),
    (re.compile(r"aten\._?mkldnn_"), _off("mkldnn.enabled")),
    (re.compile(re.escape(GRAPH_REPLAY)), Change({}, {}, patches=(_UNGRAPHED,))),
)


def avoiding(call: Call, backend: Backend) -> list[Change]:
    """Return the one remedy under which torch does not call this op, if the op belongs to a fast path."""
    if call.region and call.op == GRAPH_REPLAY:  # that graph is Inductor's, which has a setting for it
        return []
    remedy = next((remedy for pattern, remedy in _AVOIDED_BY if pattern.search(call.op)), None)
    if backend == "rocm" and remedy in (_off("flash_sdp"), _off("mem_efficient_sdp")):
        return [_off("flash_sdp", "mem_efficient_sdp")]  # both are AOTriton there, so the other would fail alike
    return [remedy] if remedy else []


def is_cured_only_in_a_program(call: Call, verdict: Verdict) -> bool:
    """Return whether the op belongs to a fast path whose switch a replay would ignore, as it calls the op itself.

    Attention and batch norm can be replayed in the function that chooses the op, but without the program's mask and
    data, on which a wrong value usually depends.
    """
    has_a_chooser = re.search("scaled_dot_product|batch_norm", call.op)
    is_of_a_fast_path = any(pattern.search(call.op) for pattern, _ in _AVOIDED_BY)
    return is_of_a_fast_path and (verdict == "wrong" or not has_a_chooser)


def turned_off(calls: Iterable[Call], backend: Backend) -> list[Change]:
    """Return a remedy for each fast path that these calls take or may fall back to, which turns it off."""
    found: list[Change] = []
    for call in calls:
        own = avoiding(call, backend)
        dtypes = {tensor["dtype"] for tensor in tensors_in(call.args)}
        settings = switches.other_paths(backend, call.op, dtypes, call.switches)
        held_off = {name for remedy in own for name in remedy.switches}
        optimizers = [_optimizers_without("foreach")] if call.op.startswith("aten._foreach_") else []
        for remedy in (*own, *(one for one in settings if held_off.isdisjoint(one.switches)), *optimizers):
            if remedy not in found:
                found.append(remedy)
    return found
