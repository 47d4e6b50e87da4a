"""Real hangs, crashes, grandchildren and kills, in programs that need no torch."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from windows_harness import (
    NO_CPU_FLAGS,
    TOOL,
    alive,
    as_json,
    calls,
    embedded_python,
    hangbisect,
    in_cmd,
    in_powershell,
    in_powershell_as_version_5_quotes,
    program,
    run,
    started,
    wait_until,
    write,
)

from hangbisect.under_test.os import processes, shell, starting

# Its child leaves a grandchild behind, with no console, no living parent and no wish for a job. Then it hangs.
LEAVES_AN_ORPHAN = """
    if n < 2:
        flags = subprocess.DETACHED_PROCESS | subprocess.CREATE_NEW_PROCESS_GROUP
        flags |= subprocess.CREATE_BREAKAWAY_FROM_JOB * (n == 1)
        subprocess.Popen([sys.executable, __file__, str(n + 1)], creationflags=flags)
    if n != 1:
        time.sleep(3600)
"""
ONCE = ("--no-shrink", *NO_CPU_FLAGS)
in_each_shell = pytest.mark.parametrize("paste", [in_cmd, in_powershell, in_powershell_as_version_5_quotes])


def test_a_hang_is_killed_with_all_that_it_started_and_its_stack_is_shown():
    (case,) = as_json("run", "--timeout=15", *ONCE, "--", program(LEAVES_AN_ORPHAN))["cases"]
    assert case["verdict"] == "hang"
    assert [n for n, _ in calls()] == [0, 1, 2] and not any(alive(pid) for _, pid in calls())
    assert "fault.py:" in next(Path("hangbisect-runs").glob("*/report.md")).read_text("utf-8")


@pytest.mark.parametrize("is_the_supervisor", [False, True])
def test_nothing_outlives_a_kill_of_hangbisect_or_of_its_supervisor(is_the_supervisor):
    with started(*TOOL, "run", "--timeout=600", *ONCE, "--", program(LEAVES_AN_ORPHAN)) as tool:
        wait_until(lambda: len(calls()) == 3)
        first = calls()
        victim = processes.find(first[0][1]).parent if is_the_supervisor else tool.pid
        os.kill(victim, signal.SIGTERM)
        wait_until(lambda: not any(alive(pid) for _, pid in first), 60)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ctypes.windll.kernel32.ExitProcess(ctypes.c_uint(0xC0000135))", "missing DLL (0xC0000135)"),
        ("import faulthandler; faulthandler._read_null()", "access violation (0xC0000005)"),
        ("os.abort()", "abort"),
    ],
)
def test_a_crash_has_its_name(body, message):
    (case,) = as_json("run", *ONCE, "--", program(body))["cases"]
    assert case["verdict"] == "crash" and case["message"].startswith(message)


def test_a_batch_file_gets_its_arguments_as_text_and_its_pause_does_not_wait():
    write("show.py", "import json, sys; json.dump(sys.argv[1:], open('got.json', 'w'))")
    write("start it.bat", "@python show.py %*\npause\n")
    words = ["a b", "é & echo x > oops", "C:\\a b\\", "%PATH%", "^!"]
    assert hangbisect("run", *ONCE, "--", "start it.bat", *words).returncode == 0
    assert json.loads(Path("got.json").read_text()) == words and not Path("oops").exists()


def test_a_powershell_script_gets_its_arguments_as_text_and_its_parameters_by_name():
    write("it's.ps1", "param($Size)\nConvertTo-Json @($Size; $args) -EscapeHandling EscapeNonAscii > got.json")
    words = ["a  b", "é; echo x > oops", "$env:PATH", 'say "hi"', "\u2019; echo x > oops #", "C:\\a b\\", "--low"]
    assert hangbisect("run", *ONCE, "--", "it's.ps1", *words, "-Size", "7").returncode == 0
    assert json.loads(Path("got.json").read_text()) == ["7", *words] and not Path("oops").exists()


@pytest.mark.parametrize(
    ("script", "text"), [("go.bat", "python fault.py\necho done\npause"), ("go.ps1", "python fault.py\necho done")]
)
def test_a_crash_is_seen_behind_a_script_that_goes_on(script, text):
    program("import faulthandler; faulthandler._read_null()")
    watch = [*TOOL, "watch", "--json", "--", write(script, text)]
    done = run(watch, stdin=None, input="\n", creationflags=subprocess.CREATE_NO_WINDOW)
    trace = json.loads(done.stdout)["trace"]
    assert (trace["verdict"], trace["signal"]) == ("crash", "access violation (0xC0000005)")


def test_a_killed_search_resumes_and_repeats_nothing_that_had_ended():
    script = program("time.sleep(3600 * (n == 2 and not os.path.exists('killed'))); sys.exit(n > 5)")
    with started(*TOOL, "run", "--timeout=600", "--out=out", "--dim=n=9", *NO_CPU_FLAGS, "--", script, "{n}"):
        wait_until(lambda: any(n == 2 for n, _ in calls()))
        assert "another hangbisect" in hangbisect("resume", "out").stderr
    before = len(calls())
    write("killed", "")
    (finding,) = as_json("resume", "out")["findings"]
    assert finding["smallest"]["dims"] == {"n": 6} and 9 not in [n for n, _ in calls()[before:]]
    assert "n=6" in hangbisect("report", "out").stdout


def test_ctrl_c_ends_the_probe_and_the_run_with_130():
    keyboard = """
        import os, signal, subprocess, sys, time
        tool = subprocess.Popen(sys.argv[1:])
        signal.signal(signal.SIGINT, lambda *_: None)
        while tool.poll() is None and not os.path.exists("calls.log"):
            time.sleep(0.1)
        os.kill(0, signal.CTRL_C_EVENT)
        try:
            sys.exit(tool.wait(120))
        finally:
            tool.kill()
    """
    tool = [*TOOL, "run", "--timeout=600", "--", program("time.sleep(3600)")]
    # On a console of its own, since Ctrl-C goes to all that share one.
    done = run([sys.executable, write("keyboard.py", keyboard), *tool], creationflags=subprocess.CREATE_NO_WINDOW)
    assert done.returncode == 130 and "resume" in done.stdout and not any(alive(pid) for _, pid in calls())


def test_versions_finds_the_python_in_a_venv_and_the_probe_runs_in_that_venv():
    for name in ("old", "new"):
        run([sys.executable, "-m", "venv", "--without-pip", name])
    script = program("sys.exit(sys.prefix.endswith('new'))")
    result = as_json("versions", "--python=old", "--python=new", "--", "run", *ONCE, "--", script)
    assert [target["result"]["verdict"] for target in result["targets"]] == ["pass", "error"]


@pytest.mark.parametrize(
    "words", [["a b", "é", "{n}", "x&y|z", "-a.b"], ['say "hi"', "%PATH%", "$env:PATH", "C:\\a b\\", "", "it's\n"]]
)
@pytest.mark.parametrize("env", [{}, {"FLAG": "a%b"}])
@in_each_shell
def test_a_printed_command_runs_with_just_its_words(words, env, paste):
    script = write("show.py", "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ.get('FLAG')]))")
    line = shell.join([sys.executable, str(script), *words], env)
    assert json.loads(paste(line).stdout) == [words, env.get("FLAG")]
    assert shell.with_words_changed(line, str) == line


@in_each_shell
def test_a_printed_command_may_begin_with_a_path_that_has_a_space(paste):
    words = [str(embedded_python() / "python.exe"), "-c", "import sys; print(sys.argv[1:])", "a b"]
    assert shell.split(shell.join(words)) == words
    assert paste(shell.join(words)).stdout == "['a b']\n"


@in_each_shell
def test_a_printed_command_gives_a_batch_file_just_its_words(paste):
    write("show.py", "import json, sys; print(json.dumps(sys.argv[1:]))")
    words = ["%OS%", "cat&dog", "a^b", "hi!"]
    line = shell.join([write("show.bat", "@python show.py %*").name, *words])
    assert json.loads(paste(line).stdout) == words and shell.with_words_changed(line, str) == line


def test_a_sampler_that_is_killed_does_not_leave_its_target_paused():
    pause = """
        import ctypes, sys, time
        ctypes.windll.ntdll.NtSuspendProcess(ctypes.windll.kernel32.OpenProcess(0x800, False, int(sys.argv[1])))
        open("paused", "w").close()
        time.sleep(3600)
    """
    waiting = program("while not os.path.exists('paused'): time.sleep(0.1)")
    with started(sys.executable, waiting) as target, open("output", "wb") as output:
        wait_until(calls)
        argv = [sys.executable, str(write("pause.py", pause)), str(calls()[0][1])]
        sampler = starting.start_helper(argv, output, pauses=calls()[0][1])
        wait_until(Path("paused").exists)
        assert target.poll() is None
        sampler.kill()
        assert target.wait(60) == 0
