"""The verdict on a program, whatever its exit status. The programs are real, and their GPU faults are SIMULATED."""

import json
import signal
from pathlib import Path

import pytest
from harness import as_json, started, wait_until, write

from hangbisect.diagnosis.program_verdict import Failure, judge_program
from hangbisect.diagnosis.recording import (
    Began,
    Died,
    Ended,
    EndingsLogged,
    Raised,
    Recording,
    Signalled,
    ThreadDied,
)
from hangbisect.execution.case_verdict import Expectation, judge
from hangbisect.model.call import Call
from hangbisect.model.outcome import Outcome
from hangbisect.model.results import Result
from hangbisect.report.next_step import next_step
from hangbisect.under_test.common import ring
from hangbisect.under_test.common.protocol import Observation

GPU_ERROR = "RuntimeError: HIP error: an illegal memory access was encountered"
# An op of the program's own is not replayed, which keeps these runs short.
OWN_OP = """\
import faulthandler, multiprocessing, os, signal, subprocess, sys, threading, time, torch
def gpu_error(): raise RuntimeError("HIP error: an illegal memory access was encountered")
acts = dict(error=gpu_error, abort=os.abort, hang=lambda: time.sleep(600), slow=lambda: time.sleep(1.2))
acts.update(brief=lambda: time.sleep(0.02), killed=lambda: os.kill(os.getpid(), signal.SIGKILL))
library = torch.library.Library("mine", "DEF")
library.define("op(Tensor x, str act) -> Tensor")
library.impl("op", lambda x, act: acts[act]() or x.clone(), "CPU")
def op(act): torch.ops.mine.op(torch.ones(3), act)
def worker(target, *args):
    process = multiprocessing.get_context("fork").Process(target=target, args=args)
    process.start()
    return process
"""


def traced(body, shell="python app.py", head=OWN_OP, timeout=5):
    write("app.py", head + body)
    return as_json("trace", "--device", "cpu", "--timeout", timeout, "--", "sh", "-c", shell)


def test_a_program_that_is_left_in_the_background_does_not_pass():
    ran = traced(
        "op('brief'); open('began', 'w'); time.sleep(600)", "python app.py & until [ -e began ]; do sleep .1; done"
    )
    assert (ran.code, ran.json["verdict"]) == (125, None) and "in the background" in ran.json["reason"]


def test_a_helper_that_is_left_in_the_background_spoils_no_pass():
    assert traced("op('brief')", "sleep 600 & python app.py").json["verdict"] == "pass"


def test_nothing_is_tried_on_a_program_that_lacks_its_input():
    ran = as_json("fix", "--device", "cpu", "--", "python", write("app.py", "import torch; torch.ones(1); input()"))
    assert ran.json["fix"]["runs"] == 1 and "asked for input" in ran.json["trace"]["notes"][0]


def test_each_fault_of_a_worker_counts_though_the_program_exits_with_0():
    ran = traced(
        "worker(op, 'error').join()\n"
        "worker(lambda: (faulthandler.enable(), op('abort'))).join()\n"
        "worker(op, 'killed').join()\n"
        "stuck = worker(op, 'hang'); stuck.join(2); stuck.terminate()"
    )
    trace = ran.json["trace"]
    assert (ran.code, trace["verdict"], trace["suspect"]["op"]) == (1, "error", "mine::op")
    errors = [op["error"] for op in trace["caught"]]
    assert errors[0] == GPU_ERROR and errors[1].endswith("SIGABRT") and errors[2].endswith("SIGKILL")
    assert errors[3].startswith("an op never ended")


def test_a_crash_under_the_programs_own_faulthandler_behind_a_shell_names_its_op():
    trace = traced("faulthandler.enable(); op('abort')", "python app.py 2>/dev/null; echo done").json["trace"]
    assert (trace["verdict"], trace["suspect"]["op"]) == ("crash", "mine::op")


def test_an_op_that_the_program_gives_up_on_is_a_hang():
    ran = traced("t = threading.Thread(target=op, args=['hang'], daemon=True); t.start(); t.join(0.5)", timeout=2)
    assert (ran.code, ran.json["trace"]["verdict"], ran.json["trace"]["suspect"]["op"]) == (1, "hang", "mine::op")


