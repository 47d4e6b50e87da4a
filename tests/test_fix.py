"""`fix`, on real programs under SIMULATED drivers."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from harness import COMMAND, NO_CPU_FLAGS, ROOT, as_json, planted, started, wait_until, write

FIX = ("fix", "--device", "cpu", "--out", "out", "--timeout", 5)


def test_a_stopped_fix_resumes_and_its_command_works_at_another_size():
    app = """\
        import sys, torch
        if sys.argv[1:]: exec(open("setup.py").read())
        x = torch.arange(64.0 * int(sys.argv[-1] if sys.argv[1:] else 40)).view(-1, 64)
        print("right" if torch.equal(x.cumsum(1)[:, -1], x.sum(1)) else "wrong")
    """
    fault = planted("cumsum", "len(a[0]) > 16", "raise RuntimeError('HIP error: invalid configuration argument')")
    first = as_json(*FIX, *NO_CPU_FLAGS, "--setup", fault, "--max-hangs", 1, "--", "python", write("app.py", app))
    assert (first.code, first.json["status"], first.json["fix"]["works"]) == (1, "budget", False)
    ran = as_json("resume", "out", "--max-hangs", 9)
    fix = ran.json["fix"]
    assert (ran.code, fix["works"], fix["runs"], ran.finding["workaround"]) == (0, True, 3, "out/workaround.py")
    assert fix["confirmed"] and len(fix["changes"]) == 1 and "cumsum" in fix["changes"][0]
    assert ran.finding["confirmed"] and "cumsum" in Path(ran.finding["short_repro"]).read_text()
    assert subprocess.check_output(f"{fix['command']} 300", shell=True, text=True) == "right\n"


def test_where_no_op_is_to_blame_the_flags_are_tried_on_the_program():
    app = write("app.py", "import os\nif 'SAFE' not in os.environ: os.abort()\nprint(os.environ['MODE'])")
    ran = as_json(
        *FIX, "--flag", "SAFE=1", "--flag", "OTHER=1", "--env", "MODE=a b", "--keep", "MODE", "--", "python", app
    )
    assert ran.code == 0 and ran.json["fix"]["changes"] == ["a crash in the program, now with SAFE=1"]
    assert subprocess.check_output(ran.json["fix"]["command"], shell=True, text=True) == "a b\n"


def test_it_does_not_say_works_of_what_does_not():
    ran = as_json(*FIX, "--", "python", write("app.py", "import os\nos.abort()"))
    assert (ran.code, ran.json["fix"]["works"], ran.json["fix"]["changes"]) == (1, False, [])


@pytest.mark.slow
@pytest.mark.parametrize(("runs", "state", "remedies"), [(1, "unverified", 1), (2, "fails", 1), (5, "works", 2)])
def test_a_failure_outside_any_op_that_comes_after_a_cured_one_is_worked_around_too(runs, state, remedies):
    fault = planted("cumsum", "len(a[0]) > 16", "raise RuntimeError('HIP error: invalid configuration argument')")
    app = write("app.py", "import os, sys, torch\ntorch.ones(40, 2).cumsum(1)\nsys.exit('SAFE' not in os.environ)")
    options = ("--max-runs", runs, "--flag", "SAFE=1", "--no-confirm", "--setup", fault, *NO_CPU_FLAGS)
    ran = as_json(*FIX, *options, "--", "python", app)
    assert (ran.json["fix"]["state"], len(ran.json["fix"]["changes"])) == (state, remedies)
    assert runs == 1 or ran.json["trace"]["message"] == "exit code 1"


def crashes_unless_safe(instead):
    app = f"""\
        import os, sys, torch
        if "SAFE" in os.environ: {instead}
        torch.ones(2).sum()
        if "SAFE" not in os.environ: os.abort()
    """
    return ("--flag", "SAFE=1", *NO_CPU_FLAGS, "--", "python", write("app.py", app))


def test_a_remedy_under_which_the_program_leaves_before_its_crash_is_not_verified():
    fix = as_json(*FIX, *crashes_unless_safe("sys.exit()")).json["fix"]
    assert fix["state"] == "unverified" and "last call before the failure" in fix["notes"][0]


@pytest.mark.slow
def test_a_remedy_under_which_the_program_fails_in_another_way_is_named():
    fix = as_json(*FIX, "--flag", "OTHER=1", "--max-runs", 6, *crashes_unless_safe("{}['oops']")).json["fix"]
    assert (
        fix["state"] == "fails" and "Run with SAFE=1, it failed in another way: KeyError: 'oops'." in fix["notes"]
    )


def test_a_remedy_that_has_passed_is_given_when_the_hangs_are_spent():
    ran = as_json(*FIX, "--flag", "OTHER=1", "--max-hangs", 2, *crashes_unless_safe("pass"))
    assert (ran.code, ran.json["status"], ran.json["fix"]["state"]) == (0, "budget", "works")
    assert "SAFE=1" in ran.json["fix"]["changes"][0]


@pytest.mark.slow
def test_a_crash_between_ops_and_a_later_fault_in_an_op_are_both_worked_around():
    fault = planted("cumsum", "len(a[0]) > 16", "raise RuntimeError('HIP error: invalid configuration argument')")
    app = write("app.py", "import os, torch\n'SAFE' in os.environ or os.abort()\ntorch.ones(40, 2).cumsum(1)")
    options = ("--flag", "SAFE=1", "--no-confirm", "--max-runs", 3, "--setup", fault, *NO_CPU_FLAGS)
    fix = as_json(*FIX, *options, "--", "python", app).json["fix"]
    assert fix["works"] and "SAFE=1 and in pieces" in fix["changes"][0]


def test_no_workaround_takes_away_an_ops_check_of_its_inputs():
    app = write(
        "app.py", "import torch\ntorch.nn.functional.binary_cross_entropy(torch.ones(3) * 2, torch.ones(3))"
    )
    assert as_json(*FIX, *NO_CPU_FLAGS, "--", "python", app).json["fix"]["state"] == "fails"


def test_a_resumed_fix_asks_for_the_file_that_was_its_input():
    app = write("app.py", "import os, sys\nsys.stdin.read() and 'SAFE' not in os.environ and os.abort()")
    with open(write("in.txt", "a line")) as given:
        subprocess.run(
            [*COMMAND, *map(str, FIX), "--flag=SAFE=1", "--max-hangs=1", "--", "python", app], stdin=given
        )
    ran = as_json("resume", "out", "--max-hangs", 9)
    assert (ran.code, ran.json["fix"]["runs"]) == (1, 1) and "< FILE" in ran.json["reason"]


@pytest.mark.slow
def test_an_error_that_comes_back_untraced_is_seen_behind_tee():
    app = write(
        "app.py",
        "import os, torch\nassert torch.ones(1) and {'SAFE', 'HANGBISECT_TRACE'} <= set(os.environ), 'bad'",
    )
    options = ("--flag", "SAFE=1", "--no-confirm", "--max-runs", 3, *NO_CPU_FLAGS)
    fix = as_json(*FIX, *options, "--", "sh", "-c", f"python {app} 2>&1 | tee log").json["fix"]
    assert not fix["works"] and "failed when it was not traced" in fix["notes"][0]


def test_a_program_that_needs_nothing_is_run_once_traced_and_once_not():
    ran = as_json(*FIX, "--", "python", write("app.py", "pass"))
    assert (ran.code, ran.json["fix"]["works"], ran.json["fix"]["runs"]) == (0, True, 2)
    assert not Path("out/workaround.py").exists()


def test_a_server_that_is_stopped_before_anything_failed_is_not_called_fixed():
    app = write("app.py", "import time\nopen('ready', 'w')\ntime.sleep(600)")
    with started(*FIX, "--json", "--", "python", app) as tool:
        wait_until(Path("ready").exists)
        os.kill(tool.pid, signal.SIGINT)
        out, _ = tool.communicate(timeout=60)
    assert (tool.returncode, json.loads(out)["fix"]["works"]) == (130, False)


def test_a_run_that_never_comes_to_the_op_again_does_not_count_as_working():
    app = write("app.py", "import sys, torch\nfor line in sys.stdin: torch.full([4], float(line)).half().square()")
    ran = as_json(*FIX, "--check", "--", "python", app, input="300\n")
    assert (ran.code, ran.json["fix"]["works"]) == (1, False)
    assert "not made again" in ran.json["fix"]["notes"][0] and "pipe" in ran.json["fix"]["notes"][1]


def test_each_run_reads_a_file_on_stdin_from_its_start():
    app = write("app.py", "import os\nassert input() == 'first'\nif 'SAFE' not in os.environ: os.abort()")
    with write("input.txt", "first\n").open() as given:
        assert as_json(*FIX, "--flag", "SAFE=1", "--", "python", app, stdin=given).json["fix"]["works"]


def test_a_crash_that_came_once_is_cured_by_no_flag():
    app = write("app.py", "import os\nif not os.path.exists('ran'): open('ran', 'w'); os.abort()")
    ran = as_json(*FIX, "--", "python", app)
    assert (ran.code, ran.json["fix"]["changes"]) == (1, []) and "came once" in ran.json["fix"]["notes"][0]
    assert (ran.json["fix"]["state"], ran.json["fix"]["runs"]) == ("unverified", 3)


def test_a_call_that_torch_refuses_is_left_to_the_programs_author():
    ran = as_json(*FIX, "--", "python", write("app.py", "import torch\ntorch.ones(5, 6) @ torch.ones(7, 8)"))
    assert (ran.code, ran.json["probes"]["total"]) == (1, 1) and "[Issue]" not in Path("out/report.md").read_text()


def test_a_server_works_once_a_like_request_has_passed_and_the_user_has_stopped_it():
    app = """\
        import os, time, torch
        again = os.path.exists("ran") or not open("ran", "w")
        torch.full([9 if again else 10], 300.0).half().square()
        if again: open("served", "w"); time.sleep(600)
    """
    with started(*FIX, "--check", "--json", "--", "python", write("app.py", app)) as tool:
        wait_until(Path("served").exists)
        tool.send_signal(signal.SIGINT)
        out, _ = tool.communicate(timeout=60)
    fix = json.loads(out)["fix"]
    assert (tool.returncode, fix["works"], fix["confirmed"], fix["runs"]) == (0, True, False, 2)


@pytest.mark.slow
def test_a_failed_test_of_pytest_is_cured_and_a_typo_in_one_is_not_tried():
    tests = """\
        import os, pytest, torch
        x = torch.ones(2) + 1
        def test_it(): assert "SAFE" in os.environ, os.getpid()
        def test_typo(): nmae
        @pytest.mark.skipif("SAFE" in os.environ, reason="")
        def test_guarded(): assert False
    """
    pytest, path = ("python", "-m", "pytest", "-q", "-c", write("pytest.ini", "")), write("test_app.py", tests)
    ran = as_json(*FIX, *NO_CPU_FLAGS, "--flag=SAFE=1", "--max-runs=2", "--", *pytest, f"{path}::test_it")
    fix = ran.json["fix"]
    assert ran.json["trace"]["message"].endswith(", in test_app.py::test_it")
    assert (fix["works"], fix["changes"]) == (True, ["an error in the program, now with SAFE=1"])
    options = "--device=cpu", "--flag=SAFE=1", *NO_CPU_FLAGS
    skipped = as_json("fix", *options, "--", *pytest, f"{path}::test_guarded").json["fix"]
    assert skipped["state"] == "unverified" and "test_guarded did not pass" in skipped["notes"][0]
    typo = as_json("fix", "--device=cpu", "--", "python", "out/workaround.py", *pytest, f"{path}::test_typo").json
    assert typo["fix"]["runs"] == 1 and "NameError" in typo["trace"]["message"]
    assert "a workaround is active" in typo["warnings"][0] and "SAFE=1" in typo["warnings"][0]


def test_a_program_that_fails_now_and_then_is_intermittent_and_keeps_to_its_runs():
    app = write(
        "app.py", "import os\nwith open('n', 'a') as f: n = f.tell(); f.write('x')\nif n % 3 == 0: os.abort()"
    )
    flags = ("--flag", "A=1", "--flag", "B=1", "--flag", "C=1")
    ran = as_json(*FIX, *flags, "--max-runs", 9, "--", "python", app)
    assert not ran.json["fix"]["confirmed"] and not ran.json["fix"]["works"] and ran.code == 1
    assert ran.json["fix"]["runs"] == len(Path("n").read_text()) <= 9


def test_a_program_that_fails_only_untraced_is_fixed_by_untraced_runs():
    body = "import os\nis_traced = 'hangbisect' in os.environ.get('PYTHONPATH', '').split(':')[0]\n"
    app = write("app.py", body + "if not is_traced and 'SAFE' not in os.environ: os.abort()")
    fix = as_json(*FIX, "--flag", "SAFE=1", "--", "python", app, env={"PYTHONPATH": f"/none:{ROOT}"}).json["fix"]
    assert fix["confirmed"] and "failed when it was not traced" in fix["notes"][0]


def test_not_fixed_shows_the_first_failure_though_a_later_run_fell_silent():
    body = "import os, time\nif 'SLOW' in os.environ: time.sleep(3)\nos.abort()"
    ran = as_json(*FIX, "--timeout", 1, *NO_CPU_FLAGS, "--flag", "SLOW=1", "--", "python", write("app.py", body))
    assert (ran.json["trace"]["verdict"], ran.json["fix"]["tried"][:1]) == ("crash", ["SLOW=1"])


def test_a_lock_that_the_crash_left_behind_is_named():
    app = "import os\nif os.path.exists('lock'): raise SystemExit('it is locked')\nopen('lock', 'w')\nos.abort()"
    fix = as_json(*FIX, "--no-confirm", "--max-runs=3", "--", "python", write("app.py", app)).json["fix"]
    assert not fix["works"] and any("another way" in note and "it is locked" in note for note in fix["notes"])
