"""Rules, and the dims that matter."""

import re

import pytest
from searching import HANG, UNSUPPORTED, case, of_dims, search

from hangbisect.model.case import Case
from hangbisect.model.outcome import Outcome


@pytest.mark.parametrize(
    ("start", "fault", "words", "matters"),
    [
        ({"m": 3840, "k": 999}, lambda m, k: m > 2048, "m from 2049 up", "m"),
        ({"m": 64, "k": 64}, lambda m, k: m > 42 and k > 42, "m from 43 up and k from 43 up", "mk"),
        ({"m": 9000, "k": 12000}, lambda m, k: m * k >= 2**26, "when m x k reaches 2^26", "mk"),
        ({"m": 1001, "k": 64}, lambda m, k: m % 8 != 0, "at any size, but not with m at multiples of 8", "m"),
        (
            {"m": 4096, "k": 9},
            lambda m, k: m > 99 and m % 16 == 0,
            "m from 112 up, and only with m at multiples of 16",
            "m",
        ),
        ({"m": 64, "k": 64}, lambda m, k: m == k > 42, "when m equals k, with k from 43 up", "mk"),
        ({"m": 900, "k": 500}, lambda m, k: m > k, "when m is greater than k", "mk"),
        ({"s": 4096, "h": 16}, lambda s, h: s * s * h >= 10**6, "when s x s x h reaches a limit between", "sh"),
        ({"m": 2000, "n": 1500}, lambda m, n: m + n >= 700, "when m + n reaches 700", "mn"),
        ({"m": 2000, "n": 1500}, lambda m, n: m >= 100 or n >= 50, "m from 100 up or n from 50 up", "mn"),
        ({"m": 2000, "n": 1500}, lambda m, n: m - n >= 100, "when m - n reaches 100", "mn"),
        (
            {"m": 5000, "n": 30},
            lambda m, n: m >= 100 and m % 64 != 0,
            "m from 100 up, but not with m at multiples of 64",
            "m",
        ),
        ({"b": 70000, "h": 8}, lambda b, h: b * h > 65535, "when b x h reaches 2^16", "bh"),
        ({"h": 70, "w": 70}, lambda h, w: h * w > 1600, "when h x w reaches a limit between 1601 and", "hw"),
    ],
)
def test_the_rule_is_true_and_so_is_what_matters(start, fault, words, matters):
    found = search(case(**start), of_dims(fault))
    finding = found.finding
    assert finding.rule.startswith(words)
    assert finding.matters == tuple(matters)
    assert finding.does_not_matter == tuple(dim for dim in start if dim not in matters)
    assert all(eval(finding.condition, {"dims": c.dims}) == outcome.failed for c, outcome in found.log)
    assert not finding.nearest_working or not fault(**finding.nearest_working.dims)


def test_the_nearest_pass_changes_the_start_as_little_as_the_rule_allows():
    assert search(case(m=1001, k=64), of_dims(lambda m, k: m % 8)).finding.nearest_working == case(m=1000, k=64)


@pytest.mark.parametrize("top", [4096, 7000])
def test_where_no_rule_survives_the_sizes_are_given(top):
    found = search(case(m=top, n=64), of_dims(lambda m, n: 90 <= m <= 130 or 500 <= m <= 600 or m >= 3000))
    assert found.dims == {"m": 90, "n": 1} and found.finding.condition is None
    assert re.search(rf"m failed at 90, .*{top}, and passed at 89, ", found.notes)
    assert 2700 < found.finding.nearest_working.dims["m"] < 3000


def test_nothing_is_claimed_of_dims_that_cannot_move_alone():
    found = search(
        case(d0=70000, d1=320, d2=256), of_dims(lambda d0, d1, d2: UNSUPPORTED if d1 != d2 + 64 else d0 > 65535)
    )
    finding = found.finding
    assert (finding.rule, finding.matters, finding.does_not_matter) == ("d0 from 65536 up", ("d0",), ())
    assert "d1" in found.notes and "d2" in found.notes
    assert sum(outcome == UNSUPPORTED for _, outcome in found.log) <= 50


def test_dims_that_must_be_equal_move_together_and_neither_is_said_to_matter():
    found = search(case(a=900, b=900, c=50), of_dims(lambda a, b, c: UNSUPPORTED if a != b else a >= 300))
    assert found.dims == {"a": 300, "b": 300, "c": 1} and found.finding.rule == "a from 300 up"
    assert (found.finding.matters, found.finding.does_not_matter) == ((), ("c",))


def test_the_name_of_a_dim_stays_text_in_the_condition():
    name = "'] or boom or dims[\"\\\n{"
    rule = search(Case("simulated", {name: 90}, {}, {}), lambda c: c.dims[name] > 7).search.conclusion().rule
    assert [eval(rule.expression, {"dims": {name: n}}) for n in (7, 8)] == [False, True]
    assert rule.holds({name: 8}) and not rule.holds({name: 7})


def test_where_nothing_passes_it_says_that_a_dead_device_looks_the_same():
    found = search(case(m=50, n=60), lambda c: HANG)
    assert found.finding.rule == "at the least size of every dim" and "fails everything" in found.notes


def test_sizes_that_a_program_refuses_with_an_error_of_its_own_cost_no_rule():
    refusal = Outcome("error", message="n must be at least 16", status=2)
    found = search(case(m=1000, n=50), lambda c: refusal if c.dims["n"] < 16 else c.dims["m"] >= 100)
    assert found.dims == {"m": 100, "n": 16} and found.finding.rule == "m from 100 up"


def test_a_rule_is_not_stated_over_failures_that_a_shared_process_hides():
    def fault(c, strictness):
        fails = c.dims["m"] >= 3000 or (strictness.fresh and 300 <= c.dims["m"] <= 1500)
        return Outcome("hang" if fails else "pass", shared=not strictness.fresh)

    assert search(case(m=4000), fault, reuse=True).finding.rule != "m from 3000 up"