def test_ctrl_c_in_a_stuck_op_names_it():
    app = write("app.py", OWN_OP + "acts['hang'] = lambda: open('ready', 'w') and time.sleep(600)\nop('hang')")
    with started("trace", "--json", "--device", "cpu", "--timeout", 300, "--", "python", app) as tool:
        wait_until(Path("ready").exists)
        tool.send_signal(signal.SIGINT)
        trace = json.loads(tool.communicate(timeout=60)[0])["trace"]
    assert (tool.returncode, trace["verdict"], trace["suspect"]["op"]) == (130, None, "mine::op")


def test_a_healthy_program_that_cuts_work_short_passes():
    ran = traced(
        "def busy(_=None):\n"
        "    while True: op('brief')\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool: pool.map_async(busy, [0]); time.sleep(0.5)\n"
        "killed = worker(busy); time.sleep(0.3); killed.kill(); killed.join()\n"
        "next(iter(torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context='fork')))\n"
        "try: torch.ones(2, 3) @ torch.ones(4, 5)\n"
        "except RuntimeError: pass\n"
        "assert subprocess.run([sys.executable, '-c', 'import not_there']).returncode\n"
        "threading.Thread(target=op, args=['slow'], daemon=True).start(); time.sleep(0.9)",
        "python -c 'import not_there' || python app.py | cat",
    )
    assert (ran.code, ran.json["trace"]["verdict"]) == (0, "pass")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sys.modules['torch'] = sys; raise SystemExit(3)", "ended with exit code 3"),
        ("threading.Thread(target=lambda: 1 / 0, name='feed').start()", "thread feed died: ZeroDivisionError"),
        (
            "class Own(multiprocessing.Process):\n    def run(self): [][0]\nOwn().start()",
            "died: IndexError",
        ),
    ],
)
def test_a_failure_outside_torch_is_seen_behind_tee(body, message):
    ran = traced(body, "python app.py 2>&1 | tee log", head="import multiprocessing, sys, threading\n")
    assert ran.code != 0 and message in ran.json["trace"]["message"]


def test_pytests_expected_failures_are_no_failure():
    tests = "import pytest\n@pytest.mark.xfail\ndef test_known(): assert 0"
    assert traced(tests, "python -m pytest -q -p no:cacheprovider app.py | cat", head="").code == 0


def test_an_exception_is_seen_though_the_program_has_replaced_the_hook():
    ran = traced("import sys\nsys.excepthook = lambda *_: None\n1 / 0", "python app.py | cat", head="")
    assert "died: ZeroDivisionError" in ran.json["trace"]["message"]


PASSED = Outcome("pass")


def began(pid, parent=1):
    return EndingsLogged(pid, 0.0), Began(pid, 0.0, parent, None, ())


def call(pid=10, at=1.0, state=ring.DONE, **more):
    return Call("aten.mm.default", True, ("app.py:3",), [], pid=pid, began=at, state=state, number=int(at), **more)


def judged(events, calls=(), outcome=PASSED):
    rings = {pid: tuple(one for one in calls if one.pid == pid) for pid in {one.pid for one in calls}}
    return judge_program(("python",), Recording(tuple(calls), rings, all_events=(*began(10), *events)), outcome)


EXIT_1 = Outcome("error", message="exit code 1", status=1)
CAUGHT = Raised(10, 1.0, call(), GPU_ERROR)


@pytest.mark.parametrize(
    ("events", "outcome"),
    [
        ([CAUGHT], Outcome("pass")),
        ([CAUGHT], EXIT_1),
        ([CAUGHT, Died(10, 2.0, "ValueError: no", f"ValueError: no\n{GPU_ERROR}")], EXIT_1),
        ([CAUGHT, Died(10, 2.0, "NameError: y", "NameError: y", while_handling=GPU_ERROR)], EXIT_1),
        ([CAUGHT], Outcome("interrupted", stopped_for="user")),
    ],
)
def test_a_caught_gpu_error_is_the_failure(events, outcome):
    verdict = judged(events, [call()], outcome)
    assert (verdict.trace.verdict, verdict.trace.message) == ("error", GPU_ERROR)
    assert verdict.failure.call == verdict.suspect is not None and not verdict.failure.is_programs_mistake


def test_a_mistake_that_follows_a_caught_gpu_error_leaves_that_error_to_be_cured():
    error = "AttributeError: 'NoneType' object has no attribute 'sum'"
    verdict = judged([CAUGHT, Died(10, 2.0, error, error)], [call()], Outcome("error", message=error, status=1))
    assert (verdict.trace.message, verdict.failure.message) == (error, GPU_ERROR)


