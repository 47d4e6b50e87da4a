"""Real processes that really hang, crash and get killed."""

import os
import pty
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
from harness import (
    COMMAND,
    NO_CPU_FLAGS,
    alive,
    as_json,
    calls,
    cures,
    journal,
    probes,
    program,
    started,
    wait_until,
    write,
)

from hangbisect.under_test.os import processes

ESCAPES = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGABRT, signal.SIG_IGN)
    if os.fork() == 0:
        os.setsid()
        if os.fork():
            os._exit(0)
        with open("calls.log", "a") as log:
            print(0, os.getpid(), file=log)
    time.sleep(600)
"""


def verdict_of(body, *options):
    return as_json("run", "--no-shrink", "--timeout", 2, "--out", "out", *options, "--", program(body))


@pytest.mark.parametrize(
    ("body", "verdict", "code", "message"),
    [
        ("pass", "pass", 0, ""),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crash", 1, "SIGSEGV"),
        ("raise ValueError('no good')", "error", 1, "ValueError: no good"),
        ("sys.exit(7)", "error", 1, "exit code 7"),
        ("sys.exit(125)", "unsupported", 125, ""),
        ("raise MemoryError", "oom", 125, "MemoryError"),
        ("os.close(1); os.close(2); time.sleep(600)", "hang", 1, "no answer"),
        ("while True: os.write(1, os.urandom(9999)); os.write(2, b'\\xff' * 9999)", "hang", 1, "no answer"),
        ("while True: print('[phase] op\\n[step] 1', flush=True)", "hang", 1, "no answer"),
    ],
)
def test_verdicts(body, verdict, code, message):
    ran = verdict_of(body)
    assert (ran.case["verdict"], ran.code) == (verdict, code)
    assert message in ran.case["message"]
    assert sum(path.stat().st_size for path in Path("out").iterdir()) < 100_000


def test_slow_is_a_finding():
    assert verdict_of("time.sleep(0.5)", "--slow-after", 0.2).finding["verdict"] == "slow"


def test_a_hang_comes_with_its_stack_and_state():
    finding = verdict_of("def stuck_here():\n    time.sleep(600)\nstuck_here()").finding
    assert "in stuck_here" in finding["stack"]
    assert finding["process"]["state"] == "S"
    assert any("sleep" in frame for frame in finding["processes"][0]["threads"][0]["native"])


def test_a_probe_that_stays_stopped_is_a_hang_in_the_end():
    assert verdict_of("os.kill(os.getpid(), signal.SIGSTOP)", "--timeout", 0.3).case["verdict"] == "hang"


def test_a_probe_that_resists_and_escapes_is_killed_whole():
    assert verdict_of(ESCAPES).case["verdict"] == "hang"
    assert len(calls()) == 2 and not any(alive(pid) for _, pid in calls())


def test_what_a_passing_probe_leaves_behind_is_killed_and_not_waited_for():
    ran = as_json("run", "--", "sh", "-c", "sleep 600 & echo 0 $! > calls.log")
    assert ran.code == 0 and not alive(calls()[0][1])


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_tool(signum):
    with started("run", "--timeout", 500, "--out", "out", "--", program(ESCAPES)) as tool:
        wait_until(lambda: len(calls()) == 2)
        tool.send_signal(signum)
        tool.wait(60)
    wait_until(lambda: not any(alive(pid) for _, pid in calls()))
    if signum != signal.SIGKILL:
        assert tool.returncode == 130
        assert journal()[-1] == {"type": "void", "id": 1, "why": "interrupted"}


@pytest.mark.parametrize("generation", [0, 1])
def test_nothing_outlives_either_process_of_a_supervisor_that_is_killed(generation):
    with started("run", "--timeout", 500, "--", program(ESCAPES)) as tool:
        wait_until(lambda: len(calls()) == 2)
        first = calls()
        os.kill(processes.descendants(tool.pid)[generation].id, signal.SIGKILL)
        wait_until(lambda: not any(alive(pid) for _, pid in first))


def test_a_probe_whose_host_dies_runs_once():
    fault = program(
        "if n == 9 and not os.path.exists('once'): open('once', 'w'); os.kill(os.getppid(), 9)\nsys.exit(n > 20)"
    )
    ran = as_json("run", "--dim", "n=100", "--out", "out", "--", fault, "{n}")
    assert ran.finding["smallest"]["dims"] == {"n": 21} and Path("once").exists()
    assert len(calls()) == sum(record["type"] == "start" for record in journal())


def test_a_deadline_holds_while_nobody_reads_the_link():
    app = program("while True: os.write(2, os.urandom(99999))")
    with started("trace", "--stop-after", 2, "--", "python", app) as tool:
        wait_until(calls)
        tool.send_signal(signal.SIGSTOP)
        wait_until(lambda: not alive(calls()[0][1]))


def test_cases_share_a_process_until_one_fails_and_the_setup_runs_once_in_each():
    setup = write("setup.py", "import os\nprint(os.getpid(), file=open('setups', 'a'), flush=True)")
    options = ("--dim", "n=300", "--reuse-process", "--setup", setup, *NO_CPU_FLAGS)
    finding = as_json("run", *options, "--", program("sys.exit(101 <= n <= 103 or n > 250)"), "{n}").finding
    setups = Path("setups").read_text().split()
    assert (finding["smallest"]["dims"], finding["confirmed"]) == ({"n": 101}, True)
    assert len(setups) == len(set(setups)) == len({pid for _, pid in calls()}) < len(calls()) / 2


def test_what_a_launcher_prints_is_never_a_message():
    launcher = write("launcher.sh", 'echo "@hangbisect 5"; echo \'@hangbisect ["Done", {}]\'; exec "$@"')
    assert as_json("run", "--launcher", f"sh {launcher}", "--", "true").code == 0


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full", "2>/dev/full", "| true"])
@pytest.mark.parametrize(("command", "code"), [("true", 0), ("false", 1)])
def test_output_that_cannot_be_written_leaves_the_exit_code_alone(redirection, command, code):
    line = f"set -o pipefail; {shlex.join(COMMAND)} run --no-shrink --out out -- {command} {redirection}"
    done = subprocess.run(["bash", "-c", line], capture_output=True, text=True)
    assert done.returncode == code and "Traceback" not in done.stderr and journal()[-1]["type"] == "end"


def test_each_probe_has_its_own_process_and_only_the_first_and_the_last_are_cold():
    fault = program("sys.exit(n > 20)")
    ran = as_json("run", "--dim", "n=100", "--out", "out", "--", fault, "{n}")
    assert ran.finding["smallest"]["dims"] == {"n": 21}
    assert len({pid for _, pid in calls()}) == len(calls()) >= ran.json["probes"]["total"]
    cold = [case["dims"]["n"] for case, outcome in probes() if not outcome.get("forked") and not case["env"]]
    assert cold == [100, 21]


def test_a_command_takes_floors_choices_and_flags_and_no_shell():
    script = write(
        "fault.sh", '[ "$3" = "$(echo \'$(x) {y};\')" ] || exit 125\n[ $1 -lt 4 -o $2 != a -o "$FIX" = 1 ]'
    )
    options = ("--dim", "n=8..100", "--choice", "c=a,b", "--flag", "FIX=1")
    finding = as_json("run", *options, "--", "sh", script, "{n}", "{c}", "$(x) {y};").finding
    assert finding["smallest"]["dims"] == {"n": 8}
    assert cures(finding) == [{"c": "b"}, {"FIX": "1"}]
    assert subprocess.run(["python", finding["repro"]]).returncode == 1


def test_inherited_flags_are_tried_unset_but_selectors_and_kept_flags_are_not():
    fault = program("sys.exit(n > 5 and 'HSA_XNACK' in os.environ)")
    env = {"HSA_XNACK": "1", "OMP_THREAD_LIMIT": "9", "HIP_VISIBLE_DEVICES": "0", "MY_TOKEN": "hunter2"}
    options = ("--dim", "n=9", "--env", "A=1", "--env", "B=it's $x\n", "--keep", "B", "--out", "out")
    finding = as_json("run", *options, "--", fault, "{n}", env=env).finding
    assert finding["smallest"]["env"] == {"HSA_XNACK": "1", "HIP_VISIBLE_DEVICES": "0", "B": "it's $x\n"}
    assert cures(finding) == [{"HSA_XNACK": None}]
    assert not any("hunter2" in path.read_text() for path in Path("out").iterdir())
    assert subprocess.run(["python", finding["repro"]]).returncode == 1


def test_a_flag_that_is_read_at_start_up_is_in_force_in_the_repro():
    finding = as_json("run", "--env", "PYTHONOPTIMIZE=1", "--", program("sys.exit(sys.flags.optimize)")).finding
    assert subprocess.run(["python", finding["repro"]]).returncode == 1


@pytest.mark.slow
def test_a_short_deadline_that_was_wrong_is_taken_back():
    fault = program("time.sleep(600 if n >= 35 else 2 if n >= 33 else 0)")
    ran = as_json("run", "--dim", "n=35", "--timeout", 4, "--max-hangs", 4, "--out", "out", "--", fault, "{n}")
    assert (ran.finding["verdict"], ran.finding["smallest"]["dims"]) == ("hang", {"n": 35})
    assert any(outcome.get("cut_short") for _, outcome in probes())


@pytest.mark.parametrize("failure", ["time.sleep(600)", "sys.exit(1)"])
@pytest.mark.slow
def test_a_cure_that_is_slower_than_the_short_deadline_is_found(failure):
    fault = program(f"time.sleep(2) if 'SAFE' in os.environ else n > 8 and {failure}")
    options = ("--dim", "n=9", "--timeout", 5, "--flag", "SAFE=1", *NO_CPU_FLAGS)
    finding = as_json("run", *options, "--", fault, "{n}").finding
    assert cures(finding) == [{"SAFE": "1"}] and not finding["also_seen"]


def test_a_smooth_climb_is_slow():
    finding = as_json("run", "--dim", "n=1000", "--timeout", 1, "--", program("time.sleep(n / 300)"), "{n}").finding
    assert finding["verdict"] == "slow"


@pytest.mark.parametrize("budget", [("--max-hangs", 2), ("--max-time", 0.01)])
def test_a_budget_ends_with_the_best_so_far(budget):
    ran = as_json("run", "--dim", "n=5000", *budget, "--", program("sys.exit(n > 1234)"), "{n}")
    assert (ran.code, ran.json["status"], ran.finding["complete"]) == (1, "budget", False)
    assert sum(n > 1234 for n, _ in calls()) <= 2
    assert (ran.finding["smallest"]["dims"]["n"], True) in [(n, n > 1234) for n, _ in calls()]


def test_the_first_and_the_last_hang_can_be_spared():
    options = ("--dim", "n=100", "--assume-hangs", "--no-confirm", "--timeout", 3)
    ran = as_json("run", *options, "--", program("time.sleep(600 * (n > 32))"), "{n}")
    assert ran.finding["smallest"]["dims"] == {"n": 33} and not ran.finding["confirmed"]
    assert ran.finding["skipped"] == ["start", "confirmation"] and ran.case["assumed"]
    assert 100 not in dict(calls())


def test_an_assumed_hang_that_is_not_there_is_not_claimed():
    ran = as_json("run", "--dim", "n=20", "--assume-hangs", "--no-confirm", "--", program("pass"), "{n}")
    assert (ran.code, ran.json["findings"]) == (0, [])


def test_a_terminal_shows_live_progress():
    ours, theirs = pty.openpty()
    arguments = ["run", "--timeout", "1", "--no-shrink", "--", str(program("time.sleep(600)"))]
    subprocess.run([*COMMAND, *arguments], stderr=theirs, stdout=subprocess.DEVNULL)
    assert b"first run: 1 probe, 0 failing | " in os.read(ours, 65536)
