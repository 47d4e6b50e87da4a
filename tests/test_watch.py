"""`watch` on real programs. Their faults are SIMULATED."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import COMMAND, alive, as_json, hangbisect, started, wait_until, write
from test_attach import PROGRAMS, line_of, ready_pids

import hangbisect as api
from hangbisect.diagnosis.suspicion import Suspicion
from hangbisect.under_test.common.reading import read
from hangbisect.under_test.os import processes


def saved():
    return json.loads(Path("out/result.json").read_text())


def test_input_output_and_the_exit_status_are_the_programs():
    ran = hangbisect("watch", "--", "sh", "-c", "cat; echo said >&2; exit 7", input="given")
    assert (ran.code, ran.out, ran.err) == (7, "given", "said\n")


def test_the_program_is_started_as_a_shell_would_start_it():
    script = write("no-interpreter", 'echo "${LC_CTYPE-unset} ${#1}"; exit 7')
    script.chmod(0o755)
    shell = ["env", "-u", "LC_ALL", "-u", "LC_CTYPE", "LANG=C", "bash", "-c", 'trap "" CHLD; exec "$@"', "bash"]
    ran = hangbisect("watch", "--", script, os.fsdecode(b"\xff"), tool=[*shell, *COMMAND])
    assert (ran.code, ran.out) == (7, "unset 1\n")


def test_with_json_the_programs_stdout_goes_to_stderr():
    ran = as_json("watch", "--", "echo", "printed")
    assert (ran.code, ran.json["verdict"], ran.json["command"], ran.err) == (0, "pass", "watch", "printed\n")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_program_once(send):
    source = """if True:
        import signal, sys, time
        got = []
        signal.signal(signal.SIGTERM, lambda *_: got.append(1))
        open("ready", "w")
        while not got: time.sleep(0.05)
        time.sleep(1)
        sys.exit(40 + len(got))
    """
    with started("watch", "--", sys.executable, "-c", source, start_new_session=True) as tool:
        wait_until(Path("ready").exists)
        send(tool.pid, signal.SIGTERM)
        assert tool.wait(60) == 41


def test_ctrl_c_ends_the_watcher_as_it_ends_the_program():
    with started("watch", "--", "sh", "-c", "touch ready; exec sleep 600", start_new_session=True) as tool:
        wait_until(Path("ready").exists)
        os.killpg(tool.pid, signal.SIGINT)
        assert tool.wait(60) == -signal.SIGINT


def test_kill_ends_a_stuck_program_after_the_diagnosis():
    ran = hangbisect("watch", "--kill", "--timeout", 2, "--out", "out", "--", sys.executable, PROGRAMS, "deadlock")
    trace = saved()["trace"]
    assert (ran.code, ran.out, trace["killed"]) == (1, "", True) and not any(map(alive, ready_pids()))
    assert "HANG" in ran.err and trace["stall"]["line"].endswith(line_of("deadlock"))
    assert trace["stall"]["silent_for"] >= 2 and trace["stderr"][-1] == "alive"


def test_kill_leaves_an_idle_server_alone():
    command = ["timeout", "9", sys.executable, str(PROGRAMS), "server"]
    result = api.watch(command, api.Settings(timeout=1), kill=True)
    assert (result.exit_code, result.trace.killed, result.trace.stall) == (124, False, None)


def test_a_stuck_program_is_reported_and_may_go_on():
    command = ("--timeout", 1, "--out", "out", "--", sys.executable, PROGRAMS, "goes_on_when_told")
    with started("watch", *command, stdin=subprocess.PIPE) as tool:
        wait_until(lambda: ready_pids() and saved()["verdict"] == "hang")
        Path("go").touch()
        wait_until(lambda: saved()["verdict"] is None)
        _, said = tool.communicate("\n", timeout=60)
    assert (tool.returncode, saved()["verdict"]) == (0, "pass")
    assert said.count("HANG") == 1 and "has gone on" in said


def test_a_crash_is_reported_with_what_the_program_said_and_its_known_issue():
    said = "HSA_NO_SCRATCH_RECLAIM=1 must be set\\nHW Exception by GPU node-1 reason :GPU Hang\\n"
    script = f"ulimit -c 0; printf '{said}%s\\n' $API_TOKEN >&2; kill -ABRT $$"
    ran = hangbisect("watch", "--out", "out", "--", "sh", "-c", script, env={"API_TOKEN": "k3y9Zq81xLw7"}, input="")
    assert (ran.code, saved()["verdict"], len(saved()["known_issues"])) == (134, "hang", 1)
    assert "must be set" in Path("out/report.md").read_text() and "Known issue" in ran.err
    assert not any("k3y9Zq81xLw7" in path.read_text() for path in Path("out").iterdir())


def test_the_program_outlives_the_watcher_and_its_supervisor():
    script = "echo $$ > pid; until [ -e go ]; do sleep 0.1; done; echo still here >&2"
    with started("watch", "--timeout", 1, "--", "sh", "-c", script) as tool:

        def supervisors():
            time.sleep(0.2)
            pids = (task.id for task in processes.descendants(tool.pid))
            return [pid for pid in pids if "exec(input())" in (read(f"/proc/{pid}/cmdline") or "")]

        wait_until(lambda: len(supervisors()) >= 2)
        first = supervisors()
        os.kill(first[1], signal.SIGKILL)
        wait_until(lambda: set(supervisors()) - set(first))
        tool.kill()
        tool.wait()
        Path("go").touch()
        assert "still here" in tool.stderr.read()


def test_only_what_stood_still_for_the_whole_timeout_is_judged_and_only_once():
    suspicion = Suspicion(10).after_a_look({"early", "moves"}, 6, now=6).after_a_look({"early", "late"}, 4, now=10)
    assert suspicion.overdue == {"early"}
    suspicion = suspicion.after_a_full_look(now=11).after_a_look({"early", "moves"}, 1, now=20)
    assert suspicion.seconds == {"moves": 1}
    assert suspicion.after_a_look({"early"}, 1, now=200).seconds == {"early": 1}
