"""Faults that come at a count or by chance. All are SIMULATED."""

import os
import random
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from fake_supervisor import PASS, error
from harness import NO_CPU_FLAGS, as_json, journal, planted, simulate_reboot, started, wait_until, write
from searching import FLAGS, case

from benchmarks import late
from hangbisect.execution.case_verdict import Expectation, judge
from hangbisect.model.case import Loop
from hangbisect.model.outcome import LoopCount, Outcome
from hangbisect.search.loops import LoopedProbe
from hangbisect.search.recurrence import Recurrence
from hangbisect.search.search import Search
from hangbisect.search.space import ANY_SHORTCUT, Effort, Space

QUICK = ("--device", "cpu", "--out", "out", *NO_CPU_FLAGS)
GPU_ERROR = "raise RuntimeError('HIP error: unspecified launch failure')"


@pytest.mark.parametrize(
    ("failed_at", "pattern"),
    [
        ((300,), "unknown"),
        ((300, 300), "count"),
        ((10, 10), "unknown"),  # one time in ten does that often enough
        ((300, 340), "unknown"),
        ((12, 410, 188), "chance"),
    ],
)
def test_a_count_is_told_from_a_chance_only_where_the_failures_can(failed_at, pattern):
    assert Recurrence(failed_at).pattern == pattern


def test_the_interval_holds_the_true_rate_nine_times_in_ten():
    rng = random.Random(0)
    intervals = [Recurrence(tuple(round(rng.expovariate(1 / 200)) for _ in range(3))).interval for _ in range(500)]
    assert 430 <= sum(low <= 200 <= high for low, high in intervals) <= 470


@pytest.mark.parametrize("pattern", ["count", "chance"])
@pytest.mark.parametrize("has_a_cure", [True, False])
@pytest.mark.parametrize("seed", range(2))
def test_the_threshold_and_the_cure_are_found(pattern, has_a_cure, seed):
    conclusion, outcomes, threshold, _ = late.search(random.Random(seed), pattern, 700, has_a_cure)
    finding = conclusion.finding
    assert threshold <= finding.smallest.size <= 1.1 * threshold and finding.smallest.loop and finding.confirmed
    assert finding.cures_confirmed == has_a_cure and finding.late.pattern in (pattern, "unknown")
    assert finding.boundary == () and sum(outcome.failed for outcome in outcomes) <= 15


def counted(condition, action):
    """A fault in softmax's kernel. `n` counts the calls of the process that have over 40 columns."""
    count = "(n := globals().__setitem__('calls', globals().get('calls', 0) + 1) or calls)"
    return planted("_softmax", f"a[0].shape[-1] > 40 and {count} and {condition}", action)


def test_a_trace_says_how_often_the_op_had_passed_and_its_repro_loops_until_it_fails():
    app = write("app.py", "import torch\nx = torch.ones(1, 44)\nfor step in range(400): x.softmax(-1)")
    ran = as_json("trace", *QUICK, "--setup", counted("n == 300", GPU_ERROR), "--", "python", app)
    assert (ran.json["trace"]["suspect"]["passed_before"], ran.json["trace"]["reproduced"]) == (299, True)
    late_fault = ran.finding["late"]
    assert (late_fault["pattern"], set(late_fault["failed_at"]), ran.finding["confirmed"]) == ("count", {300}, True)
    repro = subprocess.run([sys.executable, "out/repro.py"], capture_output=True, text=True, timeout=120)
    assert "HIP error" in repro.stderr and repro.stdout.count("[repeat]") == 300


def test_soak_repeats_what_passes_and_each_repeat_has_the_deadline():
    options = ("softmax", "1x44", *QUICK, "--timeout", 3, "--no-shrink")
    fault = counted("n == 50", "time.sleep(600)")
    ran = as_json(*options, "--setup", fault, "--soak", 100)
    assert (ran.code, ran.case["verdict"], ran.case["repeats"]) == (1, "hang", 50)


def test_a_soak_that_passes_says_how_often():
    ran = as_json("softmax", "1x44", *QUICK, "--soak", 0.5)
    assert (ran.code, ran.case["verdict"]) == (0, "pass") and f"{ran.case['repeats']:,} repeats" in ran.case[
        "message"
    ]


def test_a_loop_that_took_the_machine_down_keeps_its_count():
    slow = counted("True", "time.sleep(0.05)")
    with started("softmax", "1x44", *QUICK, "--setup", slow, "--soak", 600, "--no-shrink") as tool:
        wait_until(lambda: any(record["type"] == "counted" for record in journal()))
        os.kill(tool.pid, signal.SIGKILL)
    last = [record for record in journal() if record["type"] == "counted"][-1]
    simulate_reboot()
    ran = as_json("resume", "out")
    assert (ran.case["verdict"], ran.case["repeats"]) == ("hang", last["count"]["repeats"])
    assert "or soon after" in Path("out/report.md").read_text()


@pytest.mark.parametrize(
    ("seen", "verdict", "repeats"),
    [
        (replace(error("torch.OutOfMemoryError: HIP out of memory"), count=LoopCount(200, 1)), "error", 200),
        (replace(error("torch.OutOfMemoryError: HIP out of memory"), count=LoopCount(1, 0)), "oom", 1),
        (replace(PASS, seconds=5, count=LoopCount(374, 8, slowest=200)), "slow", 200),
    ],
)
def test_a_leak_and_one_slow_repeat_are_failures_at_their_own_count(seen, verdict, repeats):
    outcome = judge(seen, Expectation(timeout=8, slow_after=2))
    assert (outcome.verdict, outcome.count.repeats) == (verdict, repeats)


def test_a_resumed_loop_goes_on_with_what_was_left_and_says_how_far_one_process_got():
    outcomes = [Outcome("interrupted", count=LoopCount(30, 3)), Outcome("pass", count=LoopCount(70, 7))]
    looped = LoopedProbe(lambda case, strictness: outcomes.pop(0), Loop(10), 100)
    outcome = looped(case(), ANY_SHORTCUT)
    assert [ran.loop.seconds for ran, _ in looped.runs] == [10, 7]
    assert outcome.count.repeats == 100 and outcome.message.startswith("at most 70 in one process")


def test_a_flag_that_only_makes_repeats_quicker_does_not_cure_a_fault_that_follows_the_time():
    def probe(case, strictness):
        each = 0.02 if case.env else 0.08
        repeats = min(case.loop.times, round(8 / each))
        return Outcome("pass" if repeats * each < 8 else "crash", count=LoopCount(repeats, repeats * each))

    search = Search(
        msgspec.structs.replace(case(), loop=Loop(20)), Space(remedies=FLAGS[:1]), probe, Effort(lambda: 75)
    )
    assert search.reproduce().failed
    search.run()
    assert (search.conclusion().finding.cures, search.conclusion().finding.did_not_help) == ((), FLAGS[:1])
