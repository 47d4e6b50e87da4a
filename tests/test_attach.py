"""`attach` on real processes, which the tests start. Their faults are SIMULATED."""

import contextlib
import dataclasses
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from harness import COMMAND, ROOT, alive, as_json, hangbisect, wait_until, write
from test_remote import srun  # noqa: F401

import hangbisect as api
from hangbisect.diagnosis import live_verdict
from hangbisect.model.results import Result, Trace
from hangbisect.report import terminal
from hangbisect.report.markdown import bug_report
from hangbisect.under_test.common.gpu_state import GpuQueue, GpuState, Packet
from hangbisect.under_test.common.motion import ProcessMotion, ThreadMotion
from hangbisect.under_test.common.protocol import Observed, ProcessStacks, Snapshot, ThreadStack
from hangbisect.under_test.os import processes
from hangbisect.under_test.supervisor import stack_memory

PROGRAMS = ROOT / "tests/running_programs.py"
BRIEFLY = ("--timeout", 1)


def line_of(name):
    lines = PROGRAMS.read_text().split("\n")
    return next(f"running_programs.py:{n}" for n, line in enumerate(lines, 1) if line.endswith(f"# {name} is here"))


def ready_pids():
    return [int(path.name.partition("-")[2]) for path in Path().glob("ready-*")]


def is_asleep(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "S"


@contextlib.contextmanager
def running(name, *prefix, count=1):
    argv, others = [*prefix, sys.executable, PROGRAMS, name], set(ready_pids())
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            wait_until(lambda: len(ready_pids()) >= len(others) + count and is_asleep(process.pid))
            own = set(ready_pids()) - others
            time.sleep(0.3)
            yield process
            assert process.poll() is None and all(map(alive, own))
        finally:
            for pid in filter(alive, set(ready_pids()) - others):
                os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)  # for srun to end its step
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("name", "state", "said"),
    [
        ("deadlock", "stuck", "is blocked on a lock"),
        ("dead_producer", "stuck", "waits on a queue"),
        ("unread_pipe", "stuck", "waits to write to a full pipe"),
        ("server", "idle", "waits"),
        ("event_loop", "idle", "waits for input"),
        ("long_pause", "idle", "waits for an event"),
        ("work_under_a_lock", "busy", "is working"),
    ],
)
def test_stuck_is_told_from_busy_and_from_idle(name, state, said):
    with running(name) as process:
        ran = as_json("attach", *BRIEFLY, process.pid)
    stall = ran.json["trace"]["stall"]
    assert (ran.code, stall["state"]) == (state == "stuck", state) and said in stall["summary"]
    assert stall["line"].endswith(line_of(name)) and stall["processes"][0]["host"] == os.uname().nodename


def test_the_flags_of_the_process_are_reported():
    with running("long_pause", "env", "HSA_SOME_NEW_FLAG=1", "UNRELATED=1") as process:
        flags = as_json("attach", *BRIEFLY, process.pid).json["machine"]["flags"]
    assert flags["HSA_SOME_NEW_FLAG"] == "1" and "UNRELATED" not in flags


def test_waits_that_will_end_are_no_hang():
    names = ("service", "slow_reader", "taking_turns")
    with contextlib.ExitStack() as started:
        pids = [started.enter_context(running(name)).pid for name in names]
        ran = as_json("attach", *BRIEFLY, *pids)
    assert ran.code == 0 and set(pids) <= {process["pid"] for process in ran.json["trace"]["stall"]["processes"]}


def test_a_write_that_is_under_way_is_not_cut_short():
    with subprocess.Popen([sys.executable, PROGRAMS, "one_long_write"], stdout=subprocess.PIPE) as process:
        wait_until(lambda: ready_pids() and is_asleep(process.pid))
        ran = hangbisect("attach", *BRIEFLY, process.pid)
        assert len(process.stdout.read()) == 10**6
    assert ran.code == 1 and "not paused" in ran.out


def test_a_thread_stands_for_its_process_and_a_zombie_has_ended():
    with running("deadlock") as process, subprocess.Popen(["true"]) as zombie:
        wait_until(lambda: not alive(zombie.pid))
        thread = next(id for id in os.listdir(f"/proc/{process.pid}/task") if int(id) != process.pid)
        trace = as_json("attach", *BRIEFLY, thread, zombie.pid).json["trace"]
    assert [seen["pid"] for seen in trace["stall"]["processes"]] == [process.pid]
    assert trace["notes"] == [f"Process {zombie.pid} has ended."]


