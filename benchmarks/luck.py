"""Remedies under SIMULATED faults that come and go: how often a useless one is confirmed, and a true one."""

import functools
import random
from dataclasses import dataclass, replace

from benchmarks import faults, simulation
from benchmarks.simulation import FLAGS
from hangbisect import make_case
from hangbisect.model.case import Case, Change, changed
from hangbisect.model.outcome import Outcome
from hangbisect.remedies.for_an_op import for_a_replay
from hangbisect.search.luck import Tally
from hangbisect.search.search import Search
from hangbisect.search.space import Effort, Space, effort_for_a_program

PROGRAM_FLAGS = [Change({f"FLAG{n}": "1"}, {}) for n in range(22)]  # about as many as a program on ROCm gets


@dataclass(frozen=True)
class Ending:
    confirmed: bool
    true: bool  # the remedy that was confirmed is a cure
    failing: int
    runs: int


def searched_case(rng, rate, has_a_cure):
    """`hangbisect linear`. One fault in four has no threshold, so that no boundary gives it away."""
    (fault,) = faults.corpus(1, rng.randrange(10**9), [rng.choice([faults.one_threshold, faults.two_thresholds])])
    if rng.random() < 0.25:
        fault = replace(fault, fails=lambda sizes: True)
    cure = rng.choice(["flag", "dtype"]) if has_a_cure else "none"
    searched = simulation.search(fault, cure=cure, luck=simulation.by_chance(rng, 0, rate))
    finding = searched.finding
    confirmed = finding.cures_confirmed
    true = all(searched.is_cured(changed(finding.start, found)) for found in finding.cures)
    return Ending(confirmed, true, searched.failing, len(searched.outcomes))


def with_patches(case, change):
    """A patch shows as a flag with its name."""
    return changed(case, Change(change.env | {patch.name: "1" for patch in change.patches}, {}))


def replayed_case(rng, rate, has_a_cure):
    """`fix` on a replay of a linear layer, which fails above 2048 output features, or at any size."""
    start = make_case("linear", "3840x256", tokens=16, dtype="fp16")
    limit, cure = rng.choice([0, 2048]), rng.choice([*FLAGS[:1], *FLAGS[5:6], Change({"dtype": "1"}, {})])
    luck, outcomes = simulation.by_chance(rng, 0, rate), []

    def can_fail(case):
        is_cut = "pieces" in case.env and limit and has_a_cure
        is_cured = has_a_cure and cure.env.keys() <= case.env.keys()
        return case.dims["out"] > limit and not is_cut and not is_cured

    def probe(case, strictness):
        outcomes.append(Outcome("hang" if luck(can_fail(case)) else "pass", forked=True))
        return outcomes[-1]

    def verified(case, change):
        return with_patches(case, Change(change.env | {"verify": "1"}, {}, patches=change.patches))

    search = Search(start, Space(apply=with_patches, verified=verified), probe, Effort(lambda: 75))
    found = search.find_workaround(functools.partial(for_a_replay, start, FLAGS, False))
    true = found.change is not None and not can_fail(with_patches(start, found.change))
    return Ending(found.is_confirmed, true, sum(outcome.failed for outcome in outcomes), len(outcomes))


def program(rng, rate, has_a_cure, most_runs=12):
    """`fix` on a program with no replay: two suggested flags, then twenty more, and at last a run untraced."""
    cure = rng.choice(PROGRAM_FLAGS) if has_a_cure else Change({"NOTHING": "1"}, {})
    luck, outcomes = simulation.by_chance(rng, 0, rate), []

    def probe(case, strictness=None):
        outcomes.append(Outcome("crash" if luck(not cure.env.keys() <= case.env.keys()) else "pass"))
        return outcomes[-1]

    def runs_left():
        return most_runs - len(outcomes) - any(outcome.passed for outcome in outcomes)

    start = Case("program", {}, {}, {})
    search = Search(start, Space(), probe, effort_for_a_program(runs_left, confirm=True, earlier=Tally()))
    groups = [PROGRAM_FLAGS[:2], PROGRAM_FLAGS[2:]] if rng.random() < 0.5 else [PROGRAM_FLAGS]
    found = search.find_workaround(lambda _: groups)
    confirmed = found.is_confirmed and probe(changed(start, found.change)).passed
    true = found.change is not None and cure.env.keys() <= found.change.env.keys()
    return Ending(confirmed, true, sum(outcome.failed for outcome in outcomes), len(outcomes))


def row(name, subject, count, seed, rates, has_a_cure):
    rng = random.Random(seed)
    endings = [subject(rng, rng.uniform(*rates), has_a_cure) for _ in range(count)]
    failing = [ending.failing for ending in endings]
    return [
        name,
        "steady" if rates[0] == 1 else f"{rates[0]:.0%} to {rates[1]:.0%}",
        "yes" if has_a_cure else "no",
        count,
        sum(ending.confirmed and ending.true for ending in endings),
        sum(ending.confirmed and not ending.true for ending in endings),
        f"{sum(failing) / count:.1f}, at most {max(failing)}",
        f"{sum(ending.runs for ending in endings) / count:.0f}",
    ]


HEADERS = ["on", "fails", "has a cure", "faults", "cure confirmed", "falsely confirmed", "failing runs", "runs"]


def rows(count, seed):
    flaky, steady = (0.1, 0.5), (1, 1)
    subjects = {"a searched case": searched_case, "a replay under fix": replayed_case, "a program": program}
    for name, subject in subjects.items():
        yield from (row(name, subject, count, seed, flaky, has_a_cure) for has_a_cure in (False, True))
        if subject is not searched_case:
            yield row(name, subject, count, seed, steady, True)
    yield row("a program", program, count, seed, (0.2, 0.8), False)
    yield row("a program", program, count, seed, (0.5, 0.9), True)
    yield row("a program, --max-runs 100", functools.partial(program, most_runs=100), count, seed, (0.5, 0.9), True)
