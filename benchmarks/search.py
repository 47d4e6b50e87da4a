"""Hangs spent per simulated fault: hangbisect, midpoint bisection and Hypothesis' shrinker.

Run as `python -m benchmarks.search`. A case counts once however often it is repeated. Every case counts:
the start, the boundary and those behind the rule.
"""

import argparse
import math
import random
import statistics

from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture.engine import ConjectureRunner
from hypothesis.internal.escalation import InterestingOrigin
from tabulate import tabulate

from benchmarks import faults
from hangbisect.case import Case
from hangbisect.outcome import Outcome
from hangbisect.search.investigation import Investigation
from hangbisect.search.space import Effort, Space


def investigate(start, fails, cost=75, tries=1):
    def probe(case, rigor):
        return Outcome("hang" if fails(tuple(case.dims.values())) else "pass", forked=not rigor.cold)

    case = Case("simulated", dict(zip(faults.DIMS, start, strict=True)), {}, {})
    search = Investigation(case, Space(), probe, Effort(lambda: cost, tries=tries))
    if search.reproduce().failed:
        search.shrink()
        search.explain()
    return search


def ours(start, fails):
    return tuple(investigate(start, fails).evidence.best.dims.values())


def midpoint(start, fails):
    """Bisect each dim in turn, until none moves."""
    best, before = list(start), None
    fails(start)
    while best != before:
        before = list(best)
        for n in range(len(best)):
            low = 0
            while best[n] - low > 1:
                middle = (low + best[n]) // 2
                if fails((*best[:n], middle, *best[n + 1 :])):
                    best[n] = middle
                else:
                    low = middle
    return tuple(best)


def hypothesis_shrinker(start, fails):
    origin = InterestingOrigin.from_exception(AssertionError())

    def test(data):
        if fails(tuple(data.draw_integer(1, size) for size in start)):
            data.mark_interesting(origin)

    quiet = settings(database=None, suppress_health_check=list(HealthCheck), deadline=None)
    runner = ConjectureRunner(test, settings=quiet, random=random.Random(0))
    with runner._log_phase_statistics("shrink"):
        failing = runner.cached_test_function(start)
        return tuple(runner.shrink(failing, lambda data: data.interesting_origin == origin).choices)


def score(method, fault):
    seen = {}

    def fails(dims):
        return seen.setdefault(dims, fault.fails(dims))

    found = method(fault.start, fails)
    failing = sum(seen.values())
    return fault.fails(found) and math.prod(found) <= 1.01 * fault.least, failing, len(seen) - failing


def row(name, scores):
    right, failing, passing = map(statistics.mean, zip(*scores, strict=True))
    return [name, len(scores), f"{right:.1%}", f"{failing:.2f}", f"{passing:.0f}"]


def flaky(count, seed):
    """Thresholds that fail half of the time. The start gets as many tries as it needs."""
    rng = random.Random(seed)
    exact = wrong_but_complete = 0
    for fault in faults.corpus(count, seed, (faults.one_threshold, faults.two_thresholds)):
        first_run = iter([True])  # so that the search is not told of the flakiness by its first probe

        def fails(dims, fault=fault, first_run=first_run):
            return fault.fails(dims) and next(first_run, rng.random() < 0.5)

        search = investigate(fault.start, fails)
        right = search.evidence.best.size == fault.least
        exact += right
        wrong_but_complete += search.settled and not right
    return (
        f"{count} flaky thresholds: {exact / count:.1%} exact, {wrong_but_complete / count:.1%} wrong yet complete"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1100)
    parser.add_argument("--seed", type=int, default=2026)
    args = parser.parse_args()
    corpus = list(faults.corpus(args.faults, args.seed))
    scores = [score(ours, fault) for fault in corpus]
    rows = [
        row("hangbisect", scores),
        row("midpoint bisection", [score(midpoint, fault) for fault in corpus]),
        row("Hypothesis' shrinker", [score(hypothesis_shrinker, fault) for fault in corpus]),
    ]
    uniform = faults.corpus(args.faults, args.seed, draw=faults.uniform_limit)
    rows.append(row("hangbisect, uniform limits only", [score(ours, fault) for fault in uniform]))
    for geometry in faults.GEOMETRIES:
        own = [s for s, fault in zip(scores, corpus, strict=True) if fault.geometry == geometry.__name__]
        rows.append(row(f"hangbisect: {geometry.__name__}", own))
    headers = ["", "faults", "within 1%", "failing", "passing"]
    print(tabulate(rows, headers, "github", disable_numparse=True))
    print(flaky(args.faults // 2, args.seed))


if __name__ == "__main__":
    main()
