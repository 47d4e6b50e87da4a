"""The checks of values and gradients raise no false alarm on a GPU's own kernels. Skipped without one."""

import glob
from pathlib import Path

import pytest
from harness import render, run_scripts
from msgspec.structs import replace

from hangbisect import make_case
from hangbisect.codegen.kinds import describe
from hangbisect.ops.spec import ScriptContext

pytestmark = pytest.mark.skipif(not glob.glob("/dev/nvidia[0-9]*"), reason="needs an NVIDIA GPU")


def test_healthy_values_and_gradients_pass_under_an_empty_workaround():
    Path("workaround.py").write_text("")
    kinds = [
        ("linear", "512x768", {}),
        ("conv", "2x32x40x40", {}),
        ("softmax", "64x50000", {}),
        ("attention", "1x2x2048x64", {"causal": True}),
        ("attention", "1x2x2048x64", {"causal": True, "backend": "manual"}),
    ]
    dtypes = ("fp32", "fp16", "bf16")
    cases = [make_case(op, shape, dtype=dtype, **options) for op, shape, options in kinds for dtype in dtypes]
    verified = (replace(case, files={"workaround.py": ""}, params=case.params | {"verify": True}) for case in cases)
    scripts = [render(case, ScriptContext("cuda:0")) for case in verified]
    raised = run_scripts(scripts, prelude="import sys; sys.path.append('.')")
    assert [(describe(case), error) for case, error in zip(cases, raised, strict=True) if error] == []
