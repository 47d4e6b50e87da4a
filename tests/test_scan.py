import os
from pathlib import Path

import pytest
from harness import NO_CPU_FLAGS, as_json, hangbisect, patched_linear, probes, write

from hangbisect import load_result

CPU = ("--device", "cpu")


def weights(*outs):
    return write("shapes.txt", "".join(f"layer{n} {out}x{8 + n}\n" for n, out in enumerate(outs)))


@pytest.mark.slow
def test_a_hang_that_needs_the_second_case_before_the_sixth():
    setup = patched_linear("seen.append(len(w))\nif len(w) == 6 and 2 in seen: time.sleep(600)")
    options = ("--setup", setup, "--tokens", 1, "--timeout", 3, "--max-hangs", 5, *NO_CPU_FLAGS)
    ran = as_json("scan", weights(*range(1, 9)), *options, *CPU)
    assert [case["verdict"] for case in ran.json["cases"]] == ["pass"] * 8 and ran.code == 1
    smallest = ran.finding["smallest"]
    assert smallest["op"] == "sequence"
    assert [step["dims"] for step in smallest["steps"]] == [
        {"batch": 1, "tokens": 1, "out": n, "in": 1} for n in (2, 6)
    ]


def test_passes_in_a_shared_process_are_marked_as_such():
    ran = hangbisect("scan", weights(1, 2, 3), "--reuse-process", "--tokens", 1, "--out", "out", *CPU)
    said = "3 cases passed in a shared process"
    assert ran.code == 0 and said in ran.out and said in Path("out/report.md").read_text()
    assert [row.shared for row in load_result("out").cases] == [True] * 3


def test_on_a_cpu_what_needs_a_gpu_is_unsupported_and_the_rest_runs():
    cases = (
        'op = "memcpy"\nshape = "1MiB"',
        'op = "memcpy"\nshape = "2x64"\nmethod = "2d"',
        'op = "ffn"\nshape = "8x8"',
    )
    ran = as_json(
        "scan", write("list.toml", "version = 1\n" + "".join(f"[[case]]\n{case}\n" for case in cases)), *CPU
    )
    copy, copy_2d, ffn = ran.json["cases"]
    assert (ran.code, copy_2d["verdict"], ran.json["together"]["verdict"]) == (0, "unsupported", "pass")
    assert copy["gb_per_s"] > 0 and ffn["tflops"] > 0


def test_doctor_prints_the_facts_and_counts():
    ran = hangbisect("doctor", "--timeout", 200, *CPU, env={"HSA_OVERRIDE_GFX_VERSION": "gfx1030"})
    assert ran.code == 0 and "6 of 6 passed" in ran.out
    assert os.uname().release in ran.out and "is not of the form 10.3.0" in ran.out


@pytest.mark.parametrize(
    ("torch", "said"),
    [
        ("import time; time.sleep(600)", "at import"),
        (
            "import time\n__version__ = '9.9'\nversion = None\ndevice = lambda name: time.sleep(600)",
            "at GPU start-up",
        ),
    ],
)
def test_doctor_survives_a_hang_at_start_up_and_says_which(torch, said):
    site = write("site/torch/__init__.py", torch).parent.parent
    ran = hangbisect("doctor", "--launcher", f"env PYTHONPATH={site}", "--startup-timeout", 3, "--out", "out", *CPU)
    assert ran.code == 1 and said in " ".join(ran.out.split()) and "0 of 6 passed" in ran.out
    assert probes() == []  # the control's one hang was enough
