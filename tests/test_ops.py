"""Every op's script, run for real on the CPU, and the commands that are built on them."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import (
    EXAMPLES,
    NO_CPU_FLAGS,
    ROOT,
    SHAPES,
    as_json,
    cures,
    every_case,
    patched_linear,
    probes,
    render,
    run_scripts,
    write,
)
from torch_forks import PLANT, run_forked

from hangbisect import UsageError, make_case
from hangbisect.codegen.bundle import needed_by
from hangbisect.codegen.kinds import describe
from hangbisect.ops import catalogue
from hangbisect.ops.spec import ScriptContext

CPU = ("--device", "cpu")


def test_every_op_runs_and_its_check_raises_no_false_alarm():
    cases = [case for case in every_case() if not catalogue.needs_gpu(case)]
    raised = run_scripts([render(case, ScriptContext(check=check)) for case in cases for check in (False, True)])
    assert [(describe(cases[n // 2]), error) for n, error in enumerate(raised) if error] == []


@pytest.mark.parametrize("corrupt", ["+= 1", "= float('nan')"])
def test_the_check_sees_one_wrong_value_in_the_last_row_and_column(corrupt):
    ops = ("linear", "matmul", "attention", "softmax", "conv", "ffn", "memcpy")
    cases = [make_case(op, SHAPES[op][-1], dtype=dtype) for op in ops for dtype in ("fp32", "fp16", "bf16")]
    follow_up = '    print("[phase] follow-up"'
    corrupted = f"    y[(-1,) * y.dim()] {corrupt}\n{follow_up}"
    raised = run_scripts([render(case, ScriptContext(check=True)).replace(follow_up, corrupted) for case in cases])
    assert all("wrong values" in (error or "") for error in raised)


@pytest.mark.slow
def test_the_check_sees_small_late_rows_of_causal_attention_go_wrong_in_bf16():
    script = render(make_case("attention", "1x1x2048x8", dtype="bf16", causal=True), ScriptContext(check=True))
    follow_up = '    print("[phase] follow-up"'
    corrupted = script.replace(follow_up, f"    y[:, :, -8:] = 0\n{follow_up}")
    assert run_forked(script).code == 0 and "wrong values" in run_forked(corrupted).err


def test_the_bundler_copies_what_is_named_in_an_order_that_runs(tmp_path, monkeypatch):
    files = {
        "__init__": "",
        "a": "import functools\nfrom .b import Base\n\n"
        "# Why.\n@functools.total_ordering\nclass Derived(Base): ...\n",
        "b": "from math import floor as down\nLOW, HIGH = 1, 2\nunused = 0\n\n"
        "class Base:\n    def __lt__(self, unused):\n        return down(HIGH) < unused + LOW\n",
    }
    (tmp_path / "bundled").mkdir()
    for name, text in files.items():
        (tmp_path / "bundled" / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    imports, definitions = needed_by("Derived()", ("bundled",))
    assert imports == ["import functools", "from math import floor as down"]
    assert [text.partition("\n")[0] for text in definitions] == ["LOW, HIGH = 1, 2", "class Base:", "# Why."]
    names = {}
    exec("\n".join(imports + definitions), names)
    assert names["Derived"]() >= 1


def test_an_op_that_is_added_in_one_file_is_a_command_is_recognised_and_is_cut():
    """The fault is SIMULATED."""
    shutil.copytree(ROOT / "hangbisect", "copy/hangbisect")
    shutil.copy(ROOT / "tests" / "added_op.py", "copy/hangbisect/ops/definitions/running_sum.py")

    def python(*arguments):
        path = os.pathsep.join([str(Path("copy").absolute()), os.environ.get("PYTHONPATH", "")])
        command, env = [sys.executable, *arguments], os.environ | {"PYTHONPATH": path}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=200).stdout

    recognise = """
from hangbisect.codegen.kinds import describe
from hangbisect.model.call import Call
from hangbisect.ops.catalogue import cases_of
x = {"shape": [40, 6], "stride": [6, 1], "dtype": "float16", "device": "cpu"}
for axis in (1, 0):
    print(describe(cases_of(Call("aten.cumsum.default", args=[x, axis]))[0]))
