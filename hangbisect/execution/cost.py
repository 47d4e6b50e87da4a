"""What a failure costs in this environment, counted in passes. That ratio sets the search's step between sizes."""

import statistics
from collections.abc import Sequence

from hangbisect.execution.deadlines import Pass
from hangbisect.model.outcome import Outcome

# What a failure is taken to cost besides its own time, in seconds: a hang on a GPU may bring a reset.
_RISK_OF_A_GPU_HANG = 15.0
_RISK_OF_A_FAILURE = 5.0
_PASSES_TO_KNOW_COST = 15
# The possible costs. They are coarse, since a sweep of sizes starts over whenever the cost changes.
_PRICES = (8.0, 20.0, 40.0, 75.0, 150.0)
_BEFORE_ANY_PASS = 75.0
_AFTER_A_WEDGE = 500.0
# At this cost or more, finding a size takes two sweeps anyway. A higher cost would only spend what spares save.
_MOST_WITH_SPARES = 40.0


def measured_cost(passes: Sequence[Pass], failure: Outcome | None, *, on_gpu: bool) -> float:
    if not passes:
        return _BEFORE_ANY_PASS
    gpu_hang = on_gpu and (failure is None or failure.verdict == "hang")
    lately = statistics.median(known.outcome.seconds for known in passes[-3:])
    if failure and failure.timed_out and not failure.cut_short and not gpu_hang and lately > failure.seconds / 4:
        return 1.0  # passes now take nearly as long as a timeout, so halving is the quickest way
    typical = statistics.median(known.outcome.wall for known in passes[:_PASSES_TO_KNOW_COST])
    if failure and failure.verdict != "hang":
        typical = max(typical, lately)  # the first passes are tiny, and an error is not worth minutes of large ones
    risk = _RISK_OF_A_GPU_HANG if gpu_hang else _RISK_OF_A_FAILURE
    ratio = (typical + risk + (failure.seconds if failure else 0)) / max(typical, 1e-3)
    if any(known.outcome.spare for known in passes[:_PASSES_TO_KNOW_COST]):
        ratio = min(ratio, _MOST_WITH_SPARES)
    return min(_PRICES, key=lambda price: max(price / ratio, ratio / price))


def after_a_wedge(cost: float) -> float:
    return max(_AFTER_A_WEDGE, 3 * cost)
