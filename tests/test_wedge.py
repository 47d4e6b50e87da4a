"""A simulated device that stays bad, and a process that really outlives SIGKILL."""

import subprocess
import sys
from pathlib import Path

import pytest
from harness import alive, as_json, calls, journal, probes, program, started, wait_until

WEDGES = "if n > 700: open('wedged', 'w').close()\nsys.exit(os.path.exists('wedged'))"
SEARCH = ("run", "--dim", "n=1000", "--control", "test ! -e wedged", "--recover-timeout", 1, "--out", "out")
HOLDER = """
import ctypes, sys, time
PTRACE_SEIZE, PTRACE_O_TRACEEXIT = 0x4206, 0x40
print(ctypes.CDLL(None).ptrace(PTRACE_SEIZE, int(sys.argv[1]), 0, PTRACE_O_TRACEEXIT), flush=True)
time.sleep(300)
"""


def test_a_device_that_stays_bad_gives_no_false_smallest_case():
    ran = as_json(*SEARCH, "--", program(WEDGES), "{n}")
    assert (ran.code, ran.finding["smallest"]["dims"], ran.finding["complete"]) == (3, {"n": 1000}, False)
    assert "hangbisect resume out" in ran.err and Path(ran.finding["repro"]).exists()
    assert as_json("resume", "out").code == 3
    assert len(calls()) == 1
    assert as_json("resume", "out", "--recover", "rm wedged").finding["smallest"]["dims"] == {"n": 701}


def test_recover_lets_the_search_finish_and_a_wedge_makes_it_more_careful():
    ran = as_json(*SEARCH, "--recover", "rm wedged", "--", program(WEDGES), "{n}")
    assert (ran.code, ran.finding["smallest"]["dims"], ran.finding["complete"]) == (1, {"n": 701}, True)
    assert {case["dims"]["n"] for case, outcome in probes() if outcome["verdict"] != "pass"} == {1000, 701}


def test_a_device_that_comes_back_by_itself_is_waited_for():
    control = "test ! -e wedged || { rm wedged; false; }"
    ran = as_json("run", "--dim", "n=690..705", "--control", control, "--out", "out", "--", program(WEDGES), "{n}")
    assert (ran.code, ran.finding["smallest"]["dims"]) == (1, {"n": 701})
    assert any(record["type"] == "wedge" for record in journal())


def test_without_a_control_a_case_that_passed_serves_as_one():
    fault = program(
        "if len(open('calls.log').readlines()) > 5 and not os.path.exists('fixed'): sys.exit(1)\nsys.exit(n > 700)"
    )
    ran = as_json("run", "--dim", "n=1000", "--recover-timeout", 1, "--out", "out", "--", fault, "{n}")
    assert (ran.code, ran.finding["confirmed"]) == (3, False) and "passed before, and now fails" in ran.json[
        "reason"
    ]
    assert as_json("resume", "out", "--recover", "touch fixed").finding["smallest"]["dims"] == {"n": 701}


@pytest.mark.parametrize("control", ["no-such-command", "false"])
def test_a_control_command_that_never_passed_is_named_at_once(control):
    ran = as_json("run", "--control", control, "--recover-timeout", 900, "--", "true")
    assert ran.code == 125 and "--control" in ran.json["reason"]


@pytest.mark.slow
def test_a_process_that_outlives_sigkill_ends_the_run():
    any_tracer = "import ctypes\nctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)\n"
    fault = program(f"{any_tracer}open('ready', 'w').close()\ntime.sleep(600)")
    with started("run", "--json", "--timeout", 5, "--recover-timeout", 1, "--out", "out", "--", fault) as tool:
        wait_until(Path("ready").exists)
        victim = calls()[0][1]
        with subprocess.Popen([sys.executable, "-c", HOLDER, str(victim)], stdout=subprocess.PIPE) as holder:
            try:
                if holder.stdout.readline() != b"0\n":
                    pytest.skip("ptrace is not allowed here")
                _, err = tool.communicate(timeout=120)
                assert tool.returncode == 3 and f"process {victim} outlives SIGKILL" in err
                assert alive(victim) and as_json("resume", "out").code == 3
            finally:
                holder.kill()
    wait_until(lambda: not alive(victim))
    assert as_json("resume", "out", "--max-hangs", 1).code == 1


def test_a_start_that_passed_by_luck_does_not_serve_as_the_control():
    fault = program("sys.exit(n > 700 and len(open('calls.log').readlines()) > 1)")
    ran = as_json("run", "--dim", "n=1000", "--tries", 3, "--max-hangs", 2, "--", fault, "{n}")
    assert (ran.code, ran.json["status"], ran.finding["verdict"]) == (1, "budget", "error")
