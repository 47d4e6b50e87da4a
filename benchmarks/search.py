"""Whole searches on simulated faults: what they cost in failing runs, and how often what they say is true.

Run as `python -m benchmarks.search [PART ...]`. Every run counts: the start, the rule, the cures, the confirmation.
"""

import argparse
import math
import random
from statistics import mean

from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture.engine import ConjectureRunner
from hypothesis.internal.escalation import InterestingOrigin
from tabulate import tabulate

from benchmarks import faults, late, luck, other_faults, simulation
from benchmarks.simulation import CURES, FLAGS, ends_right, falsely_idle, rule_is_right, search

THRESHOLDS = (faults.one_threshold, faults.two_thresholds)
HEADERS = ["", "faults", "within 1%", "failing runs", "passes", "rule stated", "rule right", "false idle"]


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


def rival_row(name, method, corpus):
    """A rival only shrinks, and is given a cache."""
    scores = []
    for fault in corpus:
        seen = {}
        found = method(fault.start, lambda dims, f=fault, seen=seen: seen.setdefault(dims, f.fails(dims)))
        failing = sum(seen.values())
        scores.append((fault.fails(found) and math.prod(found) <= 1.01 * fault.least, failing, len(seen) - failing))
    right, failing, passing = map(mean, zip(*scores, strict=True))
    return [name, len(scores), f"{right:.1%}", f"{failing:.2f}", f"{passing:.0f}", "", "", ""]


def scored(corpus, cures=CURES, **options):
    """Each fault with its search's scores. The cures take turns within each geometry."""
    geometries = len({fault.geometry for fault in corpus})
    scores = []
    for n, fault in enumerate(corpus):
        cure = cures[n // geometries % len(cures)]
        searched = search(fault, cure=cure, **options)
        finding = searched.finding
        scores.append(
            {
                "geometry": fault.geometry,
                "cure": cure,
                "right": ends_right(fault, finding),
                "failing": searched.failing,
                "passes": len(searched.outcomes) - searched.failing,
                "stated": finding.rule is not None,
                "true": finding.rule is not None and rule_is_right(fault, finding),
                "idle": len(finding.does_not_matter),
                "false idle": len(falsely_idle(fault, finding)),
            }
        )
    return scores


def row(name, scores):
    total = {key: sum(score[key] for score in scores) for key in scores[0] if key not in ("geometry", "cure")}
    count = len(scores)
    return [
        name,
        count,
        f"{total['right'] / count:.1%}",
        f"{total['failing'] / count:.2f}",
        f"{total['passes'] / count:.0f}",
        f"{total['stated'] / count:.0%}",
        f"{total['true']} of {total['stated']}",
        f"{total['false idle']} of {total['idle']}",
    ]


def rows_by(key, scores):
    values = dict.fromkeys(score[key] for score in scores)
    return [row(f"{key}: {value}", [score for score in scores if score[key] == value]) for value in values]


def show(rows, headers=HEADERS):
    print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n", flush=True)


def known(count, seed):
    corpus = list(faults.corpus(count, seed))
    scores = scored(corpus)
    rivals = [rival_row("midpoint", midpoint, corpus), rival_row("Hypothesis", hypothesis_shrinker, corpus)]
    show([row("hangbisect", scores), *rivals, *rows_by("cure", scores), *rows_by("geometry", scores)])


def prices(count, seed):
    corpus = list(faults.corpus(count // 2, seed))
    uniform = list(faults.corpus(count // 2, seed, draw=faults.uniform_limit))
    rows = [row(f"hang cost {cost}", scored(corpus, cost=cost)) for cost in (20, 150)]
    rows.append(row("three flags, no choices", scored(corpus, CURES[:2], remedies=FLAGS[:3])))
    show([*rows, row("uniform limits only", scored(uniform))])


def tuned(count, seed):
    scores = scored(list(other_faults.corpus(count, seed, other_faults.TUNED)), cost=20)
    show([row("tuned on", scores), *rows_by("geometry", scores)])


def held_out(count, seed):
    scores = scored(list(other_faults.corpus(count, seed, other_faults.HELD_OUT)), cost=20)
    show([row("held out", scores), *rows_by("geometry", scores)])


def unreliable(count, seed):
    """The start always fails at its first run, so that the search is not told of the trouble by its first probe."""
    rng, rows = random.Random(seed), []
    troubles = {
        "1% of all runs fail": (faults.GEOMETRIES, 0.01, 1),
        "5% of all runs fail": (faults.GEOMETRIES, 0.05, 1),
        "thresholds that fail half of the time": (THRESHOLDS, 0, 0.5),
        "thresholds that fail one time in five": (THRESHOLDS, 0, 0.2),
    }
    for name, (geometries, stray, rate) in troubles.items():
        scores = []
        for fault in faults.corpus(count // 2, seed, geometries):
            searched = search(fault, luck=simulation.by_chance(rng, stray, rate))
            finding, right = searched.finding, ends_right(fault, searched.finding)
            scores.append((right, not right and finding.confirmed and finding.complete, searched.failing))
        right, sure, failing = map(mean, zip(*scores, strict=True))
        rows.append([name, len(scores), f"{right:.1%}", f"{sure:.1%}", f"{failing:.0f}"])
    show(rows, ["", "faults", "within 1%", "wrong, yet confirmed and complete", "failing runs"])


def remedies(count, seed):
    show(list(luck.rows(250, seed)), luck.HEADERS)


def late_faults(count, seed):
    show(late.rows(250, seed), late.HEADERS)


def reboots(count, seed):
    corpus, rows = list(faults.corpus(count // 4, seed, [faults.one_threshold])), []
    for name, pool in {"flags and choices": simulation.REMEDIES, "three flags": FLAGS[:3]}.items():
        for cure in CURES if len(pool) > 3 else CURES[:2]:
            searches = [search(fault, cure=cure, remedies=pool, fatal=True) for fault in corpus]
            right = mean(ends_right(fault, s.finding) for fault, s in zip(corpus, searches, strict=True))
            counts, cured = [s.failing for s in searches], mean(bool(s.finding.cures) for s in searches)
            rows.append([name, cure, f"{right:.0%}", f"{cured:.0%}", f"{mean(counts):.2f}", max(counts)])
    show(rows, ["remedies", "cure", "exact", "cured", "reboots", "at most"])


def reuse(count, seed):
    corpora = {
        "islands three sizes wide": list(faults.corpus(count // 4, seed, [faults.narrow_island])),
        "the eleven geometries": list(faults.corpus(count // 4, seed)),
    }
    modes = {"": False, ", --reuse-process": True}
    show([row(name + mode, scored(corpora[name], reuse=modes[mode])) for name in corpora for mode in modes])


def main():
    parts = {
        part.__name__: part
        for part in (known, prices, tuned, held_out, unreliable, remedies, late_faults, reboots, reuse)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--faults", type=int, default=264)
    parser.add_argument("--seed", type=int, default=2026)
    args = parser.parse_args()
    for name in args.parts or parts:
        parts[name](args.faults, args.seed)


if __name__ == "__main__":
    main()
