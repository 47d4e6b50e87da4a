"""Shrinking, and what a search publishes."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from searching import FLAGS, HANG, PASS, UNSUPPORTED, case, of_dims, prepared, search

from benchmarks import faults, simulation
from hangbisect.model.case import Case, Change, sequence
from hangbisect.model.outcome import Outcome, same_failure
from hangbisect.search.split import least_subset


@pytest.mark.parametrize("geometry", faults.GEOMETRIES, ids=lambda geometry: geometry.__name__)
def test_every_geometry_ends_at_the_least_product_and_says_what_is_true(geometry):
    for fault in faults.corpus(1, 7, [geometry]):
        searched = simulation.search(fault)
        finding = searched.finding
        assert simulation.ends_right(fault, finding) and finding.complete and finding.confirmed
        assert not any(fault.fails(tuple(near.dims.values())) for near in finding.boundary)
        assert geometry is faults.island or simulation.rule_is_right(fault, finding, points=200)
        assert searched.failing <= 11


@settings(max_examples=8)
@given(st.data(), st.lists(st.integers(1, 10**6), min_size=1, max_size=4), st.sampled_from([1, 5, 75, 500]))
def test_any_thresholds_are_found_exactly_between_floor_and_start(data, tops, cost):
    start = {f"d{n}": top for n, top in enumerate(tops)}
    floors = {dim: data.draw(st.integers(1, min(top, 20))) for dim, top in start.items()}
    least = {dim: data.draw(st.integers(floors[dim], top)) for dim, top in start.items()}
    found = search(case(**start), lambda c: all(c.dims[d] >= least[d] for d in least), cost=cost, floors=floors)
    assert found.dims == least
    assert all(floors[dim] <= probed.dims[dim] <= start[dim] for probed, _ in found.log for dim in start)


@pytest.mark.parametrize("seed", range(8))
def test_on_pure_noise_it_ends_and_claims_only_what_it_saw(seed):
    start = case(a=300, b=200)
    found = search(start, lambda c: c == start or random.Random(f"{seed}{c.dims}").random() < 0.2)
    assert (found.finding.smallest, HANG) in found.log and found.finding.rule is None
    assert all((near, PASS) in found.log for near in found.finding.boundary)


@settings(max_examples=20)
@given(st.integers(2, 10**6))
def test_at_cost_one_it_is_binary_search(least):
    found = search(case(n=10**6), lambda c: c.dims["n"] >= least, cost=1)
    assert found.dims == {"n": least}
    assert len(found.log) <= 20 + 6


def test_no_trade_between_dims_goes_below_a_floor():
    found = search(case(a=50, b=60), of_dims(lambda a, b: a * b >= 24), floors={"a": 8})
    assert min(probed.dims["a"] for probed, _ in found.log) == 8 and found.finding.smallest.size == 24


def test_a_bit_pattern_is_not_walked_down_one_period_at_a_time():
    found = search(case(n=2887), of_dims(lambda n: n >= 66 and n & 4))
    assert found.dims == {"n": 68} and found.failures <= 15


def test_a_huge_size_that_must_be_aligned_is_not_walked_down_either():
    found = search(case(n=2**31), of_dims(lambda n: UNSUPPORTED if n % 8 else n >= 1_590_000_001), cost=20)
    assert found.dims == {"n": 1_590_000_008} and found.failures <= 20


def test_an_assumed_failure_is_followed_without_running_the_start():
    found = prepared(case(n=2000), lambda c: c.dims["n"] > 10)
    found.search.run()
    assert found.dims == {"n": 11} and found.finding.skipped == ("start",) and found.search.start_outcome is None


def test_an_assumed_failure_that_nothing_shows_is_dropped():
    found = prepared(case(n=20), lambda c: False)
    found.search.run()
    assert found.search.conclusion() is None and found.search.start_outcome == PASS


def test_it_publishes_each_smaller_case_and_last_the_finished_conclusion():
    found = search(case(n=5000), lambda c: c.dims["n"] >= 700)
    sizes = [conclusion.finding.smallest.size for conclusion in found.published]
    assert sizes == sorted(sizes, reverse=True) and len(set(sizes)) > 1
    assert [c.finished for c in found.published] == [False] * (len(sizes) - 1) + [True]
    assert found.published[-1].finding.nearest_working.dims == {"n": 699}


def test_stopped_at_any_probe_it_claims_no_more_than_it_has():
    def fault(c):
        return c.dims["n"] >= 70 and "F1" not in c.env

    whole = search(case(n=300), fault, remedies=FLAGS[:3])
    for budget in [*range(1, len(whole.log), 37), len(whole.log) - 1]:
        left = iter(range(budget))

        def limited(c, *, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return fault(c)

        found = prepared(case(n=300), limited, remedies=FLAGS[:3])
        found.search.reproduce()
        with pytest.raises(KeyboardInterrupt):
            found.search.run()
        assert found.log == whole.log[:budget]  # a resumed run depends on this
        assert fault(found.finding.smallest) and not found.finding.cures_confirmed and not found.finding.complete
    assert found.cures == ["F1=1"] and "the cures are not confirmed" in found.notes


def test_a_different_failure_is_listed_and_not_followed():
    crash = Outcome("crash", "op", "SIGSEGV")
    found = search(case(n=5000), lambda c: c.dims["n"] >= 3000 or (crash if c.dims["n"] >= 100 else PASS))
    assert found.dims == {"n": 3000}
    assert [other.message for other in found.finding.also_seen] == ["SIGSEGV"]
    assert found.failures < 35


def test_a_probe_that_was_cut_short_is_not_another_failure():
    error, cut = Outcome("error", "op", "bad launch"), Outcome("hang", timed_out=True, cut_short=True)
    found = search(case(n=5000), lambda c: error if c.dims["n"] >= 3000 else cut if c.dims["n"] == 1024 else PASS)
    assert (case(n=1024), cut) in found.log and found.finding.also_seen == ()


def test_what_cannot_be_tested_is_neither_a_failure_nor_a_boundary_nor_a_cure():
    def fault(c):
        return UNSUPPORTED if c.env or c.dims["k"] % 8 else c.dims["m"] > 700

    found = search(case(m=1000, k=64), fault, remedies=FLAGS[:3])
    assert found.dims == {"m": 701, "k": 8} and found.finding.rule == "m from 701 up"
    assert [near.dims for near in found.finding.boundary] == [{"m": 700, "k": 8}]
    assert found.cures == [] and found.finding.did_not_help == ()


def test_the_same_failure_ignores_numbers_and_how_a_hang_shows():
    error = Outcome("error", "op", "bad launch of 12 blocks at 0x7f00, 2.00 GiB")
    assert same_failure(error, Outcome("error", "op", "bad launch of 7 blocks at 0xab, 512 bytes"))
    assert not same_failure(error, Outcome("error", "sync", error.message))
    assert not same_failure(error, Outcome("error", "op", "illegal address"))
    assert same_failure(Outcome("hang", "op", "no answer"), Outcome("hang", "sync", "GPU Hang"))


def test_the_smallest_case_keeps_only_the_flags_that_it_needs():
    unsets = tuple(Change({name: None}, {}) for name in "ABCD")
    start = case(dict.fromkeys("ABCD", "1"), n=100)
    found = search(start, lambda c: c.dims["n"] > 10 and {"B", "D"} <= c.env.keys(), remedies=unsets, extras=unsets)
    assert found.finding.smallest == case({"B": "1", "D": "1"}, n=11) and found.finding.confirmed
    assert found.cures == ["B unset", "D unset"]
    assert found.finding.boundary == (case({"B": "1", "D": "1"}, n=10),)


@pytest.mark.parametrize("cure", simulation.CURES)
def test_one_threshold_takes_a_machine_down_at_most_four_times(cure):
    for fault in faults.corpus(3, 5, [faults.one_threshold]):
        searched = simulation.search(fault, cure=cure, fatal=True)
        finding = searched.finding
        assert finding.smallest.size == fault.least and searched.failing <= 4
        assert bool(finding.cures) == (cure != "none") and finding.skipped == ("confirmation",)
        assert finding.rule is None and finding.does_not_matter == ()


def test_slow_passes_are_spent_sparingly():
    fault = faults.Fault("linear", (512, 4000, 3000), lambda d: d[1] >= 2300 and d[2] >= 1100, 0, {1, 2})
    searched = simulation.search(fault, cure="dtype", cost=20, prices=simulation.Prices(fork=0.5))
    assert searched.finding.rule == "b from 2300 up and c from 1100 up" and len(searched.finding.cures) == 2
    assert len(searched.outcomes) <= 180 and sum(not outcome.forked for outcome in searched.outcomes) <= 6


def test_shared_passes_find_a_narrow_island_and_fresh_ones_bear_it_out():
    for fault in faults.corpus(1, 3, [faults.narrow_island]):
        searched = simulation.search(fault, reuse=True)
        assert searched.finding.smallest.size == fault.least and searched.finding.confirmed
        assert 0 < sum(outcome.passed and not outcome.shared for outcome in searched.outcomes) <= 40


def test_times_that_climb_into_the_deadline_are_slow():
    def fault(c):
        seconds = c.dims["n"] / 100
        return Outcome("hang", timed_out=True, seconds=30) if seconds > 30 else Outcome("pass", seconds=seconds)

    found = search(case(n=9000), fault, limit=30)
    assert found.finding.verdict == "slow" and 3000 < found.dims["n"] <= 3000 * 1.25 and not found.finding.rule


def test_times_that_climb_in_coarse_steps_are_slow_too():
    def fault(c):
        seconds = c.size / 15
        return Outcome("hang", timed_out=True, seconds=1) if seconds > 1 else Outcome("pass", seconds=seconds)

    assert search(case(m=4, n=4), fault, limit=1).finding.verdict == "slow"


@given(st.sets(st.integers(0, 29), min_size=1, max_size=4))
def test_the_least_subset(needed):
    assert least_subset(range(30), lambda kept: needed <= set(kept), lambda: 75) == sorted(needed)


def test_a_step_may_turn_out_to_be_needless_only_at_the_smallest_size():
    def fault(chain):
        n = chain.steps[-1].dims.get("n", 0)
        return n >= 5 if len(chain.steps) == 2 else n == 5

    finding = search(sequence([case(rows=4), case(n=40)]), fault).finding
    assert finding.smallest.axes == {"1.n": 5} and finding.confirmed


def test_a_sequence_shrinks_to_its_steps_and_then_to_their_dims():
    steps = [Case(f"op{n}", {"n": 500}, {}, {}) for n in range(8)]

    def fault(c):
        sizes = {step.op: step.dims["n"] for step in c.steps}
        hangs = sizes.get("op1", 0) > 40 and "op5" in sizes
        return Outcome("hang", step=list(sizes).index("op5") + 1) if hangs else PASS

    finding = search(sequence(steps), fault).finding
    assert [(step.op, step.dims["n"]) for step in finding.smallest.steps] == [("op1", 41), ("op5", 1)]
    assert finding.rule == "1.n from 41 up"


@pytest.mark.parametrize(
    "names",
    [
        ("/tmp/tmp.sTeSdPlEK", "/tmp/tmp.aB3"),
        ("0a1b2c3d-ffff-1111-2222-3333444455aa", "deadbeef-0000-abcd-2222-333344445555"),
        ("9f8e7d6c5b4a", "aaaa0000bbbb"),
        ("-123456789.5 bytes", "1 bytes"),
    ],
)
def test_the_same_failure_ignores_names_that_differ_by_chance(names):
    assert same_failure(*(Outcome("error", message=f"fault in {name} today") for name in names))