def test_a_launchers_child_is_the_program_and_a_working_programs_child_is_a_helper():
    events = [*began(11, parent=10), Died(11, 2.0, "ValueError: no", "ValueError: no")]
    assert judged(events, [call(11)]).trace.message == "process 11 died: ValueError: no"
    assert judged(events, [call(11), call(10)]).failure is None


def test_a_librarys_background_thread_may_die():
    line = "/env/lib/python3.11/site-packages/hub/telemetry.py:9"
    assert judged([ThreadDied(10, 2.0, "OSError: offline", "", lines=(line,), ident=7)], [call()]).failure is None


@pytest.mark.parametrize(
    ("earlier", "ended", "verdict"), [([], 9.2, "pass"), ([], 12, "hang"), ([1, 5], 12, "pass")]
)
def test_an_op_that_is_cut_short_is_stuck_only_after_an_unusual_time(earlier, ended, verdict):
    calls = [*(call(11, at) for at in earlier), call(11, 9.0, ring.IN_FLIGHT, tid=11)]
    events = [*began(11, parent=10), Signalled(10, ended, 11, 15), Ended(11, ended + 0.1)]
    assert judged(events, calls).trace.verdict == verdict


def test_ctrl_c_names_the_op_in_flight_and_gives_no_verdict():
    stopped = Outcome("interrupted", stopped_for="user", stuck_op=(10, 1))
    verdict = judged([Ended(10, 3.0)], [call()], stopped)
    assert (verdict.trace.verdict, verdict.trace.suspect.op, verdict.in_flight) == (None, "aten.mm.default", call())
    assert judged([], [call()], Outcome("interrupted", stopped_for="user")).failure is None


@pytest.mark.parametrize(
    ("printed", "verdict"),
    [
        (f"Process Process-1:\nTraceback (most recent call last):\n  File x\n{GPU_ERROR}\n", "error"),
        ("HW Exception by GPU node-1 reason :GPU Hang\n", "hang"),
        ("Fatal Python error: Segmentation fault\n\nCurrent thread 0x7f (most recent call first):\n", "crash"),
        ("run.sh: line 2:  4242 Aborted                 python app.py\n", "crash"),
        ("Segmentation fault (core dumped)\n", "crash"),
        ("app.py:3: UserWarning: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED, falling back\n", "pass"),
        ("Retrying after: HIP out of memory. Tried to allocate 2 GiB\n", "pass"),
        ("Aborted the download, since the file is there\n", "pass"),
        ("HIP error: none\nCUDA status: available\nNCCL error handling is on\n", "pass"),
    ],
)
@pytest.mark.parametrize("stream", ["stderr", "stdout"])
def test_an_untraced_run_that_exits_with_0_is_judged_by_what_it_printed(printed, verdict, stream):
    outcome = judge(Observation(status=0, **{stream: printed}), Expectation(30, judged_by_exit_code=True))
    found = judge_program(("python",), Recording(), outcome)
    assert found.trace.verdict == verdict and (found.failure is None) == (verdict == "pass")


@pytest.mark.parametrize(
    ("message", "is_mistake"),
    [
        ("NameError: name 'modle' is not defined", True),
        ("rank 1 died: ModuleNotFoundError: No module named 'einops'", True),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'w.pt'", True),
        ("python: can't open file 'ap.py': [Errno 2] No such file or directory", True),
        ("RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)", True),
        ("AssertionError", False),
        ("ValueError: the loss is nan", False),
        ("exit code 1", False),
        (GPU_ERROR, False),
    ],
)
def test_what_no_remedy_could_cure(message, is_mistake):
    assert Failure("error", message, None).is_programs_mistake == is_mistake


@pytest.mark.parametrize(
    ("op", "advice"), [("aten.gather.default", "--save-inputs"), ("aten.mm.default", "To get it running")]
)
def test_a_launch_failure_in_an_op_that_takes_indices_is_not_yet_for_the_vendor(op, advice):
    error = "RuntimeError: HIP error: unspecified launch failure"
    events = [Raised(10, 1.0, Call(op), error), Died(10, 2.0, error, error)]
    trace = judged(events, [call()], EXIT_1).trace
    assert advice in " ".join(next_step(Result(run="out", trace=trace)))
