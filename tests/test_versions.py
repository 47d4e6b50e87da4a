import itertools
import subprocess
import sys
from pathlib import Path

import pytest
from harness import as_json, hangbisect, program, write

from hangbisect.execution.gpu_locks import Placement

BY_RELEASE = """
    release = os.environ["RELEASE"]
    if release == "lacking": import no_such_module
    if release == "other": raise KeyError(release)
    sys.exit(125 if release == "broken" else n > 20 and int(release) >= 3)
"""


def compare(releases, *options):
    environments = [word for release in releases for word in ("--launcher", f"env RELEASE={release}")]
    return as_json(
        "versions", *environments, *options, "--", "run", "--dim", "n=99", "--", program(BY_RELEASE), "{n}"
    )


def verdicts(ran):
    return [target["result"]["cases"][0]["verdict"] for target in ran.json["targets"]]


def test_the_first_bad_of_four_is_named_and_shrunk():
    ran = compare(["broken", 1, 3, 4], "--out", "out", "--junit", "junit.xml")
    assert (ran.code, ran.json["first_bad"]) == (1, "env RELEASE=3")
    assert verdicts(ran) == ["unsupported", "pass", "error", "error"]
    shrunk, later = (target["result"]["findings"][0] for target in ran.json["targets"][2:])
    assert (shrunk["smallest"]["dims"], later["smallest"]["dims"]) == ({"n": 21}, {"n": 99})
    assert Path("junit.xml").read_text().count("<testsuite ") == 4
    assert "First bad: env RELEASE=3" in hangbisect("resume", "out").out


@pytest.mark.parametrize("between", ["broken", "lacking", "other"])
def test_an_environment_that_does_not_show_the_failure_is_neither_bad_nor_ruled_out(between):
    found = compare([1, between, 3, "lacking"]).json
    assert (found["first_bad"], found["first_bad_range"]) == (None, [f"env RELEASE={between}", "env RELEASE=3"])
    assert found["targets"][2]["result"]["findings"][0]["smallest"]["dims"] == {"n": 21}


def test_a_traced_program_is_compared():
    app = write("app.py", "import os\nif os.environ['RELEASE'] > '1': os.abort()")
    environments = [word for release in "123" for word in ("--launcher", f"env RELEASE={release}")]
    assert (
        as_json("versions", *environments, "--", "trace", "--", "python", app).json["first_bad"] == "env RELEASE=2"
    )


def test_many_environments_are_bisected_unless_all_are_asked_for():
    releases = [0, 1, "broken", 2, *range(3, 7)]
    some, everything = compare(releases), compare(releases, "--all")
    assert some.json["first_bad"] == everything.json["first_bad"] == "env RELEASE=3"
    assert verdicts(some).count(None) >= 3 and None not in verdicts(everything)


def test_an_environment_that_cannot_run_is_untestable_and_one_that_hangs_at_import_is_bad():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "hangs"], check=True)
    site = next(Path("hangs").glob("lib/*/site-packages"))
    write(site / "torch/__init__.py", "import time; time.sleep(600)")
    write(site / "torch/version.py", "__version__ = '2.13.0+rocm7.1'\nhip = '7.1.0'")
    environments = ("--python", "missing", "--launcher", "false", "--python", "hangs")
    ran = hangbisect("versions", *environments, "--", "linear", "8x8", "--startup-timeout", 3, "--no-shrink")
    assert ran.code == 1 and "First bad: hangs" in ran.out
    missing, launcher, hangs = [line for line in ran.out.splitlines() if line[:1] != " "][1:4]
    assert "untestable" in missing and "untestable" in launcher
    assert hangs.split()[:5] == ["hangs", "2.13.0+rocm7.1", "ROCm", "7.1", "hang"]


@pytest.mark.parametrize(("gpus", "at_once"), [((0, 1), True), ((0, 0), False)])
def test_launchers_work_at_once_unless_they_share_a_gpu(gpus, at_once):
    meeting = """
        open(f"here-{os.getpid()}", "w").close()
        for _ in range(600 if os.environ["AT_ONCE"] == "True" else 20):
            if sum(name.startswith("here-") for name in os.listdir()) > 1:
                open("met", "w").close()
            if not os.path.exists("met"):
                time.sleep(0.05)
        os.remove(f"here-{os.getpid()}")
    """
    launchers = [f"env CUDA_VISIBLE_DEVICES={gpu} ENVIRONMENT={n} AT_ONCE={at_once}" for n, gpu in enumerate(gpus)]
    environments = itertools.chain.from_iterable(("--launcher", launcher) for launcher in launchers)
    assert hangbisect("versions", *environments, "--", "run", "--timeout", 60, "--", program(meeting)).code == 0
    assert Path("met").exists() == at_once


def test_scan_shares_its_cases_among_launchers_and_goes_on_without_a_dead_one():
    setup = write("setup.py", "import os, time\nopen('on-' + os.environ['CUDA_VISIBLE_DEVICES'], 'w').close()")
    launchers = (
        "--launcher",
        "env CUDA_VISIBLE_DEVICES=0",
        "--launcher",
        "env CUDA_VISIBLE_DEVICES=1",
        "--launcher",
        "false",
    )
    ran = as_json("scan", write("list.txt", "8x8\n9x9\n10x10\n"), *launchers, "--setup", setup, "--device", "cpu")
    assert ran.code == 0 and "Going on without false" in ran.err
    assert ran.json["probes"]["total"] == 4 and Path("on-0").exists() and Path("on-1").exists()


@pytest.mark.parametrize(
    ("one", "other", "shared"),
    [
        ({}, {}, True),
        ({}, {"HIP_VISIBLE_DEVICES": "1"}, True),
        ({"HIP_VISIBLE_DEVICES": "0,1"}, {"HIP_VISIBLE_DEVICES": "1"}, True),
        ({"ROCR_VISIBLE_DEVICES": "0"}, {"ROCR_VISIBLE_DEVICES": "GPU-4b2c"}, True),
        ({"ROCR_VISIBLE_DEVICES": "1"}, {"HIP_VISIBLE_DEVICES": "0"}, True),
        (
            {"SLURM_STEP_GPUS": "2", "CUDA_VISIBLE_DEVICES": "0"},
            {"SLURM_STEP_GPUS": "3", "CUDA_VISIBLE_DEVICES": "0"},
            False,
        ),
    ],
)
def test_two_placements_share_a_gpu_unless_it_is_plain_that_they_do_not(one, other, shared):
    assert Placement("boot", "a", True, one).may_share(Placement("boot", "b", True, other)) == shared
    assert not Placement("boot", "a", True, one).may_share(Placement("another", "b", True, other))
