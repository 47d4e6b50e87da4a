"""The Python API. The faults are SIMULATED."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import write

import hangbisect
from hangbisect import Settings, Stack, UsageError


def test_a_closure_is_searched_over_dims_choices_and_flags():
    limit, here = 40, os.getpid()

    def work(n, width):
        assert os.getpid() != here
        if n > limit and width == 16 and "FIX" not in os.environ:
            os.abort()

    notes = []
    result = hangbisect.bisect_function(
        work,
        Settings(flags=(("FIX", "1"),), out="out"),
        dims={"n": (30, 50)},
        choices={"width": [16, 32]},
        observer=hangbisect.Observer(note=notes.append),
    )
    (finding,) = result.findings
    assert (finding.verdict, finding.smallest.dims, result.exit_code) == ("crash", {"n": 41}, 1)
    assert sorted(map(str, finding.cures)) == ["FIX=1", "width 32"]
    assert "hangbisect resume out" in notes[0]
    assert hangbisect.load_result("out") == result
    assert json.loads(hangbisect.to_json(result)) == json.loads(Path("out/result.json").read_text())
    assert hangbisect.resume("out").findings == result.findings
    assert "FIX=1" in hangbisect.write_report("out", form="pytorch")


def test_a_lambda_in_a_notebook_that_has_already_used_torch():
    cell = """
import torch, hangbisect
torch.zeros(1000, 768, dtype=torch.float64).float()  # a plain fork would hang on this from now on
table = torch.ones(32)
def helper(n):
    return torch.zeros(1000, 768, dtype=torch.float64).float(), table[n - 1]
result = hangbisect.bisect_function(lambda n: helper(n), hangbisect.Settings(max_hangs=2), dims={"n": 40})
print(result.verdict, result.findings[0].smallest.dims)
"""
    done = subprocess.run([sys.executable, "-"], input=cell, capture_output=True, text=True, timeout=300)
    assert done.stdout == "error {'n': 33}\n", done.stderr


def test_commands_cases_lists_and_stacks():
    command = hangbisect.bisect_command(["test", "{n}", "-lt", "7"], dims={"n": 50})
    assert command.findings[0].smallest.dims == {"n": 7}
    cpu = Settings(device="cpu")
    assert hangbisect.bisect(hangbisect.make_case("softmax", (4, 8), impl="manual"), cpu).verdict == "pass"
    stacks = [Stack(python="missing"), Stack(name="ours")]
    comparison = hangbisect.versions(write("list.txt", "8x4"), stacks, cpu)
    assert [target.result.verdict for target in comparison.targets] == [None, "pass"]
    assert hangbisect.junit_xml(comparison).count("<testsuite ") == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: Settings(timeout=-1),
        lambda: hangbisect.make_case("linear", "8x4", colour="red"),
        lambda: hangbisect.scan("missing.toml"),
        lambda: hangbisect.bisect_command("ls -l"),
        lambda: hangbisect.bisect_function(print, dims={"n": 0}),
        lambda: hangbisect.bisect_function(print, choices={"mode": "ab"}),
        lambda: hangbisect.trace_program(["no-such-program"]),
        lambda: hangbisect.load_result("."),
    ],
)
def test_bad_input_raises_and_leaves_nothing(call):
    with pytest.raises(UsageError):
        call()
    assert not Path("hangbisect-runs").exists()
