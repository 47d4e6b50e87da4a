"""Faults that come at a count or by chance. All are SIMULATED."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import NO_CPU_FLAGS, as_json, journal, planted, simulate_reboot, started, wait_until, write

from benchmarks import late
from hangbisect.search.recurrence import Recurrence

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
