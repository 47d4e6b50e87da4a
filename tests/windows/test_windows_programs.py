"""Programs that use torch, started as people start them on Windows."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from windows_harness import (
    EXAMPLES,
    NO_CPU_FLAGS,
    TOOL,
    alive,
    as_json,
    calls,
    embedded_python,
    hangbisect,
    in_powershell,
    program,
    run,
    started,
    wait_until,
    write,
)

# Wine is slow to import torch.
FEW_IMPORTS = ("--startup-timeout=600", "--reuse-process", "--no-spares", "--device=cpu")
FAULTY = (*FEW_IMPORTS, "--timeout=3", f"--setup={EXAMPLES / 'simulated_driver.py'}")
# As ComfyUI's run_amd_gpu.bat is.
BATCH_FILE = ".\\python_embeded\\python.exe -s app\\main.py\npause\n"
HANGS_WITHOUT_A_FLAG = """
    import torch
    answer = torch.ones(3).sum().item()
    time.sleep(3600 * ("CURE" not in os.environ))
    print("the answer is", answer, flush=True)
"""


def files_in(python):
    return [path.name for path in (python / "Lib/site-packages").iterdir() if path.is_file()]


def test_a_portable_program_is_fixed_and_its_workaround_can_be_installed():
    python = embedded_python()
    program(HANGS_WITHOUT_A_FLAG, "app/main.py")
    options = ("--flag=CURE=1", "--stall-after=3", "--max-runs=3", *FEW_IMPORTS, *NO_CPU_FLAGS)
    done = hangbisect("fix", "--json", "--out=out", *options, "--", write("run.bat", BATCH_FILE).name)
    fix = json.loads(done.stdout)["fix"]
    assert fix["works"] and "the answer is 3.0" in done.stderr
    assert "hangbisect_run.pth is there until this run ends" in done.stderr and files_in(python) == []

    pasted = run(fix["command"], shell=True)
    assert "workaround.py: active" in pasted.stderr and "the answer" in pasted.stdout and files_in(python) == []

    said = run([python / "python.exe", "out/workaround.py", "--install"], check=True).stdout
    assert "installed as" in run("run.bat", shell=True).stderr
    in_powershell(said.partition("To remove it: ")[2])
    assert files_in(python) == []


def test_what_was_put_into_an_embedded_python_goes_after_a_kill():
    python = embedded_python()
    program("time.sleep(3600)", "app/main.py")
    with started(*TOOL, "trace", "--", write("run.bat", BATCH_FILE)):
        wait_until(calls)
        assert files_in(python) == ["hangbisect_run.pth"]
    wait_until(lambda: not files_in(python) and not alive(calls()[0][1]), 60)


def test_an_embedded_python_that_cannot_be_reached_is_named():
    embedded_python(imports_site=False)
    program("", "app/main.py")
    done = hangbisect("trace", "--check", "--", write("run.bat", BATCH_FILE))
    assert "add the line `import site`" in done.stderr
    assert done.returncode == 125 and "no op was traced" in done.stderr


ON_A_CONSOLE = """
    import subprocess, sys
    with open("CONOUT$", "w") as console:
        sys.exit(subprocess.call(sys.argv[1:], stdout=console, stderr=console))
"""
WITH_A_CHILD = r"""
    print("caf\xe9 \u2588")
    child = subprocess.run([sys.executable, "-c", "print('caf\\xe9')"], capture_output=True)
    with open("seen", "a") as seen:
        print(sys.stdout.encoding, sys.stdout.line_buffering, child.stdout, file=seen)
"""


@pytest.mark.parametrize("is_embedded", [False, True])
def test_on_a_console_a_program_prints_any_letter_and_its_own_pipes_get_their_usual_bytes(is_embedded, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [embedded_python() / "python.exe" if is_embedded else sys.executable, program(WITH_A_CHILD)]
    for prefix in ([], [*TOOL, "fix", "--device=cpu", "--"]):
        on_a_console = [sys.executable, write("console.py", ON_A_CONSOLE), *prefix, *command]
        run(on_a_console, check=True, creationflags=subprocess.CREATE_NO_WINDOW)
    plain, traced, untraced = Path("seen").read_text().splitlines()
    assert plain == traced == untraced == r"utf-8 True b'caf\xe9\r\n'"


def test_an_op_is_shrunk_and_its_repro_hangs_by_itself():
    case = ("linear", "3840x8", "--dtype=fp16", "--tokens=1", "--flag=HSA_ENABLE_SDMA=0", "--no-confirm")
    (finding,) = as_json(*case, *FAULTY, *NO_CPU_FLAGS)["findings"]
    assert finding["verdict"] == "hang" and finding["smallest"]["dims"]["out"] == 2049
    assert {"HSA_ENABLE_SDMA": "0"} in [cure["env"] for cure in finding["cures"]]
    with open("output", "w") as output, started(sys.executable, finding["repro"], stdout=output) as repro:
        wait_until(lambda: "[phase] op" in Path("output").read_text() or repro.poll() is not None)
        assert repro.poll() is None


def test_scan_and_doctor_pass_on_a_healthy_machine():
    assert as_json("scan", write("list.txt", "8x4\n16x4\n"), *FEW_IMPORTS)["verdict"] == "pass"
    result = as_json("doctor", "--startup-timeout=600", "--device=cpu")
    assert result["verdict"] == "pass" and result["machine"]["os"].startswith("Windows")
    assert hangbisect("scan", "z-image-turbo", "--list").returncode == 0  # the wheel has the lists


DEADLOCK = """
    import threading
    lock = threading.Lock()
    lock.acquire()
    with lock: pass
