"""Spares, with real processes. Every fault is SIMULATED, and a sleep in the setup stands for a GPU's start."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from fake_supervisor import HANG, PASS, FakeSupervisor, error
from harness import NO_CPU_FLAGS, alive, as_json, calls, cures, journal, probes, program, simulate_reboot
from harness import started, wait_until, write

# Each process that has run the setup is listed in `started`. `others()` gives those that are still alive.
SLOW_START = """
    import builtins, os, time
    with open("started", "a") as listed:
        print(os.getpid(), file=listed)
    def others():
        pids = [pid for pid in map(int, open("started")) if pid != os.getpid()]
        return [pid for pid in pids if os.path.exists(f"/proc/{pid}/fd/1")]
    builtins.others = others
    time.sleep(0.2)
"""


def options(*more, setup=SLOW_START):
    return "--dim", "n=24", "--setup", write("setup.py", setup), "--out", "out", *NO_CPU_FLAGS, *more


def search(body, *more, **named):
    return as_json("run", *options(*more, **named), "--", program(body), "{n}")


def started_pids():
    return list(map(int, Path("started").read_text().split())) if Path("started").exists() else []


@pytest.mark.parametrize("more", [(), ("--cold",)])
def test_each_spare_serves_one_case_and_none_is_alive_at_the_start_or_the_confirmation(more):
    ran = search("print(n, *others(), file=open('beside', 'a'), flush=True)\nassert n < 7, 'too big'", *more)
    assert (ran.finding["smallest"]["dims"], ran.finding["confirmed"]) == ({"n": 7}, True)
    assert len({pid for _, pid in calls()}) == len(calls()) and not any(map(alive, started_pids()))
    runs = [list(map(int, line.split())) for line in Path("beside").read_text().splitlines()]
    failing = [index for index, (n, *_) in enumerate(runs) if n >= 7]
    assert (runs[failing[0]], runs[failing[-1]]) == ([24], [7])
    assert sum(outcome.get("spare", False) for _, outcome in probes()) >= 3
    # What had started before a failure serves no case after it.
    for index in failing:
        assert set(runs[index][1:]).isdisjoint(pid for _, pid in calls()[index:])
    stack = next(outcome["stack"] for _, outcome in probes() if outcome.get("spare") and "stack" in outcome)
    assert 'File "repro.py"' in stack and "hangbisect" not in stack.replace(str(Path.cwd()), "")


def test_spares_can_be_turned_off():
    search("sys.exit(3 if others() else n > 1)", "--no-spares", "--dim", "n=3")
    assert {outcome.get("status") for _, outcome in probes()} == {None, 1}
    assert len(started_pids()) == len(calls())


def test_a_fault_that_needs_another_live_process_is_not_the_repro():
    ran = search("sys.exit(n >= 7 or (n > 1 and bool(others())))", "--dim", "n=9")
    assert (ran.finding["smallest"]["dims"], ran.finding["confirmed"]) == ({"n": 7}, True)
    assert ran.err.count("Going on without spares") == 1
    assert not any(outcome.get("spare") for _, outcome in probes()[-10:])


def test_a_python_for_the_flags_to_be_tried_is_started_ahead(monkeypatch):
    write("slow/sitecustomize.py", "import sys, time\nif 'FIX' in __import__('os').environ: time.sleep(0)")
    ran = search("sys.exit(n >= 7 and 'FIX' not in os.environ)", "--flag", "FIX=1")
    assert cures(ran.finding) == [{"FIX": "1"}]
    assert next(outcome for case, outcome in probes() if case["env"]).get("spare")


def test_a_kill_leaves_no_spare_and_a_reboot_is_blamed_on_the_case_alone():
    fault = program("time.sleep(600 * (len(others()) > 1 and not os.path.exists('resumed')))\nsys.exit(n >= 7)")
    slow = "import os, time\ntime.sleep(0.5 * (len(open('calls.log').readlines()) > 2))\n"
    write(fault, fault.read_text().replace("time.sleep(600", f"exec({slow!r})\ntime.sleep(600"))
    with started("run", *options("--timeout", 500, "--hang-cost", 8), "--", fault, "{n}") as tool:
        wait_until(lambda: sum(map(alive, started_pids())) > 2)
        os.kill(tool.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(alive, started_pids())))
    in_flight = {record["id"] for record in journal() if record["type"] == "start"}
    in_flight -= {record["id"] for record in journal() if record["type"] == "end"}
    assert len(in_flight) <= 1
    simulate_reboot()
    write("resumed", "")
    as_json("resume", "out", "--max-time", 0.01)
    assert {r["id"] for r in journal() if r["type"] == "end" and r["outcome"].get("fatal")} == in_flight
