"""Faults that come and go, stray failures, and shortcuts that mislead."""

import random

import pytest
from searching import FLAGS, case, search

from benchmarks import faults, simulation
from hangbisect.model.outcome import Outcome


def test_the_confirmation_is_a_second_failure_and_follows_the_cures_passes():
    found = search(case(n=100), lambda c: c.dims["n"] > 10 and "F2" not in c.env, remedies=FLAGS)
    assert found.finding.confirmed and found.cures == ["F2=1"] and found.finding.notes == ()
    assert [outcome.failed for c, outcome in found.log if c == case(n=11)] == [True, True]
    assert [c for c, outcome in found.log if outcome.failed][-1] == case(n=11)


def test_cures_without_a_confirmation_carry_a_caveat():
    found = search(case(n=100), lambda c: c.dims["n"] > 10 and "F0" not in c.env, remedies=FLAGS[:1], confirm=False)
    assert found.cures == ["F0=1"] and found.finding.skipped == ("confirmation",) and "not confirmed" in found.notes


@pytest.mark.parametrize("failures", [1, 3, 5])
def test_a_fault_that_goes_away_is_said_to_and_has_no_cure(failures):
    left = iter([True] * failures)
    found = search(case(m=3000, n=900), lambda c: c.dims["m"] >= 700 and next(left, False), remedies=FLAGS)
    finding = found.finding
    assert not (finding.confirmed or finding.complete or finding.cures or finding.rule or finding.matters)
    assert "The fault has gone" in found.notes


@pytest.mark.parametrize(("stray", "rate"), [(0.01, 1), (0.05, 1), (0, 0.5), (0, 0.2)])
def test_strays_and_flakiness_are_told_apart_and_neither_misleads(stray, rate):
    rng = random.Random(3)
    for fault in faults.corpus(2, 11, [faults.one_threshold], faults.uniform_limit):
        luck = simulation.by_chance(rng, stray, rate)
        finding = simulation.search(fault, luck=luck, remedies=FLAGS[:2]).finding
        assert finding.smallest.size == fault.least and finding.confirmed and not finding.cures
        assert finding.failure_rate is None if rate == 1 else abs(finding.failure_rate - rate) < 0.4


def test_one_stray_does_not_displace_the_fault():
    strays = iter([True])
    found = search(case(n=5000), lambda c: c.dims["n"] >= 700 or (c.dims["n"] == 9 and next(strays, False)))
    assert found.dims == {"n": 700} and found.finding.rule == "n from 700 up" and "strays: 1 in all" in found.notes


def test_what_rested_on_short_deadlines_is_taken_back():
    def fault(c, strictness):
        if c.dims["n"] >= 900:
            return Outcome(
                "hang",
                timed_out=True,
                cut_short=not strictness.full_timeout,
                seconds=30 if strictness.full_timeout else 2,
            )
        if c.dims["n"] >= 100 and not strictness.full_timeout:
            return Outcome("hang", timed_out=True, cut_short=True, seconds=2)
        return Outcome("pass", seconds=5 if c.dims["n"] >= 100 else 0.1)

    found = search(case(n=1000), fault, limit=30, remedies=FLAGS)
    assert found.dims == {"n": 900} and found.finding.confirmed and found.finding.verdict == "hang"


@pytest.mark.parametrize("least_in_a_fork", [50, 10**9])
def test_forks_that_disagree_with_a_cold_start_are_taken_back(least_in_a_fork):
    ran = []

    def fault(c, strictness):
        forked = bool(ran) and not strictness.cold
        ran.append(c)
        return Outcome("hang" if c.dims["n"] >= (least_in_a_fork if forked else 700) else "pass", forked=forked)

    found = search(case(n=1000), fault)
    assert found.dims == {"n": 700} and found.finding.confirmed and found.finding.failure_rate is None


@pytest.mark.parametrize(("least_when_shared", "listed"), [(50, 1), (900, 0), (10**9, 0)])
def test_a_shared_process_that_disagrees_with_a_fresh_one_is_taken_back(least_when_shared, listed):
    def fault(c, strictness):
        shared = not (strictness.fresh or strictness.cold)
        return Outcome("hang" if c.dims["n"] >= (least_when_shared if shared else 700) else "pass", shared=shared)

    found = search(case(n=1000), fault, reuse=True)
    assert found.dims == {"n": 700} and found.finding.confirmed
    assert ["other cases had used" in other.message for other in found.finding.also_seen] == [True] * listed
