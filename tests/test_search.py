"""The search on pure functions: no process runs here."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import faults
from hangbisect.case import Case, Change, sequence
from hangbisect.outcome import Outcome, same_failure
from hangbisect.search.investigation import Investigation
from hangbisect.search.space import Effort, Space
from hangbisect.search.split import least_subset

HANG, PASS = Outcome("hang"), Outcome("pass")
FLAGS = tuple(Change({f"F{n}": "1"}, {}) for n in range(12))


def case(env=None, **dims):
    return Case("simulated", dims, {}, env or {})


def search(start, rule, *, cost=75, tries=1, limit=math.inf, **space):
    """`rule` gives a bool or an outcome for a case, and may take the rigor too."""
    log = []

    def probe(case, rigor):
        answer = rule(case, rigor) if rule.__code__.co_argcount == 2 else rule(case)
        log.append((case, answer if isinstance(answer, Outcome) else HANG if answer else PASS))
        return log[-1][1]

    found = Investigation(start, Space(**space), probe, Effort(lambda: cost, limit, tries))
    assert found.reproduce().failed
    found.shrink()
    found.explain()
    found.failures_before_cures = sum(outcome.failed for _, outcome in log)
    found.find_cures()
    found.log, found.dims = log, found.evidence.best.dims
    found.failures = sum(outcome.failed for _, outcome in log)
    return found


def of_dims(rule):
    return lambda case: rule(**case.dims)


@pytest.mark.parametrize("geometry", faults.GEOMETRIES, ids=lambda geometry: geometry.__name__)
def test_every_geometry_ends_at_the_least_product(geometry):
    for fault in faults.corpus(12, 7, [geometry]):
        start = case(**dict(zip("abc", fault.start, strict=True)))
        found = search(start, of_dims(lambda a, b, c, fault=fault: fault.fails((a, b, c))))
        assert found.evidence.best.size <= 1.01 * fault.least
        assert found.settled and found.confirmed
        assert not any(fault.fails(tuple(near.dims.values())) for near in found.boundary())


@given(st.data(), st.lists(st.integers(1, 10**6), min_size=1, max_size=5), st.sampled_from([1, 5, 75, 500]))
def test_any_thresholds_are_found_exactly_between_floor_and_start(data, tops, cost):
    start = {f"d{n}": top for n, top in enumerate(tops)}
    floors = {dim: data.draw(st.integers(1, min(top, 20))) for dim, top in start.items()}
    least = {dim: data.draw(st.integers(floors[dim], top)) for dim, top in start.items()}
    found = search(case(**start), lambda c: all(c.dims[d] >= least[d] for d in least), cost=cost, floors=floors)
    assert found.dims == least
    assert all(floors[dim] <= probed.dims[dim] <= start[dim] for probed, _ in found.log for dim in start)


@given(st.integers(0, 10**6))
def test_on_pure_noise_it_ends_and_claims_only_what_it_saw(seed):
    start = case(a=300, b=200)
    found = search(start, lambda c: c == start or random.Random(f"{seed}{c.dims}").random() < 0.2)
    assert (found.evidence.best, HANG) in found.log
    assert all((near, PASS) in found.log for near in found.boundary())


@given(st.integers(2, 10**6))
def test_at_cost_one_it_is_binary_search(least):
    found = search(case(n=10**6), lambda c: c.dims["n"] >= least, cost=1)
    assert found.dims == {"n": least}
    assert len(found.log) <= 20 + 6


@pytest.mark.parametrize(
    ("start", "rule", "least", "words", "nearest"),
    [
        ({"m": 3840, "k": 999}, lambda m, k: m > 2048, 2049, "m from 2049 up", {"m": 2048, "k": 999}),
        ({"m": 9000, "k": 12000}, lambda m, k: m * k >= 2**26, 2**26, "when m x k reaches 2^26", None),
        ({"m": 1001, "k": 64}, lambda m, k: m % 8 != 0, 1, "not with m at multiples of 8", {"m": 1000, "k": 64}),
        ({"m": 4096, "k": 9}, lambda m, k: m > 99 and m % 48 in (0, 16, 32), 112, "multiples of 16", None),
        ({"m": 512, "k": 9}, lambda m, k: m == 32 or m >= 128, 32, "at 32 and again at", None),
        ({"m": 64, "k": 64}, lambda m, k: m == k > 42, 43 * 43, "when m equals k", None),
        ({"m": 64, "k": 64}, lambda m, k: m > 42 and k > 42, 43 * 43, "m from 43 up and k from 43 up", None),
        ({"m": 900, "k": 500}, lambda m, k: m > k, 2, "when m is greater than k", {"m": 500, "k": 500}),
        ({"m": 60, "k": 60}, lambda m, k: m * k >= 1001, 1003, "when m x k reaches 1003", None),
    ],
)
def test_the_rule_is_put_in_words(start, rule, least, words, nearest):
    found = search(case(**start), of_dims(rule))
    assert found.evidence.best.size == least
    assert words in found.explanation.rule.words
    assert not rule(**found.explanation.nearest.dims)
    assert nearest in (None, found.explanation.nearest.dims)


def test_an_assumed_failure_that_nothing_shows_is_dropped():
    found = Investigation(case(n=20), Space(), lambda case, rigor: PASS, Effort(lambda: 75))
    found.shrink()
    assert found.evidence.target is None


def test_the_evidence_can_be_read_while_the_search_adds_to_it():
    evidence = search(case(n=100), lambda c: c.dims["n"] > 10).evidence
    before, reading = list(evidence.everything()), evidence.everything()
    first = next(reading)
    evidence.run(case(n=12345))
    assert [first, *reading] == before


def test_a_different_failure_is_listed_and_not_followed():
    crash = Outcome("crash", "op", "SIGSEGV")
    found = search(case(n=5000), lambda c: c.dims["n"] >= 3000 or (crash if c.dims["n"] >= 100 else PASS))
    assert found.dims == {"n": 3000}
    assert [outcome for _, outcome in found.other_failures()] == [crash]
    assert found.failures < 30


def test_what_cannot_be_tested_is_neither_a_failure_nor_a_boundary_nor_a_cure():
    def rule(c):
        return Outcome("unsupported") if c.env or c.dims["k"] % 8 else c.dims["m"] > 700

    found = search(case(m=1000, k=64), rule, remedies=FLAGS[:3])
    assert found.dims == {"m": 701, "k": 8}
    assert [near.dims for near in found.boundary()] == [{"m": 700, "k": 8}]
    assert found.cure_search.cures == []


def test_the_same_failure_ignores_numbers_and_how_a_hang_shows():
    error = Outcome("error", "op", "bad launch of 12 blocks at 0x7f00, 2.00 GiB")
    assert same_failure(error, Outcome("error", "op", "bad launch of 7 blocks at 0xab, 512 bytes"))
    assert not same_failure(error, Outcome("error", "sync", error.message))
    assert not same_failure(error, Outcome("error", "op", "illegal address"))
    assert same_failure(Outcome("hang", "op", "no answer"), Outcome("hang", "sync", "GPU Hang"))


@given(st.sets(st.sampled_from([f"F{n}" for n in range(12)]), min_size=1, max_size=2), st.sampled_from([1, 75]))
def test_a_cure_of_one_or_two_flags_in_twelve(needed, cost):
    found = search(
        case(n=100), lambda c: c.dims["n"] > 10 and not needed <= c.env.keys(), remedies=FLAGS, cost=cost
    )
    assert [set(cure.env) for cure in found.cure_search.cures] == [needed]
    assert found.failures - found.failures_before_cures <= 6


def test_no_cure_costs_one_failure():
    found = search(case(n=100), lambda c: c.dims["n"] > 10, remedies=FLAGS)
    assert found.failures - found.failures_before_cures == 1
    assert found.cure_search.useless == list(FLAGS)


@pytest.mark.parametrize("breakage", [Outcome("crash", "init"), Outcome("unsupported"), HANG])
@pytest.mark.parametrize("spoiler", ["F0", "F5", "F11"])
def test_a_flag_that_breaks_things_hides_no_cure(breakage, spoiler):
    def rule(c):
        return breakage if spoiler in c.env else c.dims["n"] > 10 and not {"F3", "F8"} & c.env.keys()

    found = search(case(n=100), rule, remedies=FLAGS)
    assert sorted(map(str, found.cure_search.cures)) == ["F3=1", "F8=1"]


@pytest.mark.parametrize("slow", ["F0", "F3", "F11"])
def test_a_flag_that_outlasts_the_short_deadline_is_no_hang(slow):
    times = [0.2]

    def rule(c, rigor):
        deadline = 30 if rigor.patient else min(30, 8 * max(times))
        seconds = math.inf if c.dims["n"] > 10 and "F3" not in c.env else 3 if slow in c.env else 0.2
        if seconds > deadline:
            return Outcome("hang", timed_out=True, cut_short=deadline < 30, seconds=deadline)
        times.append(seconds)
        return Outcome("pass", seconds=seconds)

    found = search(case(n=100), rule, remedies=FLAGS)
    assert list(map(str, found.cure_search.cures)) == ["F3=1"]
    assert found.cure_search.useless == [flag for flag in FLAGS if flag != FLAGS[3]]
    assert not found.evidence.flaky


def test_a_flag_that_causes_the_same_hang_hides_no_cure_where_no_case_passes():
    found = search(case(), lambda c: "F2" in c.env or "F7" not in c.env, remedies=FLAGS, double_edged=FLAGS[1:3])
    assert list(map(str, found.cure_search.cures)) == ["F7=1"]
    assert FLAGS[7] not in found.cure_search.useless


def test_a_cure_that_cannot_run_on_the_smallest_case_is_tried_on_the_start():
    def rule(c):
        return Outcome("unsupported") if "F4" in c.env and c.dims["n"] < 64 else c.dims["n"] > 10 and not c.env

    assert "F4=1" in map(str, search(case(n=100), rule, remedies=FLAGS[3:6]).cure_search.cures)


def test_a_cure_must_reach_the_start():
    def rule(c):
        return c.dims["n"] > 10 * 4 ** len({"F1", "F2"} & c.env.keys())

    assert [set(c.env) for c in search(case(n=100), rule, remedies=FLAGS).cure_search.cures] == [{"F1", "F2"}]
    assert search(case(n=1000), rule, remedies=FLAGS).cure_search.cures == []


def test_the_smallest_case_keeps_only_the_flags_that_it_needs():
    unsets = tuple(Change({name: None}, {}) for name in "ABCD")
    start = case(dict.fromkeys("ABCD", "1"), n=100)
    found = search(start, lambda c: c.dims["n"] > 10 and {"B", "D"} <= c.env.keys(), remedies=unsets, extras=unsets)
    assert found.evidence.best == case({"B": "1", "D": "1"}, n=11)
    assert sorted(map(str, found.cure_search.cures)) == ["B unset", "D unset"]
    assert found.boundary() == [case({"B": "1", "D": "1"}, n=10)]


def test_flaky_thresholds_are_exact_and_their_rate_is_reported():
    exact = 0
    for seed in range(40):
        rng = random.Random(seed)
        least = rng.randint(2, 3000)

        def rule(c, *, rng=rng, least=least):
            return c.dims["a"] >= least and rng.random() < 0.5

        found = search(case(a=3000, b=2000), rule, tries=30, remedies=FLAGS)
        exact += found.dims == {"a": least, "b": 1}
        failures, runs = found.evidence.rate
        assert not found.evidence.flaky or 0.15 < failures / runs < 0.95
    assert exact >= 38


def test_a_failure_that_never_comes_back_is_not_called_complete():
    once = iter([False, True])
    found = search(case(n=100), lambda c: next(once, False), tries=2)
    assert found.dims == {"n": 100} and not found.settled


def test_what_rested_on_short_deadlines_is_taken_back():
    def rule(c, rigor):
        if c.dims["n"] >= 900:
            return Outcome("hang", timed_out=True, cut_short=not rigor.patient, seconds=30 if rigor.patient else 2)
        if c.dims["n"] >= 100 and not rigor.patient:
            return Outcome("hang", timed_out=True, cut_short=True, seconds=2)
        return Outcome("pass", seconds=5 if c.dims["n"] >= 100 else 0.1)

    found = search(case(n=1000), rule, limit=30)
    assert found.dims == {"n": 900} and found.confirmed and not found.slow


@pytest.mark.parametrize("least_in_a_fork", [50, 10**9])
def test_forks_that_disagree_with_a_cold_start_are_taken_back(least_in_a_fork):
    ran = []

    def rule(c, rigor):
        forked = bool(ran) and not rigor.cold
        ran.append(c)
        return Outcome("hang" if c.dims["n"] >= (least_in_a_fork if forked else 700) else "pass", forked=forked)

    found = search(case(n=1000), rule)
    assert found.dims == {"n": 700} and found.confirmed


def test_times_that_climb_into_the_deadline_are_slow():
    def rule(c):
        seconds = c.dims["n"] / 100
        return Outcome("hang", timed_out=True, seconds=30) if seconds > 30 else Outcome("pass", seconds=seconds)

    found = search(case(n=9000), rule, limit=30)
    assert found.slow and 3000 < found.dims["n"] <= 3000 * 1.25


@given(st.sets(st.integers(0, 29), min_size=1, max_size=4))
def test_the_least_subset(needed):
    assert least_subset(range(30), lambda kept: needed <= set(kept), lambda: 75) == sorted(needed)


def test_a_sequence_shrinks_to_its_steps_and_then_to_their_dims():
    steps = [Case(f"op{n}", {"n": 500}, {}, {}) for n in range(8)]

    def rule(c):
        sizes = {step.op: step.dims["n"] for step in c.steps}
        hangs = sizes.get("op1", 0) > 40 and "op5" in sizes
        return Outcome("hang", step=list(sizes).index("op5") + 1) if hangs else PASS

    best = search(sequence(steps), rule).evidence.best
    assert [(step.op, step.dims["n"]) for step in best.steps] == [("op1", 41), ("op5", 1)]