"""
    assert python("-c", recognise) == "running-sum 40x6 fp16\naten.cumsum.default d0=40 d1=6 fp16\n"
    setup = write(
        "setup.py", PLANT + "plant('cumsum', lambda result, args: len(result) > 16 and os.abort())\nimport os"
    )
    options = ("--check", "--setup", setup, "--json", "--out", "out", *CPU, *NO_CPU_FLAGS)
    (finding,) = json.loads(python("-m", "hangbisect", "running-sum", "40x6", *map(str, options)))["findings"]
    assert finding["smallest"]["dims"] == {"rows": 17, "cols": 1}
    assert "in pieces of at most 16 along axis 0" in Path("out/workaround.py").read_text()


def test_scripts_for_a_gpu_are_python_3_8_too():
    for case in every_case():
        assert ast.parse(render(case, ScriptContext("cuda:0", check=True)), feature_version=(3, 8))


def test_a_case_is_rebuilt_from_its_spelling():
    for case in filter(lambda case: not case.steps, every_case()):
        shape, options = catalogue.spelled(case)
        assert make_case(case.op, shape, **options) == case


@pytest.mark.parametrize(
    "shape",
    ["3840x2560", "3840X2560", "3840×2560", "3840,2560", "(3840, 2560)", "torch.Size([3840, 2560])", [3840, 2560]],
)
def test_shapes_as_people_type_them(shape):
    case = make_case("linear", shape, dtype="torch.float16")
    assert (case.dims, case.choices["dtype"]) == ({"batch": 1, "tokens": 1024, "out": 3840, "in": 2560}, "fp16")


@pytest.mark.parametrize(
    "shape", ["", "x", "3840", "0x4", "-1x4", "1.5x4", "4x4x4", "3,840x2,560", "4KiBx4", "9" * 40]
)
def test_bad_shapes(shape):
    with pytest.raises(UsageError, match="shape"):
        make_case("linear", shape)


@pytest.mark.slow
def test_the_simulated_driver_end_to_end():
    options = ("--setup", EXAMPLES / "simulated_driver.py", "--out", "out")
    options += ("--hang-cost", 20, *NO_CPU_FLAGS)
    ran = as_json("linear", "2100x64", "--dtype", "fp16", "--tokens", 8, "--timeout", 3, *CPU, *options)
    finding = ran.finding
    assert (ran.code, finding["verdict"], finding["phase"]) == (1, "hang", "op")
    assert finding["smallest"]["dims"] == {"batch": 1, "tokens": 1, "out": 2049, "in": 1}
    assert [case["dims"]["out"] for case in finding["boundary"]] == [2048]
    assert cures(finding) == [{"dtype": "fp32"}, {"dtype": "bf16"}]
    assert finding["confirmed"] and finding["complete"] and "faulty_linear" in finding["stack"]
    assert (finding["matters"], finding["does_not_matter"]) == (["out"], ["tokens", "in"])
    probed = [case for case, _ in probes()]
    assert all(case in probed for case in [finding["smallest"], finding["nearest_working"], *finding["boundary"]])
    repro = Path(finding["repro"]).read_text()
    assert repro == finding["script"] and "import hangbisect" not in repro


def test_one_wrong_value_past_4096_rows():
    setup = patched_linear("if x.shape[-2] > 4096: y[0, -1, -1] += 1")
    options = ("--tokens", 5000, "--check", "--setup", setup, "--max-hangs", 2)
    finding = as_json("linear", "64x64", *options, *CPU).finding
    assert finding["verdict"] == "wrong"
    assert finding["smallest"]["dims"] == {"batch": 1, "tokens": 4097, "out": 1, "in": 1}


def test_leaving_early_with_exit_code_0_is_no_pass():
    case = as_json("linear", "8x8", "--no-shrink", "--setup", patched_linear("os._exit(0)"), *CPU).case
    assert (case["verdict"], case["phase"]) == ("error", "op")


def test_a_hang_at_exit_is_searched_cold():
    setup = write(
        "setup.py", "from __future__ import annotations\nimport atexit, time\natexit.register(time.sleep, 600)"
    )
    options = ("--setup", setup, "--timeout", 2, "--max-hangs", 2, "--out", "out")
    finding = as_json("softmax", "8x8", *options, *CPU).finding
    assert (finding["phase"], finding["smallest"]["dims"]) == ("exit", {"rows": 1, "cols": 1})
    assert not any(outcome.get("forked") for _, outcome in probes())


def test_a_case_that_cannot_fit_is_refused_without_a_probe():
    ran = as_json("linear", "9999999x9999999", *CPU)
    assert (ran.code, ran.case["verdict"], ran.json["probes"]["total"]) == (125, "oom", 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--device", "cuda:99"), "torch cannot use cuda:99"),
        (("--setup", "raises.py"), "the setup file failed: KeyError"),
        (("--python", "bare"), "No module named 'torch'"),
    ],
)
def test_what_keeps_everything_from_being_tested_is_named(options, cause):
    write("raises.py", "{}[0]")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    ran = as_json("linear", "8x8", *options)
    assert ran.code == 125 and cause in ran.err and ran.case["verdict"] is None
