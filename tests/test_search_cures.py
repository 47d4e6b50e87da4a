"""Cures, and what is said to be no help."""

import math

import pytest
from searching import FLAGS, HANG, PASS, UNSUPPORTED, case, prepared, search

from hangbisect.model.case import Change
from hangbisect.model.outcome import Outcome

DTYPES = tuple(Change({}, {"dtype": value}) for value in ("fp16", "bf16", "fp32"))


def cured(start, fault, **options):
    searched = prepared(start, fault, **options)
    searched.search.find_cures()
    return searched


@pytest.mark.parametrize("needed", [{"F0"}, {"F5"}, {"F11"}, {"F0", "F11"}, {"F4", "F5"}])
def test_a_cure_of_one_or_two_flags_in_twelve(needed):
    found = search(case(n=100), lambda c: c.dims["n"] > 10 and not needed <= c.env.keys(), remedies=FLAGS)
    assert [set(cure.env) for cure in found.finding.cures] == [needed]
    assert not any(set(c.env) & needed for c in found.finding.did_not_help)
    assert found.failures <= 4 + 2 * len(needed)


def test_no_cure_costs_one_failure_beside_the_start_and_the_confirmation():
    found = cured(case(), lambda c: True, remedies=FLAGS)
    assert found.failures == 3 and found.finding.did_not_help == FLAGS and found.finding.confirmed


def test_the_failure_that_shows_no_cure_also_tests_the_rule():
    plain, with_flags = (search(case(n=900, k=9), lambda c: c.dims["n"] > 10, remedies=r) for r in ((), FLAGS))
    assert with_flags.failures == plain.failures and with_flags.finding.rule == "n from 11 up"


def test_each_value_of_a_choice_and_a_switch_can_cure():
    switch = Change({}, {}, {"tf32": False})

    def fault(c):
        return c.dims["n"] > 10 and c.choices["dtype"] == "fp16" and not c.switches

    found = search(case(None, {"dtype": "fp16"}, n=100), fault, remedies=(*DTYPES, switch, *FLAGS))
    assert found.cures == ["dtype bf16", "dtype fp32", "tf32=False"] and found.finding.did_not_help == FLAGS


@pytest.mark.parametrize("breakage", [Outcome("crash", "init"), UNSUPPORTED, HANG])
@pytest.mark.parametrize("spoiler", ["F0", "F11"])
def test_a_flag_that_breaks_things_hides_no_cure_and_is_not_judged(breakage, spoiler):
    def fault(c):
        return breakage if spoiler in c.env else c.dims["n"] > 10 and not {"F3", "F8"} & c.env.keys()

    found = search(case(n=100), fault, remedies=FLAGS)
    assert found.cures == ["F3=1", "F8=1"] and Change({spoiler: "1"}, {}) not in found.finding.did_not_help


def timed(seconds):
    def fault(c, strictness):
        deadline = 30 if strictness.full_timeout else 1.5
        if seconds(c) > deadline:
            return Outcome("hang", timed_out=True, cut_short=not strictness.full_timeout, seconds=deadline)
        return Outcome("pass", seconds=seconds(c))

    return fault


def test_a_cure_that_outlasts_the_short_deadline_is_found():
    fault = timed(lambda c: 2 if "F3" in c.env else math.inf if c.dims["n"] > 10 else 0.1)
    found = search(case(n=100), fault, remedies=FLAGS)
    assert found.cures == ["F3=1"] and found.finding.did_not_help == (*FLAGS[:3], *FLAGS[4:])


def test_a_remedy_that_outlasts_the_timeout_is_not_called_useless():
    fault = timed(lambda c: 40 if "F3" in c.env else math.inf if c.dims["n"] > 10 else 0.1)
    found = search(case(n=100), fault, remedies=FLAGS)
    assert found.finding.did_not_help == (*FLAGS[:3], *FLAGS[4:]) and "out of time with: F3=1." in found.notes


def test_a_cure_that_outlasts_the_timeout_only_on_the_start_is_not_called_useless():
    fault = timed(lambda c: c.dims["n"] / 30 if "F3" in c.env else math.inf if c.dims["n"] > 10 else 0.1)
    found = search(case(n=1000), fault, remedies=FLAGS)
    assert found.cures == [] and FLAGS[3] not in found.finding.did_not_help
    assert "the start fails or runs out of time, with: F3=1." in found.notes


def test_a_flag_that_causes_the_same_hang_hides_no_cure_where_no_case_passes():
    found = cured(
        case(), lambda c: "F2" in c.env or "F7" not in c.env, remedies=FLAGS, is_risky=FLAGS[1:3].__contains__
    )
    assert found.cures == ["F7=1"] and FLAGS[7] not in found.finding.did_not_help


def test_a_cure_that_cannot_run_on_a_small_case_is_tried_on_the_start():
    def fault(c):
        return UNSUPPORTED if "F4" in c.env and c.dims["n"] < 100 else c.dims["n"] > 10 and "F4" not in c.env

    assert search(case(n=100), fault, remedies=FLAGS[3:6]).cures == ["F4=1"]


def test_a_cure_must_reach_the_start():
    def fault(c):
        return c.dims["n"] > 10 * 4 ** len({"F1", "F2"} & c.env.keys())

    assert search(case(n=100), fault, remedies=FLAGS).cures == ["F1=1 and F2=1"]
    assert search(case(n=1000), fault, remedies=FLAGS).cures == []


def test_last_resorts_are_tried_alone_and_only_if_nothing_else_cures():
    options = {"remedies": FLAGS[:3], "last_resorts": FLAGS[3:6]}
    found = cured(case(), lambda c: "F4" not in c.env, **options)
    assert found.cures == ["F4=1"]
    assert {"+".join(c.env) for c, _ in found.log} == {"", "F0+F1+F2", "F3", "F4"}
    found = cured(case(), lambda c: not {"F1", "F4"} & c.env.keys(), **options)
    assert found.cures == ["F1=1"] and not any("F3" in c.env for c, _ in found.log)


def test_an_unsupported_start_is_a_finding_only_if_it_is_cured():
    start, remedies = case(None, {"dtype": "fp16"}, n=8), (DTYPES[2], *FLAGS)
    found = cured(
        start, lambda c: PASS if "F6" in c.env and c.choices == start.choices else UNSUPPORTED, remedies=remedies
    )
    assert (found.finding.verdict, found.cures, found.finding.confirmed) == ("unsupported", ["F6=1"], True)
    assert cured(start, lambda c: UNSUPPORTED, remedies=remedies).search.conclusion() is None


def test_a_fork_that_cannot_show_the_failure_makes_no_cure():
    ran = []

    def fault(c, strictness):
        forked = bool(ran) and not strictness.cold
        ran.append(c)
        return Outcome("pass" if forked else "hang", forked=forked)

    assert cured(case(None, {"dtype": "fp16"}), fault, remedies=DTYPES).cures == []


def test_a_remedy_that_the_user_named_is_tried_on_the_start_before_it_is_called_useless():
    def fault(c):
        return c.dims["n"] >= 100 and not ("F1" in c.env and c.dims["n"] == 1000)

    assert search(case(n=1000), fault, remedies=FLAGS, asked_for=FLAGS[:2]).cures == ["F1=1"]
    found = search(case(n=999), fault, remedies=FLAGS, asked_for=FLAGS[:2])
    assert sorted(map(str, found.finding.did_not_help)) == sorted(map(str, FLAGS))
