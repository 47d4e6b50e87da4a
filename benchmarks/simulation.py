"""A whole search on a SIMULATED machine, with the remedies that a `linear` case has on ROCm."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from hangbisect.model.case import Case, Change
from hangbisect.model.outcome import Outcome
from hangbisect.model.results import Finding
from hangbisect.search.search import Search
from hangbisect.search.space import Effort, Space

DIMS = "abcd"
CHOICES = {"dtype": ("fp16", "bf16", "fp32"), "bias": ("on", "off"), "inputs": ("device", "copied")}
FLAGS = tuple(Change({f"FLAG{n}": "1"}, {}) for n in range(11))
REMEDIES = (*(Change({}, {name: value}) for name in CHOICES for value in CHOICES[name][1:]), *FLAGS)
CURES = ("none", "flag", "dtype")


@dataclass(frozen=True)
class Prices:
    """In seconds."""

    fork: float = 0.02
    cold: float = 1.65
    shared: float = 0.005
    short_deadline: float = 1.5
    timeout: float = 30


@dataclass(frozen=True)
class Searched:
    finding: Finding | None
    outcomes: list[Outcome]
    is_cured: Callable[[Case], bool]

    @property
    def failing(self):
        return sum(outcome.failed for outcome in self.outcomes)

    @property
    def seconds(self):
        return sum(outcome.wall for outcome in self.outcomes)


def search(fault, *, cure="none", cost=75, remedies=REMEDIES, prices=Prices(), luck=None, fatal=False, reuse=False):
    """`luck` is given whether a run should fail, and says whether it does. With `fatal`, each failure reboots."""
    dims = dict(zip(DIMS, fault.start, strict=False))
    start = Case("simulated", dims, {name: values[0] for name, values in CHOICES.items()}, {})
    flags = [name for remedy in remedies for name in remedy.env]
    curing_flag = random.Random(start.key).choice(flags) if cure == "flag" else None
    outcomes = []

    def is_cured(case):
        return curing_flag in case.env or (cure == "dtype" and case.choices["dtype"] != "fp16")

    def probe(case, strictness):
        fails = fault.fails(tuple(case.dims.values())) and not is_cured(case)
        fails = luck(fails) if luck else fails
        forked = bool(outcomes) and not strictness.cold and not case.env
        shared = forked and reuse and not strictness.fresh
        wall = prices.shared if shared else prices.fork if forked else prices.cold
        if fails:
            seconds = prices.timeout if strictness.full_timeout else prices.short_deadline
            cut_short = not strictness.full_timeout and not fatal
            wall = seconds + (prices.fork if forked else prices.cold)
            how = {"timed_out": True, "cut_short": cut_short, "fatal": fatal, "seconds": seconds}
        outcomes.append(
            Outcome("hang" if fails else "pass", wall=wall, forked=forked, shared=shared, **how if fails else {})
        )
        return outcomes[-1]

    space = Space(floors=dict(zip(dims, fault.floors, strict=True)), remedies=remedies, long_shots=FLAGS)
    effort = Effort(lambda: max(500, cost) if fatal and outcomes else cost, passes_share_a_process=reuse)
    searching = Search(start, space, probe, effort, lambda conclusion: None)
    if searching.reproduce().failed:
        searching.run()
    conclusion = searching.conclusion()
    return Searched(conclusion and conclusion.finding, outcomes, is_cured)


def by_chance(rng, stray, rate):
    """Luck by which any run may fail, and one that should does so only at this rate. The first run always fails."""
    first = iter([True])
    return lambda should_fail: next(first, False) or rng.random() < (rate if should_fail else stray)


def ends_right(fault, finding):
    """At a case that fails, within 1% of the least product."""
    sizes = tuple(finding.smallest.dims.values())
    return fault.fails(sizes) and math.prod(sizes) <= 1.01 * fault.least


def rule_is_right(fault, finding, points=1500):
    """Of random points, uniform and then log-uniform, those called failing and those that fail overlap by 90%."""
    rng, condition = random.Random(0), eval(f"lambda dims: {finding.condition}")
    for draw in (rng.randint, lambda low, top: int(math.exp(rng.uniform(math.log(low), math.log(top + 1))))):
        both = either = 0
        for _ in range(points):
            sizes = tuple(map(draw, fault.floors, fault.start))
            said, true = condition(dict(zip(DIMS, sizes, strict=False))), fault.fails(sizes)
            both += said and true
            either += said or true
        if both < 0.9 * either:
            return False
    return True


def falsely_idle(fault, finding, points=1500):
    """The dims said not to matter in which alone two points differ, of which one fails and the other does not."""
    rng = random.Random(0)

    def matters(dim):
        for _ in range(points):
            sizes = [
                rng.choice([low, top, rng.randint(low, top), rng.randint(low, max(low, top // 30))])
                for low, top in zip(fault.floors, fault.start, strict=True)
            ]
            other = [*sizes[:dim], rng.randint(fault.floors[dim], fault.start[dim]), *sizes[dim + 1 :]]
            if fault.fails(sizes) != fault.fails(other):
                return True
        return False

    return [dim for dim in finding.does_not_matter if DIMS.index(dim) in fault.uses and matters(DIMS.index(dim))]
