"""Spares, with real processes. Every fault is SIMULATED, and a sleep in the setup stands for a GPU's start."""

import contextlib
import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from fake_supervisor import HANG, PASS, FakeSupervisor, error
from harness import (
    NO_CPU_FLAGS,
    alive,
    as_json,
    calls,
    cures,
    journal,
    probes,
    program,
    simulate_reboot,
    started,
    wait_until,
    write,
)

from hangbisect.report import terminal
from hangbisect.under_test.common.protocol import ProcessState

# Each process that has run the setup is listed in `started`. `others()` gives those that are still alive.
SLOW_START = """
    import builtins, os, time
    with open("started", "a") as listed:
        print(os.getpid(), file=listed)
    def others():
        pids = [pid for pid in map(int, open("started")) if pid != os.getpid()]
        return [pid for pid in pids if os.path.exists(f"/proc/{pid}/fd/1")]
    builtins.others = others
    time.sleep(0.25)
"""


def options(*more, start=24):
    return "--dim", f"n={start}", "--setup", write("setup.py", SLOW_START), "--out", "out", *NO_CPU_FLAGS, *more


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
    search("sys.exit(3 if others() else n > 1)", "--no-spares", start=3)
    assert {outcome.get("status") for _, outcome in probes()} == {None, 1}
    assert len(started_pids()) == len(calls())


def test_a_fault_that_needs_another_live_process_is_not_the_repro():
    ran = search("sys.exit(n >= 7 or (n > 1 and bool(others())))", start=9)
    assert (ran.finding["smallest"]["dims"], ran.finding["confirmed"]) == ({"n": 7}, True)
    assert ran.err.count("Going on without spares") == 1
    assert not any(outcome.get("spare") for _, outcome in probes()[-10:])


def test_a_python_for_the_flags_to_be_tried_is_started_ahead():
    ran = search("sys.exit(n >= 7 and 'FIX' not in os.environ)", "--flag", "FIX=1", "--no-confirm")
    assert cures(ran.finding) == [{"FIX": "1"}]
    assert next(outcome for case, outcome in probes() if case["env"]).get("spare")


def test_a_kill_leaves_no_spare_and_a_reboot_is_blamed_on_the_case_alone():
    fault = program("time.sleep(600 * (len(open('calls.log').readlines()) == 5))\nsys.exit(n >= 20)")
    with started("run", *options("--timeout", 500), "--", fault, "{n}") as tool:
        wait_until(lambda: len(calls()) == 5 and sum(map(alive, started_pids())) > 2)
        os.kill(tool.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(alive, started_pids())))
    simulate_reboot()
    as_json("resume", "out", "--max-time", 0.01)
    ((case, outcome),) = [probe for probe in probes() if probe[1].get("fatal")]
    assert case["dims"]["n"] == calls()[4][0] and outcome["message"].endswith("ran beside spare processes")


FAILS_AT_EXIT = """
    import atexit, sys
    @atexit.register
    def fail_with_five_rows():
        if f"randn({5}, 64" in open(sys.argv[0]).read():
            os._exit(7)
"""


def test_the_next_case_of_a_list_waits_for_the_exit_handlers_of_a_spare():
    cases = (f'[[case]]\nop = "softmax"\nshape = "{rows}x64"' for rows in range(1, 6))
    shapes = write("shapes.toml", "\n".join(["version = 1", *cases]))
    setup = write("setup.py", SLOW_START + FAILS_AT_EXIT)
    as_json("scan", shapes, "--setup", setup, "--out", "out", "--max-hangs", 1)
    outcomes = [outcome for case, outcome in probes() if case["op"] == "softmax"]
    assert [outcome["verdict"] for outcome in outcomes[:5]] == [*["pass"] * 4, "error"]
    assert all(outcome.get("spare") for outcome in outcomes[3:5]) and not any(map(alive, started_pids()))


# The rest run against a SIMULATED supervisor.

SLOW = replace(PASS, start_up=0.5, wall=0.6)


def failing_above(limit):
    return lambda case: (
        replace(HANG, start_up=0.5) if any(part.dims["cols"] > limit for part in case.parts) else SLOW
    )


def most_spares(fake):
    return max(
        count for _, request in fake.runs for count in [0, *(n for kind, n in request.spares or () if kind.opening)]
    )


def test_no_spare_is_kept_where_a_process_starts_at_once():
    fake = FakeSupervisor(lambda case: case.dims["cols"] > 700)
    fake.cases("softmax", "3000")
    assert most_spares(fake) == 0


@pytest.mark.parametrize(
    ("facts", "most"),
    [({"cuda": "12.8"}, 3), ({"rocm": "7.1"}, 2), ({"cuda": "12.8", "gpu_memory": 4 * 2**30 + 2**20}, 1)],
)
def test_there_are_fewer_on_rocm_and_on_a_small_card(facts, most):
    control = replace(PASS, facts=json.dumps({"device": "cuda:0", **facts}))
    fake = FakeSupervisor(failing_above(700), control=lambda case: control, cores=16)
    fake.cases("softmax", "3000", device="cuda")
    assert most_spares(fake) == most
    assert any(request.may_linger for _, request in fake.runs) == ("cuda" in facts)
    (opening,) = {request.takes.opening for _, request in fake.runs if request.takes} - {""}
    assert "set_device" in opening and ("torch.ones" in opening) == ("cuda" in facts)


