"""hangbisect on ROCm's real HIP, HSA and rocBLAS. The kernel driver, the card and every fault are SIMULATED."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from hardware import MES_FIRMWARE, write_hardware
from harness import as_json, cures, hangbisect, probes

from hangbisect import Machine
from hangbisect.model import flags, gfx
from hangbisect.model.case import merged

HERE = Path(__file__).parent
GFX1100, GFX1031 = 110000, 100301
FIVE_ROWS = 5 * 2**16
# Each flag that is tried costs probes. Tests that are not about the catalogue try only the one that cures.
ONLY_SDMA = [f"--keep={flag.name}" for flag in flags.CATALOGUE if flag.name != "HSA_ENABLE_SDMA"]


def simulated_machine(fault=None, target=GFX1100):
    """The words that run a command on it."""
    write_hardware(Path("hardware"), target)
    shutil.copy(HERE / "hip_calls.py", ".")
    planted = [f"SIMULATED_FAULT={fault}", f"SIMULATED_BYTES={FIVE_ROWS}"] if fault else []
    return [str(HERE / "enter.sh"), os.environ["ROCM_ROOT"], str(Path("hardware").absolute()), *planted]


def on(machine):
    return ("--launcher", shlex.join(machine), "--python", "python3", "--out", "out", "--timeout", "5")


def run(machine, *calls, options=ONLY_SDMA):
    dims = ["--dim", "rows=7"] if "{rows}" in calls else []
    return as_json("run", *on(machine), *dims, *options, "--", "python3", "hip_calls.py", *calls)


def report():
    return Path("out/report.md").read_text()


def by_hand(machine, core_limit):
    """What the repro of the report prints. After a reset or a fault, HIP may never let its process end."""
    Path("shown.py").write_text(re.search("```python\n(.*?)```", report(), re.S)[1])
    shell = ["sh", "-c", f'ulimit -c {core_limit}; exec timeout -s KILL 8 "$@"', "sh"]
    done = subprocess.run([*machine, *shell, "python3", "shown.py"], capture_output=True, text=True)
    assert done.returncode != 0 and not list(Path().glob("*core*"))
    return done.stderr


def test_a_stall_is_shrunk_and_cured_from_the_whole_catalogue():
    finding = run(simulated_machine("stall"), "copy", "{rows}", options=()).finding
    assert (finding["verdict"], finding["smallest"]["dims"], finding["confirmed"]) == ("hang", {"rows": 5}, True)
    assert {"HSA_ENABLE_SDMA": "0"} in cures(finding)
    assert re.search(r"### ROCm Component\n\n.*HIP.*by the native stack", report())


@pytest.mark.parametrize(
    ("fault", "verdict", "said", "logged"),
    [
        ("reset", "hang", "HIP error: unspecified launch failure", "GPU reset begin!"),
        ("fault", "error", "HIP error: an illegal memory access was encountered", "page fault"),
    ],
)
def test_the_repro_fails_as_its_report_says_under_any_core_limit(fault, verdict, said, logged):
    machine = simulated_machine(fault)
    finding = run(machine, "copy", "{rows}").finding
    assert (finding["verdict"], finding["smallest"]["dims"], finding["also_seen"]) == (verdict, {"rows": 5}, [])
    assert cures(finding) == [{"HSA_ENABLE_SDMA": "0"}]
    assert said in finding["message"] and said in report() and logged in report()
    assert said in by_hand(machine, "0") and said in by_hand(machine, "unlimited")


@pytest.mark.parametrize(("fault", "said"), [("reset", "GPU Hang"), ("fault", "Memory access fault")])
def test_an_abort_is_the_same_failure_as_the_exception(fault, said):
    aborting = "HIP_SKIP_ABORT_ON_GPU_ERROR"
    options = [f"--env={aborting}=0", *(kept for kept in ONLY_SDMA if aborting not in kept)]
    finding = run(simulated_machine(fault), "copy", "{rows}", options=options).finding
    assert said in probes()[0][1]["message"]
    # Without the flag it is an exception, so the flag can go only if that is taken for the same failure.
    assert (finding["smallest"]["dims"], finding["smallest"]["env"], finding["also_seen"]) == ({"rows": 5}, {}, [])


def test_the_runtime_works_under_every_flag_that_is_tried():
    machine, rocm = simulated_machine(), Machine(device="cuda:0", rocm="7.2")
    remedies = flags.remedies(rocm)
    for change in (merged(remedies), merged(reversed(remedies))):
        settings = [f"{name}={value}" for name, value in change.env.items()]
        subprocess.run([*machine, *settings, "python3", "hip_calls.py", "copy", "9"], check=True, timeout=60)


def test_the_runtime_knows_each_flag_of_its_own_by_our_spelling():
    libraries = Path(os.environ["ROCM_ROOT"], "usr/lib")
    code = b"".join(
        next(libraries.glob(f"*/{name}.so.*")).read_bytes() for name in ("libamdhip64", "libhsa-runtime64")
    )
    ours = [flag.name for flag in flags.CATALOGUE if re.match("(HSA|HIP|GPU|AMD|ROC|DEBUG)_", flag.name)]
    assert ours and [name for name in ours if name.encode() + b"\0" not in code] == []


@pytest.mark.parametrize(("call", "said"), [("multiply", "rocBLAS error: Cannot read"), ("scale", "SIGSEGV")])
def test_no_code_for_the_card_is_no_bug_and_the_override_cures_it(call, said):
    ran = run(simulated_machine(target=GFX1031), call, options=())
    assert (ran.code, ran.finding["verdict"]) == (125, "unsupported") and said in ran.finding["message"]
    assert cures(ran.finding) == [{gfx.OVERRIDE: "10.3.0"}]
    assert "This is no bug report" in report() and "[Issue]" not in report()


def test_the_override_of_the_cards_own_node_is_the_one_that_is_changed():
    own = f"{gfx.OVERRIDE}_1"
    ran = run([*simulated_machine(target=GFX1031), f"{own}=10.3.2"], "scale", options=())
    assert ran.json["machine"]["flags"] == {own: "10.3.2"} and "no code for gfx1032" in ran.finding["message"]
    assert cures(ran.finding) == [{own: "10.3.0"}]


def test_doctor_finds_the_override_where_even_the_control_has_no_code():
    shutil.copy(HERE / "fake_torch.py", "torch.py")
    ran = as_json("doctor", *on([*simulated_machine(target=GFX1031), f"PYTHONPATH={Path.cwd()}"]))
    assert (ran.code, ran.finding["verdict"]) == (125, "unsupported")
    assert "this torch has no code for gfx1031" in ran.finding["message"]
    assert cures(ran.finding) == [{gfx.OVERRIDE: "10.3.0"}]


def test_doctor_gives_the_facts_where_there_is_no_torch():
    ran = hangbisect("doctor", *on([*simulated_machine(target=GFX1031), f"{gfx.OVERRIDE}=10.3.0"]))
    assert ran.code == 125 and "torch cannot be imported" in ran.err
    for fact in ("gfx1031", f"mes_fw_version={MES_FIRMWARE}", "amdgpu.cwsr_enable=0 iommu=pt", "=10.3.0"):
        assert fact in ran.out and fact in report()
    assert "libamdhip64-7 7." in report() and "The distribution's packages" in report()
    assert "root=UUID" not in report()
