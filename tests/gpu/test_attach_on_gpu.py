"""`attach` and `watch` on a real GPU. Skipped without one. Spinning kernels SIMULATE the hangs."""

import glob
import subprocess
import sys
from pathlib import Path

import pytest
from harness import as_json, wait_until

pytestmark = pytest.mark.skipif(not glob.glob("/dev/nvidia[0-9]*"), reason="needs an NVIDIA GPU")

PROGRAMS = Path(__file__).with_name("gpu_programs_to_watch.py")


def attached(name, seconds):
    with subprocess.Popen([sys.executable, PROGRAMS, name]) as process:
        try:
            wait_until(Path(f"{name}.ready").exists)
            ran = as_json("attach", "--timeout", seconds, process.pid)
            assert process.poll() is None
            return ran
        finally:
            process.kill()


def source_of(line):
    return PROGRAMS.read_text().split("\n")[int(line.rpartition(":")[2]) - 1]


@pytest.mark.parametrize(
    "name", ["stuck_at_item", "stuck_beside_a_heartbeat", "stuck_at_a_full_queue", "stuck_in_backward"]
)
def test_a_spinning_kernel_is_a_wait_at_its_line(name):
    ran = attached(name, 3)
    stall = ran.json["trace"]["stall"]
    assert ran.code == 1 and "GPU" in stall["summary"] and source_of(stall["line"]).endswith(f"{name} waits here")


@pytest.mark.parametrize(
    "name", ["gpu_bound_training", "graph_replays", "one_line_loop", "launch_loop", "long_compilation"]
)
def test_healthy_work_is_busy(name):
    ran = attached(name, 10)
    assert (ran.code, ran.json["trace"]["stall"]["state"]) == (0, "busy")


@pytest.mark.parametrize(("name", "code"), [("stuck_at_synchronize", 1), ("idle_server", 0)])
def test_watch_kills_only_what_is_stuck(name, code):
    ran = as_json("watch", "--kill", "--timeout", 4, "--", sys.executable, PROGRAMS, name)
    assert (ran.code, ran.json["trace"]["killed"]) == (code, bool(code))
