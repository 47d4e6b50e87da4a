"""When a remedy counts as confirmed, on SIMULATED faults that come and go. No process runs."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from searching import FLAGS, case, prepared

from benchmarks import luck
from hangbisect.model.case import Change
from hangbisect.model.outcome import Outcome
from hangbisect.search.luck import Tally, chance_of_luck, runs_needed
from hangbisect.search.search import Search
from hangbisect.search.space import Space, effort_for_a_program


@pytest.mark.parametrize(
    "tally",
    [
        Tally(1, 1, 1000, 0, failed_again=False),  # it came once
        Tally(5, 5, 1000, 0, failed_again=False),  # it may have gone by itself
        Tally(5, 5, 1000, 1, failed_again=True),  # it came with the remedy too
    ],
)
def test_what_no_number_of_passes_confirms(tally):
    assert chance_of_luck(tally) == 1


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 6), st.integers(0, 20), st.integers(0, 20), st.sampled_from([0.05, 0.001]))
def test_the_runs_that_are_asked_for_are_enough_and_no_pass_is_spare(failures, other_runs, passes, risk):
    tally = Tally(failures + other_runs, failures, passes)
    needed = runs_needed(tally, risk, 20, float("inf"))
    failed_again = Tally(needed.failures, needed.failures, failed_again=True)
    assert chance_of_luck(tally + failed_again + Tally(runs_with=needed.passes)) <= risk
    assert not needed.passes or chance_of_luck(tally + failed_again + Tally(runs_with=needed.passes - 1)) > risk


def test_programs_that_fail_at_random_are_seldom_confirmed_and_keep_to_their_runs():
    rng = random.Random(1)
    endings = [luck.program(rng, rng.uniform(0.2, 0.8), has_a_cure=False) for _ in range(100)]
    assert sum(ending.confirmed for ending in endings) <= 5 and max(ending.runs for ending in endings) <= 12


def test_a_steady_program_is_confirmed_within_five_failing_runs():
    rng = random.Random(1)
    endings = [luck.program(rng, 1, has_a_cure=True) for _ in range(40)]
    assert all(ending.confirmed and ending.true and ending.failing <= 5 for ending in endings)


@pytest.mark.parametrize(("has_a_cure", "least", "most"), [(False, 0, 1), (True, 27, 30)])
def test_a_replay_that_fails_now_and_then(has_a_cure, least, most):
    rng = random.Random(1)
    endings = [luck.replayed_case(rng, rng.uniform(0.1, 0.5), has_a_cure) for _ in range(30)]
    assert least <= sum(ending.confirmed for ending in endings) <= most


def remedy_for(fault):
    searched = prepared(case(), fault)
    return searched.search.find_workaround(lambda _: [list(FLAGS)]), searched


def test_a_failure_that_goes_away_by_itself_has_no_cure():
    failures = iter([True])
    remedy, _ = remedy_for(lambda _: next(failures, False))
    assert (remedy.change, remedy.is_confirmed, remedy.has_gone) == (None, False, True)


def test_a_machine_that_went_down_does_not_go_down_twice():
    remedy, searched = remedy_for(lambda c: "F3" not in c.env and Outcome("hang", fatal=True))
    assert "F3" in remedy.change.env and not remedy.is_confirmed and searched.failures == 1


def test_no_remedy_is_tried_on_a_start_that_passes():
    remedy, searched = remedy_for(lambda _: False)
    assert (remedy.change, len(searched.log)) == (None, 1)


def test_a_group_too_large_to_narrow_in_the_runs_that_are_left_is_confirmed_whole():
    group, runs = [Change({f"F{n}": "1"}, {}) for n in range(60)], []

    def probe(case, strictness):
        runs.append(case)
        return Outcome("pass" if "F7" in case.env else "crash")

    effort = effort_for_a_program(lambda: 11 - len(runs), confirm=True, earlier=Tally())
    remedy = Search(case(), Space(), probe, effort).find_workaround(lambda _: [group])
    assert (remedy.is_confirmed, remedy.is_narrowed, len(remedy.change.env)) == (True, False, 60)