def test_the_run_has_a_report_and_cannot_be_resumed():
    with running("deadlock") as process:
        result = api.attach([process.pid], api.Settings(timeout=1, out="out"))
    assert (result.verdict, result.command, api.load_result("out")) == ("hang", "attach", result)
    screen = terminal.render(result)
    assert screen.startswith("HANG") and "still running" in screen
    assert "in backwards" in Path("out/report.md").read_text()
    resumed = hangbisect("resume", "out")
    assert resumed.code == 2 and "cannot be resumed" in resumed.err


def test_ranks_may_wait_for_one_that_works_but_not_for_one_that_sleeps():
    with running("gloo_ranks", count=3) as process:
        working = as_json("attach", *BRIEFLY, process.pid)
        Path("stop").touch()
        wait_until(lambda: all(map(is_asleep, ready_pids())))
        sleeping = as_json("attach", *BRIEFLY, process.pid)
    assert working.code == 0 and "2 ranks wait" in working.json["trace"]["stall"]["summary"]
    assert sleeping.code == 1 and sleeping.json["trace"]["stall"]["line"].endswith(line_of("gloo_rank"))


def test_the_rank_that_strays_in_a_slurm_job_is_named(srun):  # noqa: F811
    with running("rank_at_a_barrier_of_files", "srun", "--overcommit", "--ntasks=8", count=8):
        job = subprocess.check_output(["squeue", "-ho", "%A"], text=True).strip()
        ran = as_json("attach", "--timeout", 4, "--job", job)  # several of the ranks' polls
    stall = ran.json["trace"]["stall"]
    assert ran.code == 1 and f"rank 5 on {os.uname().nodename} is at" in stall["summary"]
    assert stall["line"].endswith(line_of("rank_at_a_barrier_of_files"))
    assert sorted(process["rank"] for process in stall["processes"]) == list(range(8))


def test_a_machine_that_does_not_answer_is_a_finding():
    silent = f"sh {write('silent.sh', 'cat > /dev/null')}"
    with running("long_pause") as process:
        machines = ("--launcher", "env", "--launcher", silent, "--startup-timeout", 8)
        ran = as_json("attach", *BRIEFLY, *machines, process.pid)
    stall = ran.json["trace"]["stall"]
    assert (ran.code, stall["unanswered"]) == (1, {silent: "no answer in 8 s"})
    assert stall["summary"].startswith(f"{silent} did not answer") and len(stall["processes"]) == 1


def test_with_no_pid_it_takes_the_processes_that_have_loaded_torch():
    namespace = [
        "unshare",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]  # which holds only what is started here
    if subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("needs a PID namespace")
    library = "import ctypes, _queue, shutil; ctypes.CDLL(shutil.copy(_queue.__file__, './libtorch_cpu.so'))"
    stuck = f"{library}; open('ready', 'w'); import threading; threading.Event().wait()"
    script = f"sleep 600 & python -c {shlex.quote(stuck)} & until [ -e ready ]; do sleep 0.1; done; "
    ran = hangbisect("attach", "--json", *BRIEFLY, tool=[*namespace, "sh", "-c", script + '"$@"', "sh", *COMMAND])
    assert ran.code == 1 and [process["name"] for process in ran.json["trace"]["stall"]["processes"]] == ["python"]


def test_without_the_right_to_read_it_gives_the_command_that_has_it():
    without_rights = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-all"]
    if os.geteuid() or subprocess.run([*without_rights, "true"], capture_output=True).returncode:
        pytest.skip("needs root, to give up a right")
    with running("deadlock") as process:
        ran = hangbisect("attach", *BRIEFLY, process.pid, tool=[*without_rights, *COMMAND])
    assert ran.code == 125 and f"sudo -E {sys.executable} -m hangbisect attach {process.pid}" in ran.err


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["4194305"], 125, "there is no process 4194305"),
        (["train.py"], 2, "is not a process id"),
        (["--job", "1; true"], 2, "the number of a Slurm job"),
        (["--job", "1", "4194305"], 2, "either PIDs or --job"),
        (["--launcher", "false", "4194305"], 125, "false did not answer"),
    ],
)
def test_what_cannot_be_looked_at_is_said(arguments, code, said):
    ran = hangbisect("attach", *arguments)
    assert ran.code == code and said in ran.err


def test_stack_memory_tells_a_thread_that_makes_calls_from_one_that_waits():
    asked, answered = queue.SimpleQueue(), queue.SimpleQueue()

    def serve():
        while work := asked.get():
            answered.put(work())

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()

    def copies():
        wait_until(lambda: processes.waits_without_limit(os.getpid(), thread.native_id))
        return stack_memory.copies(os.getpid(), {thread.native_id: thread.ident})

    first, idle = copies(), copies()
    asked.put(lambda: [compile("(" * 20 + ")" * 20, "", "eval"), os.listdir(), os.path.realpath(".")])
    answered.get()
    later = copies()
    asked.put(None)
    assert (stack_memory.rewritten(first, idle), stack_memory.rewritten(idle, later)) == (set(), {thread.native_id})


