"""Slow is not hung: real processes that get somewhere, and others that only look busy."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import as_json, calls, program, started, wait_until, write

from hangbisect.under_test.os import processes

FOR_3_SECONDS = "for n in range(15):\n    time.sleep(0.2)\n    "


def run(body, timeout=1):
    return as_json("run", "--no-shrink", "--timeout", timeout, "--", program(body))


@pytest.mark.parametrize(
    ("work", "sign"),
    [
        ("with open('cache.db', 'a') as cache: cache.write('x')", "writing files"),
        ("os.system('true')", "child processes"),
    ],
)
def test_a_first_call_that_gets_somewhere_gets_more_time(work, sign):
    ran = run(FOR_3_SECONDS + work)
    assert ran.code == 0 and sign in ran.err


def test_a_native_stack_that_moves_on_gets_more_time():
    stages = "".join(f"void stage_{n}(void) {{ for (int i = 0; i < 30; i++) usleep(100000); }}\n" for n in range(2))
    source = write("search.c", f"#include <unistd.h>\n{stages}void search(void) {{ stage_0(); stage_1(); }}")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libsearch.so", source], check=True)
    assert run("import ctypes\nctypes.CDLL('./libsearch.so').search()", timeout=3.2).code == 0


@pytest.mark.parametrize(
    "body",
    [
        "while True: pass",
        "while True: print('waiting', flush=True); time.sleep(0.05)",
        "log = open('app.log', 'w')\nwhile True: print('waiting' * 999, file=log, flush=True); time.sleep(0.05)",
    ],
)
def test_cpu_use_and_output_are_no_progress(body):
    assert run(body).case["verdict"] == "hang"


def test_what_never_stops_getting_somewhere_is_slow_at_the_bound():
    case = run(
        "import itertools\nfor n in itertools.count(): open(f'kernel-{n}', 'w').write('x'); time.sleep(0.01)", 0.4
    ).case
    assert case["verdict"] == "slow" and "writing files" in case["message"]


@pytest.mark.parametrize("whom", ["the probe", "everything"])
def test_a_pause_does_not_count(whom):
    fault = program("while not os.path.exists('go'): time.sleep(0.01)")
    with started("run", "--no-shrink", "--timeout", 3, "--", fault) as tool:
        wait_until(calls)
        paused = (
            [calls()[0][1]] if whom == "the probe" else [tool.pid, *(t.id for t in processes.descendants(tool.pid))]
        )
        for pid in paused:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(4)
        for pid in paused:
            os.kill(pid, signal.SIGCONT)
        time.sleep(0.2)
        Path("go").touch()
        assert tool.wait(60) == 0
