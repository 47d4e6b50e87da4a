"""Where a stuck program stands. These programs really hang, and most need no torch for it."""

import json
import signal
from pathlib import Path

import pytest
from harness import as_json, started, wait_until, write

from hangbisect.diagnosis.stall import diagnose
from hangbisect.under_test.common.protocol import ProcessStacks, Snapshot, ThreadStack

NO_TORCH = ("--stall-after", 1, "--startup-timeout", 1.5, "--out", "out")
HEAD = "import atexit, os, subprocess, threading, time\n"


@pytest.mark.parametrize(
    ("body", "expected", "line"),
    [
        ("lock = threading.Lock()\nlock.acquire()\nlock.acquire()", "is blocked on a lock", 4),
        ("subprocess.run(['sleep', '600'])", "waits for a child process", 2),
        (
            "def work():\n    while True: pass\n(t := threading.Thread(target=work, name='w')).start()\nt.join()",
            "thread w of the program is busy",
            3,
        ),
        ("def goodbye():\n    time.sleep(600)\natexit.register(goodbye)", "at exit", 3),
        ("open('slow.py', 'w').write('import time\\ntime.sleep(600)')\nimport slow", "at import of slow.py", 2),
    ],
)
def test_it_leads_with_what_the_program_does_and_the_users_line(body, expected, line):
    ran = as_json("trace", *NO_TORCH, "--", "python", write("app.py", HEAD + body))
    stall = ran.json["trace"]["stall"]
    assert (ran.code, ran.json["verdict"], ran.json["trace"]["suspect"]) == (1, "hang", None)
    assert expected in stall["summary"] and stall["line"].endswith(f".py:{line}")
    assert stall["processes"][0]["threads"][0]["native"]
    assert "[Issue]" not in Path("out/report.md").read_text()


def test_without_a_sampler_it_says_so_and_gives_the_python_stacks(tmp_path):
    broken = write("bin/py-spy", "#!/bin/sh\necho 'Permission Denied' >&2; exit 1")
    broken.chmod(0o755)
    script = "import sys, hangbisect.cli, hangbisect.execution.connection as c\n"
    script += f"c._our_sampler = lambda: {str(broken)!r}\nhangbisect.cli.main()"
    app = write("app.py", "import time\ntime.sleep(600)")
    stall = as_json("trace", *NO_TORCH, "--", "python", app, tool=("python", "-c", script)).json["trace"]["stall"]
    assert "Permission Denied" in stall["stacks_problem"] and stall["line"].endswith("app.py:2")


def test_a_worker_that_was_forked_while_a_thread_held_a_lock():
    app = """\
        import threading, time, torch
        lock = threading.Lock()
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 8
            def __getitem__(self, index):
                with lock: return torch.ones(2)
        threading.Thread(target=lambda: (lock.acquire(), time.sleep(1), lock.release()), name="holder").start()
        list(torch.utils.data.DataLoader(Rows(), num_workers=2, multiprocessing_context="fork"))
    """
    stall = as_json("trace", "--stall-after", 3, "--out", "out", "--", "python", write("app.py", app)).json[
        "trace"
    ]["stall"]
    assert stall["line"].endswith("app.py:6") and "forked while other threads ran (holder)" in stall["summary"]
    assert [process["role"] for process in stall["processes"]] == ["program", *["DataLoader worker"] * 2]
    assert Path("out/report.md").read_text().count("app.py:6 in __getitem__") == 1


def test_a_silence_is_told_once_and_the_program_goes_on():
    app = write("app.py", "import os, time\nwhile not os.path.exists('go'): time.sleep(0.3)")
    with started("trace", "--startup-timeout", 4, "--out", "out", "--", "python", app) as tool:
        wait_until(Path("out/result.json").exists)
        saved = json.loads(Path("out/result.json").read_text())
        wait_until(lambda: json.loads(Path("out/result.json").read_text())["trace"]["stall"]["silent_for"] >= 8)
        Path("go").touch()
        _, err = tool.communicate(timeout=60)
    assert saved["trace"]["stall"]["line"].endswith("app.py:2")
    assert tool.returncode == 0 and err.count("No op has ended") == 1


def test_ctrl_c_lets_a_looping_program_save_and_resume_does_not_run_it_again():
    app = """\
        import time, torch
        print("began", file=open("runs", "a"))
        try:
            for n in range(10**9):
                (torch.rand(4) > 2).any()
                n == 2000 and open("ready", "w")
        finally:
            time.sleep(3)
            open("saved", "w")
    """
    with started(
        "trace", "--json", "--stall-after", 1, "--out", "out", "--", "python", write("app.py", app)
    ) as tool:
        wait_until(Path("ready").exists)
        tool.send_signal(signal.SIGINT)
        out, _ = tool.communicate(timeout=60)
    trace = json.loads(out)["trace"]
    assert (tool.returncode, trace["suspect"]) == (130, None) and Path("saved").exists()
    assert "repeats the same 3 ops at app.py:5" in trace["stall"]["summary"]
    assert as_json("resume", "out").json["trace"]["stall"] == trace["stall"]
    assert Path("runs").read_text() == "began\n" and "rand.default" in Path("out/shapes.toml").read_text()