# The rest is on SIMULATED looks at processes with a GPU.

GPU_WAIT = ThreadStack(
    "MainThread",
    ("/app/train.py:88 in step", "/app/train.py:99 in <module>"),
    ("cudaStreamSynchronize (libcudart.so)",),
)
ELSEWHERE = ThreadStack("MainThread", ("/app/train.py:40 in save",), state="S", wchan="hrtimer_nanosleep")
SPINNING = ThreadMotion(samples=9000, share_of_a_core=1.0)
MOVING = dataclasses.replace(SPINNING, changed_frames=1)


def look_at(*threads, host="node0", first_rank=None, queues=()):
    """A look at one process for each pair of a main thread and its motion."""
    ranks = [None if first_rank is None else first_rank + n for n in range(len(threads))]
    stacks = tuple(ProcessStacks(100 + n, ranks[n], threads=(t,), host=host) for n, (t, _) in enumerate(threads))
    motion = tuple(ProcessMotion(100 + n, (moved,), has_a_gpu=True) for n, (_, moved) in enumerate(threads))
    on_the_host = tuple(dataclasses.replace(queue, host=host) for queue in queues)
    return Observed(host, Snapshot(stacks, gpu=GpuState(on_the_host)), motion, 10.0)


def queue_at(kernel, *, moving=False, pid=100):
    return GpuQueue(pid, 7, 9, moving, Packet("kernel", kernel))


@pytest.mark.parametrize(
    ("look", "state"),
    [
        (look_at((GPU_WAIT, SPINNING)), "stuck"),
        (look_at((GPU_WAIT, MOVING)), "busy"),
        (look_at((GPU_WAIT, dataclasses.replace(SPINNING, samples=0))), "busy"),
        (look_at((GPU_WAIT, dataclasses.replace(SPINNING, written=80))), "busy"),
        (
            look_at(
                (dataclasses.replace(GPU_WAIT, native=("f (libamd_comgr.so)", "g (libamdhip64.so)")), SPINNING)
            ),
            "busy",
        ),
        (look_at((GPU_WAIT, SPINNING), queues=[queue_at("slow", moving=True)]), "busy"),
        (look_at((GPU_WAIT, SPINNING), queues=[queue_at("loops"), queue_at("other", moving=True)]), "stuck"),
        (look_at((GPU_WAIT, dataclasses.replace(SPINNING, rewrote_its_stack=True))), "busy"),
        (look_at((GPU_WAIT, SPINNING), (ELSEWHERE, ThreadMotion(sleeps=200, written=10**7)), first_rank=0), "busy"),
        (look_at((GPU_WAIT, SPINNING), (ELSEWHERE, ThreadMotion(sleeps=10, written=100)), first_rank=0), "stuck"),
        (look_at((ELSEWHERE, MOVING), queues=[queue_at("loops")]), "stuck"),
        (
            look_at((GPU_WAIT, SPINNING), (ELSEWHERE, MOVING), first_rank=0, queues=[queue_at("ncclDevKernel")]),
            "busy",
        ),
        (look_at((GPU_WAIT, SPINNING), (ELSEWHERE, MOVING), first_rank=0, queues=[queue_at("loops")]), "stuck"),
    ],
)
def test_a_wait_for_the_gpu_is_a_hang_only_if_nothing_explains_it(look, state):
    assert live_verdict.judge([look]).stall.state == state


def test_of_ranks_in_one_place_the_one_whose_kernel_is_no_collective_is_named():
    queues = [queue_at("ncclDevKernel", pid=100), queue_at("loops", pid=101), queue_at("ncclDevKernel", pid=102)]
    stall = live_verdict.judge([look_at(*[(GPU_WAIT, SPINNING)] * 3, first_rank=0, queues=queues)]).stall
    assert stall.summary.startswith("rank 1 on node0 waits for the GPU at /app/train.py:88")


def test_1024_ranks_fold_into_one_screen():
    def node(number):
        threads = [
            (ELSEWHERE, ThreadMotion(samples=500)) if 8 * number + n == 613 else (GPU_WAIT, SPINNING)
            for n in range(8)
        ]
        return look_at(*threads, host=f"node{number}", first_rank=8 * number)

    stall = live_verdict.judge([node(number) for number in range(128)]).stall
    result = Result(run="out", command="attach", trace=Trace(program=(), verdict="hang", stall=stall))
    screen = terminal.render(result).split("\n")
    assert len(screen) <= 24 and max(map(len, screen)) <= 80 and bug_report(result).count("\n") < 120
    assert "rank 613 on node76 is at /app/train.py:40" in stall.summary and "0-612, 614-1023" in "".join(screen)
