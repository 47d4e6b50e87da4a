"""The search on SIMULATED faults that come late: at a count, or by chance, above a size threshold."""

import math
import random
from statistics import mean

from benchmarks.simulation import CHOICES, FLAGS, REMEDIES
from hangbisect.commands.steps.looping import first_loop_of_a_replay
from hangbisect.model.case import Case, changed
from hangbisect.model.outcome import LoopCount, Outcome
from hangbisect.model.settings import DEFAULT_SOAK
from hangbisect.search.search import Search
from hangbisect.search.space import Effort, Space

SECONDS_A_CALL = 0.001
OP_SHARE_OF_THE_PROGRAM = 0.1
RANGES = {"count": (10, 100_000), "chance": (10, 10_000)}
HEADERS = [
    *("fault", "has a cure", "faults", "right", "repro within 10%", "cure confirmed", "falsely confirmed"),
    *("pattern right", "pattern wrong", "failing runs", "seconds in loops"),
]


def log_uniform(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def search(rng, pattern, calls, has_a_cure):
    """Return the finding, every outcome, the threshold, and what tells a cure. The program has just failed."""
    dims = {
        "tokens": log_uniform(rng, 16, 4096),
        "in": log_uniform(rng, 256, 8192),
        "out": log_uniform(rng, 256, 8192),
    }
    dim = rng.choice(list(dims))
    threshold = log_uniform(rng, dims[dim] / 16, dims[dim])
    cure = rng.choice([rng.choice(FLAGS), "dtype"]) if has_a_cure else None
    outcomes = []

    def is_cured(case):
        return case.choices["dtype"] != "fp16" if cure == "dtype" else cure and cure.env.keys() <= case.env.keys()

    def fails_at():
        return calls if pattern == "count" else math.ceil(rng.expovariate(-math.log1p(-1 / calls)))

    def probe(case, strictness):
        length = min(case.loop.times, round(case.loop.seconds / SECONDS_A_CALL))
        due = fails_at() if case.dims[dim] >= threshold and not is_cured(case) else math.inf
        count = LoopCount(min(due, length), min(due, length) * SECONDS_A_CALL)
        forked = not strictness.cold and not case.env
        outcomes.append(Outcome("hang" if due <= length else "pass", count=count, forked=forked))
        return outcomes[-1]

    reached = fails_at()
    loop = first_loop_of_a_replay(
        reached - 1, 10 + reached * SECONDS_A_CALL / OP_SHARE_OF_THE_PROGRAM, DEFAULT_SOAK
    )
    start = Case("simulated", dims, {name: values[0] for name, values in CHOICES.items()}, {}, loop=loop)
    searching = Search(start, Space(remedies=REMEDIES, long_shots=FLAGS), probe, Effort(lambda: 75))
    if searching.reproduce().failed:
        searching.run()
    conclusion = searching.conclusion()
    return conclusion, outcomes, threshold, is_cured


def row(pattern, has_a_cure, count, seed):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        conclusion, outcomes, threshold, is_cured = search(
            rng, pattern, log_uniform(rng, *RANGES[pattern]), has_a_cure
        )
        finding = conclusion and conclusion.finding
        is_near = bool(finding) and finding.confirmed and finding.smallest.size <= 1.1 * threshold
        cures = finding.cures if finding and finding.cures_confirmed else ()
        is_true = all(is_cured(changed(finding.start, cure)) for cure in cures)
        said = finding.late.pattern if finding else "unknown"
        rows.append(
            (
                is_near and is_true and bool(cures) == has_a_cure,
                is_near,
                bool(cures) and is_true,
                not is_true,
                said == pattern,
                said not in (pattern, "unknown"),
                sum(outcome.failed for outcome in outcomes),
                sum(outcome.count.seconds for outcome in outcomes),
            )
        )
    *shares, failing, seconds = zip(*rows, strict=True)
    return [
        *(pattern, "yes" if has_a_cure else "no", count),
        *(f"{mean(share):.1%}" for share in shares),
        f"{mean(failing):.1f}, at most {max(failing)}",
        f"{mean(seconds):.0f}, at most {max(seconds):.0f}",
    ]


def rows(count, seed):
    return [row(pattern, has_a_cure, count, seed) for pattern in RANGES for has_a_cure in (True, False)]
