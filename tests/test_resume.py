"""The journal: kills, torn lines, simulated reboots and full disks."""

import resource
import signal
from pathlib import Path

import pytest
from harness import (
    as_json,
    calls,
    hangbisect,
    journal,
    probes,
    program,
    simulate_reboot,
    started,
    wait_until,
    write,
)

SEARCH = ("run", "--dim", "n=300", "--hang-cost", 20, "--flag", "FIX=1", "--out", "out", "--")
FAULT = "sys.exit(n > 123 and 'FIX' not in os.environ)"


def answer(finding):
    return {key: finding[key] for key in ("smallest", "boundary", "cures", "confirmed", "complete", "rule")}


@pytest.mark.slow
def test_killed_at_many_points_it_comes_to_the_same_answer_and_repeats_nothing():
    fault = program(FAULT)
    whole = hangbisect(*SEARCH[:-3], "--json", "--", fault, "{n}")
    command = (*SEARCH, fault, "{n}")
    for records in range(1, 2 * whole.json["probes"]["total"] - 8, 47):
        with started(*command) as tool:
            wait_until(lambda records=records: len(journal()) >= records)
            tool.send_signal(signal.SIGKILL)
        with open("out/journal.jsonl", "a") as torn:
            torn.write('{"type":"end","id":9' * (records % 2))
        command = ("resume", "out")
    resumed = as_json("resume", "out")
    assert answer(resumed.finding) == answer(whole.finding)
    assert len(probes()) == resumed.json["probes"]["total"]
    before = calls()
    assert answer(as_json("resume", "out").finding) == answer(whole.finding)
    assert calls() == before


def kill_during_the_hang(signum=signal.SIGKILL):
    fault = program("if n > 32 and os.path.exists('armed'): time.sleep(600 * (n < 100))\nsys.exit(n > 32)")
    Path("armed").touch()
    options = ("--dim", "n=100", "--assume-hangs", "--hang-cost", 75, "--out", "out", "--keep", "OMP_NUM_THREADS")
    with started("run", *options, "--", fault, "{n}") as tool:
        wait_until(lambda: 33 in dict(calls()))
        tool.send_signal(signum)
        tool.wait(60)
    Path("armed").unlink()
    simulate_reboot()


def test_the_probe_that_took_the_machine_down_is_a_hang_and_never_runs_again():
    kill_during_the_hang()
    finding = as_json("resume", "out").finding
    assert (finding["verdict"], finding["smallest"]["dims"], finding["confirmed"]) == ("hang", {"n": 33}, False)
    assert [case["dims"]["n"] for case, _ in probes() if not case["env"]].count(33) == 1
    assert "took the machine down" in Path("out/report.md").read_text()


def test_retry_last_runs_it_again():
    kill_during_the_hang()
    assert as_json("resume", "out", "--retry-last").finding["verdict"] == "error"


def test_ctrl_c_before_a_reboot_is_not_taken_for_a_hang():
    kill_during_the_hang(signal.SIGINT)
    assert as_json("resume", "out").finding["verdict"] == "error"


def test_the_last_boots_kernel_lines_are_attached(monkeypatch):
    kill_during_the_hang()
    line = "amdgpu 0000:03:00.0: amdgpu: ring sdma0 timeout, signaled seq=7, emitted seq=9"
    fake = write(
        "bin/journalctl", f'#!/bin/sh\ncase "$*" in *"-b 0000"*) echo usb 1-1: new; echo "{line}";; esac\n'
    )
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", str(fake.parent), prepend=":")
    log = as_json("resume", "out").finding["kernel_log"]
    assert (log["source"], log["lines"]) == ("journalctl", [line])


def test_a_new_shell_gets_the_flags_the_folder_and_the_setup_back(tmp_path):
    fault = program("sys.exit(n > 50 and os.environ.get('HSA_XNACK') == sys.planted and os.path.exists('here'))")
    setup, _ = write("setup.py", "import sys\nsys.planted = '1'"), write("here", "")
    options = ("--dim", "n=99", "--setup", setup, "--max-hangs", 1, "--out", "out")
    assert hangbisect("run", *options, "--", fault, "{n}", env={"HSA_XNACK": "1"}).code == 1
    setup.unlink()
    ran = as_json(
        "resume", tmp_path / "out", "--max-hangs", 99, cwd="/", env={"HSA_XNACK": "0", "AMD_LOG_LEVEL": "3"}
    )
    assert ran.finding["smallest"]["dims"] == {"n": 51}
    assert ran.finding["start"]["env"] == {"HSA_XNACK": "1"} and ran.finding["complete"]


def test_another_torch_is_refused_with_the_difference():
    write("site/torch/__init__.py", "")
    write("site/torch/version.py", "__version__ = '2.5.1+rocm6.2'\nhip: Optional[str] = '6.2.41133'")
    options = ("--launcher", f"env PYTHONPATH={Path('site').absolute()}", "--max-hangs", 1)
    hangbisect(*SEARCH[:-1], *options, "--", program(FAULT), "{n}")
    write("site/torch/version.py", "__version__ = '2.7.0+rocm6.3'\nhip: Optional[str] = '6.2.41133'")
    ran = hangbisect("resume", "out")
    assert ran.code == 2 and "torch was 2.5.1+rocm6.2 and is now 2.7.0+rocm6.3" in ran.err


def test_a_folder_is_never_shared_or_overwritten():
    with started("run", "--out", "out", "--", program("time.sleep(600)")):
        wait_until(calls)
        assert "another hangbisect" in hangbisect("resume", "out").err
        assert Path("out/repro.py").exists()
    before = Path("out/journal.jsonl").read_bytes()
    assert hangbisect("run", "--out", "out", "--", "true").code == 2
    assert Path("out/journal.jsonl").read_bytes() == before


def test_a_full_disk_is_a_clear_error_and_the_run_resumes():
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    ran = hangbisect(*SEARCH, program(FAULT), "{n}", preexec_fn=small_disk)
    assert ran.code == 2 and "cannot write out/journal.jsonl" in ran.err
    assert as_json("resume", "out").finding["smallest"]["dims"] == {"n": 124}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace('"format":3', '"format":99'), "format 99"),
        (lambda text: text.replace('"type":"facts"', "garbage"), "line 2"),
        (lambda text: "", "no header"),
    ],
)
def test_a_damaged_journal_is_refused_and_left_alone(damage, message):
    hangbisect("run", "--out", "out", "--", "true")
    path = Path("out/journal.jsonl")
    path.write_text(damaged := damage(path.read_text()))
    ran = hangbisect("resume", "out")
    assert ran.code == 2 and message in ran.err and path.read_text() == damaged