def test_a_timed_run_is_alone_and_a_workaround_runs_in_a_fork_of_its_own_host():
    fake = FakeSupervisor(lambda case: HANG if case.choices["dtype"] == "fp16" and not case.files else SLOW)
    fake.cases("linear", "64x64", options={"dtype": "fp16"})
    timed = [outcome for case, outcome in probes() if case.get("params", {}).get("verify")]
    assert most_spares(fake) and timed and all(outcome.get("alone", True) for outcome in timed)
    assert all(request.has_workaround and not request.takes for case, request in fake.runs if case.files)


@pytest.mark.parametrize("failure", [HANG, error("torch.OutOfMemoryError: out of memory"), error("busy", "init")])
def test_a_listed_case_that_fails_only_beside_spares_passes(failure):
    fake = FakeSupervisor(lambda case: failure if case.dims.get("cols") == 5 and fake.spares else SLOW)
    result = fake.cases("softmax", *map(str, range(1, 9)))
    assert (result.verdict, sum("without spares" in note for note in fake.notes)) == ("pass", 1)
    assert most_spares(fake) and not fake.runs[-2][1].spares


@pytest.mark.parametrize("confirm", [True, False])
def test_the_report_says_how_its_cases_ran(confirm):
    result = FakeSupervisor(failing_above(700)).cases("softmax", "3000", confirm=confirm)
    beside = sum(not outcome.get("alone", True) for case, outcome in probes() if case["op"] != "control")
    assert 0 < beside == result.isolation.beside_spares < result.probes.total
    report = Path("out/report.md").read_text()
    assert f"{beside} ran beside spare processes" in report and ("was not confirmed alone" in report) != confirm


def test_a_search_that_is_stopped_gives_no_case_that_has_passed_alone():
    def rule(case):
        if len(passes_alone) == 2:
            raise KeyboardInterrupt
        if case.dims["cols"] == 41 and not fake.spares:
            passes_alone.append(case)
        return failing_above(40 if fake.spares else 700)(case)

    passes_alone, fake = [], FakeSupervisor(rule)
    with contextlib.suppress(KeyboardInterrupt):
        fake.cases("softmax", "3000")
    assert json.loads(Path("out/result.json").read_text())["findings"][0]["smallest"]["dims"]["cols"] == 3000
    passes_alone = [None] * 3
    (finding,) = fake.resume().findings
    assert finding.smallest.dims["cols"] == 701 and "failed only beside spare processes" in finding.notes[0]
    assert [other.case.dims["cols"] for other in finding.also_seen] == [41]


def test_a_fault_that_spares_hide_is_found_and_said_to_be_hidden():
    fake = FakeSupervisor(lambda case: SLOW if fake.spares else failing_above(700)(case))
    (finding,) = fake.cases("softmax", "3000").findings
    assert (finding.smallest.dims["cols"], finding.confirmed) == (
        701,
        True,
    ) and "hides this fault" in finding.notes[0]


@pytest.mark.parametrize("limit", [7, 100])
def test_a_list_warns_of_passes_beside_spares_unless_they_also_passed_alone(limit):
    fake = FakeSupervisor(lambda case: SLOW if fake.spares else failing_above(limit)(case))
    result = fake.cases("softmax", *map(str, range(1, 9)), shrink=False)
    assert {row.verdict for row in result.cases} == {"pass"}
    assert (result.verdict, "--no-spares" in terminal.render(result)) == (
        ("hang", True) if limit < 8 else ("pass", False)
    )


def test_a_spare_that_will_not_die_stops_the_run_and_no_case_is_blamed():
    fake = FakeSupervisor(failing_above(700))
    fake.stuck_spare = ProcessState(4242, 1, "D", "kfd_open")
    result = fake.cases("softmax", "3000")
    assert result.status == "wedged" and "spare process 4242" in result.reason
    assert result.findings[0].smallest.dims["cols"] == 701 and not result.findings[0].confirmed
    assert not any(record["type"] == "wedge" for record in journal())


def test_flags_that_cure_are_narrowed_in_pythons_that_were_started_ahead():
    fake = FakeSupervisor(lambda case: SLOW if "F2" in case.env else failing_above(700)(case), cores=16)
    result = fake.cases("softmax", "3000", flags=tuple((f"F{n}", "1") for n in range(7)))
    assert result.findings[0].cures[0].env == {"F2": "1"}
    narrowing = [outcome for case, outcome in probes() if "F0" in case["env"] and len(case["env"]) < 6]
    assert len(narrowing) == 4 and all(outcome.get("spare") for outcome in narrowing)


@pytest.mark.parametrize("ops", [5, 25])
def test_a_shared_process_that_hangs_after_so_many_ops_does_not_hide_the_threshold(ops):
    def rule(case):
        is_too_large = case.dims["out"] >= 2500 and case.dims["in"] >= 1300 and case.choices["dtype"] == "fp16"
        return HANG if (is_too_large and not case.files) or fake.ops_in_the_shared_process > ops else SLOW

    fake = FakeSupervisor(rule)
    result = fake.cases("linear", "3840x2560", options={"dtype": "fp16"}, reuse_process=True)
    (finding,) = result.findings
    assert (finding.smallest.dims, finding.confirmed) == ({"batch": 1, "tokens": 1, "out": 2500, "in": 1300}, True)
    assert result.probes.failing <= 16 and "failed only in a process that other cases had used" in finding.notes[0]