def test_a_second_ctrl_c_kills_the_program():
    app = (
        "import signal, time\nsignal.signal(2, lambda *_: open('heard', 'w'))\nopen('ready', 'w')\ntime.sleep(600)"
    )
    with started("trace", "--", "python", write("app.py", app)) as tool:
        for sign in ("ready", "heard"):
            wait_until(Path(sign).exists)
            tool.send_signal(signal.SIGINT)
        out, _ = tool.communicate(timeout=60)
    assert tool.returncode == 130 and "sleeps at app.py:4" in out


def test_a_monitor_that_runs_ops_is_not_blamed_for_the_main_threads_deadlock():
    app = """\
        import threading, time, torch
        def monitor():
            while True: torch.ones(2).sum(); time.sleep(0.05)
        threading.Thread(target=monitor, daemon=True, name="monitor").start()
        lock = threading.Lock(); lock.acquire(); open("ready", "w")
        lock.acquire()
    """
    with started("trace", "--json", "--", "python", write("app.py", app)) as tool:
        wait_until(Path("ready").exists)
        tool.send_signal(signal.SIGINT)
        stall = json.loads(tool.communicate(timeout=60)[0])["trace"]["stall"]
    assert stall["line"].endswith("app.py:6") and stall["summary"].startswith("the program is blocked on a lock")


POOL = "import multiprocessing, os, signal\nforks = multiprocessing.get_context('fork')\n"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "class Gone:\n    def __reduce__(self): return open, ('gone',)\nforks.Pool(1).apply(Gone)",
            "the pool's result thread has died of FileNotFoundError",
        ),
        (
            "forks.Pool(1).apply(signal.raise_signal, [9])",
            "was killed by SIGKILL; the program waits for a worker's",
        ),
        (
            "import queue, threading\nthreading.Thread(target=lambda: {}['k'], name='feed').start()\n"
            "queue.Queue().get()",
            "thread feed has died of KeyError: 'k' at app.py:4; the program waits on a queue at app.py:5",
        ),
        (
            "import fcntl\nheld = open('my.lock', 'w'); fcntl.flock(held, 2)\nfcntl.flock(open('my.lock'), 2)",
            "my.lock (held by process",
        ),
    ],
)
def test_it_names_what_the_program_waits_for_in_vain(body, expected):
    ran = as_json("trace", *NO_TORCH, "--", "python", write("app.py", POOL + body))
    assert expected in ran.json["trace"]["stall"]["summary"]


LIBRARY = "/env/lib/python3.11/site-packages/"


def process(pid, *python, rank=None, **more):
    return ProcessStacks(pid, rank, threads=(ThreadStack("MainThread", python, state="S", **more),))


def test_a_build_that_waits_for_a_stale_lock_is_not_compiling():
    stack = (f"{LIBRARY}torch/utils/file_baton.py:50 in wait", f"{LIBRARY}torch/utils/cpp_extension.py:9 in load")
    stall = diagnose(Snapshot((process(1, *stack, "app.py:4 in <module>", lock_file="build/lock"),)))
    assert stall.summary == "the program waits for the lock file build/lock at app.py:4"


def test_ranks_in_one_place_are_folded():
    stack = (f"{LIBRARY}torch/distributed/distributed_c10d.py:9 in init_process_group", "app.py:8 in <module>")
    stall = diagnose(Snapshot(tuple(process(10 + rank, *stack, rank=rank) for rank in range(2))))
    assert stall.summary.startswith("both ranks wait at app.py:8") and stall.line == "app.py:8"


def test_the_rank_that_strays_inside_a_library_is_named_with_its_frames():
    outer = (f"{LIBRARY}coach/loop.py:5 in fit", "app.py:8 in <module>")
    in_torch = f"{LIBRARY}torch/distributed/distributed_c10d.py:9 in all_reduce"
    usual = (in_torch, f"{LIBRARY}coach/loop.py:30 in epoch", *outer)
    stray = (in_torch, f"{LIBRARY}coach/io.py:7 in save", f"{LIBRARY}coach/loop.py:41 in epoch", *outer)
    ranks = tuple(process(10 + rank, *(stray if rank == 5 else usual), rank=rank) for rank in range(8))
    assert diagnose(Snapshot(ranks)).summary == (
        "the ranks' stacks differ: rank 5 is at coach/io.py:7 in save, called from coach/loop.py:41 in epoch; "
        "7 ranks are at coach/loop.py:30 in epoch"
    )
