"""Each example, run as its own text says. The simulated driver is in test_ops, and the GPU's stall in test_gpu."""

import json
import math
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from harness import EXAMPLES, NO_CPU_FLAGS, as_json, cures, write

two_cores = pytest.mark.skipif(
    len(os.sched_getaffinity(0)) < 2 or platform.machine() != "x86_64", reason="needs two x86 cores"
)


def run(*argv):
    return subprocess.run(list(map(str, argv)), capture_output=True, text=True, timeout=420)


@two_cores
@pytest.mark.slow
def test_the_real_fork_hang():
    options = ("--timeout", 3, "--dim", "rows=500..520", "--no-confirm", *NO_CPU_FLAGS[1:])
    finding = as_json("run", *options, "--", EXAMPLES / "fork_hang.py", "{rows}", 64).finding
    assert finding["smallest"]["dims"] == {"rows": 513}  # torch goes parallel past 32768 elements
    assert {"OMP_NUM_THREADS": "1"} in cures(finding)


@two_cores
@pytest.mark.slow
def test_the_real_convolution_hang():
    options = ("--json", "--timeout=3", "--max-hangs=2")
    (finding,) = json.loads(run(EXAMPLES / "conv_hang.sh", *options).stdout)["findings"]
    assert finding["verdict"] == "hang" and math.prod(finding["smallest"]["dims"].values()) <= 8


@pytest.mark.slow
def test_a_search_of_ones_own_function():
    assert "works with: mode exact, PACK_SAFELY=1" in run(sys.executable, EXAMPLES / "search_a_function.py").stdout


def test_a_sweep_of_simulated_venvs():
    for version, limit in (("6.4", 99), ("10.0", 20), ("7.0", 30)):
        python = write(f"my venvs/rocm{version}/bin/python", f'#!/bin/sh\nLIMIT={limit} exec {sys.executable} "$@"')
        python.chmod(0o755)
    command = ("run", "--dim", "n=50", "--", "sh", "-c", "test {n} -lt $LIMIT")
    out = run(EXAMPLES / "sweep_venvs.sh", "my venvs", *command).stdout
    assert "First bad: my venvs/rocm7.0/bin/python" in out and "n from 30 up" in out


def test_git_bisect_blames_the_commit_and_stops_on_bad_usage():
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run(*git, "init")
    for number in range(6):
        Path("kernel.sh").write_text(f"# {number}\n" + ("sleep 600" if number >= 4 else "exit 125" * (number == 2)))
        run(*git, "add", "kernel.sh")
        run(*git, "commit", "-m", f"change {number}")
    run(*git, "bisect", "start", "HEAD", "HEAD~5")
    bisect = (*git, "bisect", "run", EXAMPLES / "git_bisect.sh", "run", "--no-shrink", "--timeout")
    stopped = run(*bisect, "never", "--", "sh", "kernel.sh")
    assert stopped.returncode and "first bad commit" not in stopped.stdout
    assert "change 4" in run(*bisect, 1, "--", "sh", "kernel.sh").stdout.partition("is the first bad commit")[2]