"""


def test_attach_names_the_stuck_line_and_leaves_the_process_running():
    with started(sys.executable, program(DEADLOCK)):
        wait_until(calls)
        ((_, pid),) = calls()
        done = hangbisect("attach", pid)
        assert done.returncode == 1 and "fault.py:9" in done.stdout and alive(pid)


@pytest.mark.parametrize(("body", "state"), [("time.sleep(3600)", "idle"), ("while True: n += 1", "busy")])
def test_attach_takes_neither_sleep_nor_work_for_a_hang(body, state):
    with started(sys.executable, program(body)):
        wait_until(calls)
        assert as_json("attach", "--timeout=2", calls()[0][1])["trace"]["stall"]["state"] == state


def test_watch_ends_a_program_whose_data_loader_is_stuck():
    loader = """
        import threading, torch
        lock = threading.Lock()
        def collate(batch):
            lock.acquire()
        if __name__ == "__main__":
            list(torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=collate))
    """
    done = hangbisect("watch", "--timeout=5", "--kill", "--", program(loader))
    assert done.returncode == 1 and "fault.py:9" in done.stdout + done.stderr
    assert not any(alive(pid) for _, pid in calls())


def test_watch_gives_the_programs_status_or_ends_one_that_is_stuck():
    assert hangbisect("watch", "--", program("sys.exit(300)")).returncode == 300
    done = hangbisect("watch", "--timeout=3", "--kill", "--", program(DEADLOCK))
    assert done.returncode == 1 and "fault.py:9" in done.stdout + done.stderr and not alive(calls()[-1][1])


RESTARTS = """
    if n == 0:
        os.execv(sys.executable, [sys.executable, "fault.py", "1"])
    time.sleep(2)
    import faulthandler; faulthandler._read_null()
"""


@pytest.mark.parametrize("command", ["trace", "watch"])
@pytest.mark.parametrize("behind", [[], ["cmd", "/c"]])
def test_a_program_is_followed_through_its_restart(command, behind):
    trace = as_json(command, "--", *behind, "python", program(RESTARTS))["trace"]
    assert trace["verdict"] == "crash" and "access violation" in trace["message"]


def test_a_child_that_is_merely_left_behind_is_not_followed():
    leaves = "time.sleep(3600) if n else subprocess.Popen([sys.executable, __file__, '1']) and time.sleep(3)"
    assert hangbisect("trace", "--", program(leaves)).returncode == 0
    assert len(calls()) == 2 and not any(alive(pid) for _, pid in calls())


def test_a_batch_file_that_does_not_wait_for_its_program_does_not_pass():
    program("time.sleep(3600)")
    done = hangbisect("fix", "--device=cpu", "--", write("run.bat", 'start "" /b python fault.py'))
    assert done.returncode == 125 and "start /wait" in done.stderr


def test_a_failure_that_stands_is_the_same_one_under_a_workaround():
    script = program("import torch; assert not torch.ones(1), 'bad image'")
    fix = as_json("fix", "--max-runs=2", "--flag=A=1", *FEW_IMPORTS, *NO_CPU_FLAGS, "--", script)["fix"]
    assert (fix["state"], fix["runs"]) == ("fails", 2) and "another way" not in str(fix["notes"])


def test_a_worker_that_the_program_ends_with_taskkill_is_no_failure():
    ends_its_worker = """
        import multiprocessing
        def work():
            import torch; torch.ones(1); open("began", "w"); time.sleep(3600)
        if __name__ == "__main__":
            worker = multiprocessing.Process(target=work)
            worker.start()
            while not os.path.exists("began"): time.sleep(0.1)
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(worker.pid)], check=True)
            worker.join()
    """
    assert hangbisect("trace", "--", program(ends_its_worker)).returncode == 0


def test_ranks_that_disagree_are_a_hang():
    ranks = """
        import torch, torch.distributed as dist
        def rank(number):
            dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=number, world_size=2)
            dist.barrier() if number else dist.all_reduce(torch.ones(3))
        if __name__ == "__main__":
            torch.multiprocessing.spawn(rank, nprocs=2)
    """
    trace = as_json("trace", "--timeout=5", "--stall-after=120", "--", program(ranks))["trace"]
    assert trace["verdict"] == "hang" and "a collective did not end" in trace["message"]


def test_a_crash_in_a_traced_op_is_found_with_its_line():
    crash = "import faulthandler, torch\nlibrary = torch.library.Library('aten', 'IMPL')\n"
    crash += "library.impl('cumsum', lambda *_, **__: faulthandler._read_null(), 'CPU')\ntorch.ones(3).cumsum(0)\n"
    script = write(os.path.join("ünï", "app.py"), crash)
    done = hangbisect("trace", "--no-shrink", *FEW_IMPORTS, "--", sys.executable, script)
    assert done.returncode == 1 and "access violation" in done.stdout and "ünï/app.py:4" in done.stdout
