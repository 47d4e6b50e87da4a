"""Summarises what the loops of a search have shown, as a value for the result and in plain words."""

from collections.abc import Sequence

from hangbisect.model.case import Case, Change, order
from hangbisect.model.results import LateFault
from hangbisect.search.evidence import Answer
from hangbisect.search.loops import LoopedProbe
from hangbisect.search.recurrence import Recurrence
from hangbisect.search.trials import Trials

# Less growth than this is what any process shows.
_LEAST_GROWTH = {"memory": 2**24, "GPU memory": 2**24, "handles": 8}
_HOLDER = {"memory": "its memory", "GPU memory": "the memory in use on the whole card", "handles": "its handles"}
_PAST_TENSE = {"hang": "hung", "crash": "crashed", "slow": "was slow"}


def late_fault(loops: LoopedProbe, trials: Trials, smallest: Case, remedies: Sequence[Change]) -> LateFault | None:
    """Return at which repeats the starting case failed, and how long it ran with each remedy.

    None if no loop failed.
    """
    start, evidence = trials.prober.start, trials.prober.evidence
    seen = loops.recurrence_of(start)
    if not seen.failed_at or evidence.target is None:
        return None

    def passed(*cases: Case) -> int:
        """Count the repeats that speak against the fault. Those of several processes add up only for a chance."""
        return loops.recurrence_of(*cases).clean_repeats if seen.pattern == "chance" else loops.longest_pass(*cases)

    unit = "round" if start.steps or start.dims.get("repeat", 1) > 1 else "call"
    failed = f"It {_PAST_TENSE.get(evidence.target.verdict, 'failed')}"
    count = evidence.runs_of(start).failures[-1].count
    first, last = (count.held_at_first, count.held_at_last) if count else ({}, {})
    grew = {name: (first[name], last[name]) for name in last if last[name] - first[name] >= _LEAST_GROWTH[name]}
    clean = {str(remedy): passed(*trials.passing_with(remedy)) for remedy in remedies}
    in_all = f"{failed} {_times(len(seen.failed_at))} in {seen.repeats:,} {unit}s"
    outlasting = dict.fromkeys(f"with {_named(one)}, none in {clean[str(one)]:,}" for one in remedies)
    sentences = [
        _when(seen, failed, unit, went_down=evidence.target.fatal),
        *(
            f"Meanwhile {_HOLDER[name]} grew from {_amount(name, a)} to {_amount(name, b)}."
            for name, (a, b) in grew.items()
        ),
        *([f"{'; '.join([in_all, *outlasting])}."] if remedies else []),
    ]
    smaller = [case for case in evidence.family(smallest, Answer.PASSES) if order(case) < order(smallest)]
    if nearest := max(smaller, key=order, default=None):
        sizes = " ".join(f"{dim}={size}" for dim, size in nearest.axes.items() if size != smallest.axes[dim])
        repeats = passed(nearest)
        sentences.append(
            f"With {sizes} it did not fail in {repeats:,} {unit}s, though it may only fail less often."
        )
    interval = seen.interval if seen.pattern == "chance" else None
    return LateFault(seen.pattern, seen.failed_at, seen.repeats, interval, clean, grew, tuple(sentences))


def _named(remedy: Change) -> str:
    return "the workaround" if remedy.patches else str(remedy)


def _when(seen: Recurrence, failed: str, unit: str, *, went_down: bool) -> str:
    first, last, runs = min(seen.failed_at), max(seen.failed_at), len(seen.failed_at)
    if seen.pattern == "chance":
        low, high = seen.interval
        return (
            f"{failed} by chance, in about 1 {unit} in {_two_digits(seen.mean)} "
            f"(90% interval: 1 in {_two_digits(low)} to 1 in {_two_digits(high)}, from {runs} failures)."
        )
    if went_down:
        at = f"at {unit} {last:,} or soon after"
    elif seen.precision > 1:
        at = f"between {unit}s {max(1, first - seen.precision + 1):,} and {last:,}"
    else:
        at = f"at {unit} {last:,}" if first == last else f"between {unit}s {first:,} and {last:,}"
    if seen.pattern == "count":
        return f"{failed} {at}, in each of {runs} processes. That points to a counter, a leak or a timer."
    return f"{failed} {_times(runs)}, {at}. That cannot tell a count from a chance."


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def _two_digits(number: float) -> str:
    return f"{float(f'{number:.2g}'):,.0f}"


def _amount(name: str, amount: int) -> str:
    return f"{amount:,}" if name == "handles" else f"{amount / 2**20:,.0f} MiB"
