"""On a real NVIDIA GPU, and skipped elsewhere. Run with `pytest tests/test_gpu.py -s` to see the tables."""

import glob
import json
import subprocess
from pathlib import Path

import pytest
from harness import EXAMPLES, cures, every_case, hangbisect, patched_linear, probes, render, run_scripts, write

from hangbisect.codegen.kinds import describe
from hangbisect.ops.spec import ScriptContext
from hangbisect.readers.shipped import shipped

pytestmark = pytest.mark.skipif(not glob.glob("/dev/nvidia[0-9]*"), reason="needs an NVIDIA GPU")


def shown(command, *args, code):
    ran = hangbisect(command, "--out", "out", *args)
    print(f"\n$ hangbisect {command} {' '.join(map(str, args))}\n{ran.out}")
    assert ran.code == code, ran.err
    result = json.loads(Path("out/result.json").read_text())
    assert result["machine"]["device"] == "cuda:0"
    return result


@pytest.mark.parametrize(
    "case", ["linear 3840x2560", "attention 1x16x1024x64", "softmax 1x16x1024x1024", "memcpy 256MiB"]
)
def test_a_healthy_card_passes(case):
    assert shown(*case.split(), "--dtype", "fp16", code=0)["cases"][0]["verdict"] == "pass"


def test_the_flash_attention_limit():
    options = ("--dtype", "fp16", "--backend", "flash", "--reuse-process")
    (finding,) = shown("attention", "70000x1x2x8", *options, code=1)["findings"]
    assert finding["smallest"]["dims"]["batch"] == 65536 and finding["confirmed"]
    assert 65535 in [case["dims"]["batch"] for case in finding["boundary"]]
    assert any(list(cure) == ["backend"] for cure in cures(finding))


def test_a_simulated_spin_in_a_kernel_is_killed_and_shrunk():
    # About 4 s on an H100, after which it ends by itself.
    setup = patched_linear("if len(w) > 2048 and w.dtype == torch.float16: torch.cuda._sleep(8 * 10**9)")
    options = ("--dtype", "fp16", "--timeout", 2.5, "--setup", setup)
    (finding,) = shown("linear", "3840x2560", *options, code=1)["findings"]
    assert (finding["verdict"], finding["phase"], finding["confirmed"]) == ("hang", "sync", True)
    assert finding["smallest"]["dims"] == {"batch": 1, "tokens": 1, "out": 2049, "in": 1}
    assert any(outcome.get("forked") for _, outcome in probes())


def test_the_lazy_loading_stall_is_cured_by_eager_loading():
    (finding,) = shown("run", "--timeout", 3, "--", EXAMPLES / "lazy_loading_stall.py", code=1)["findings"]
    assert finding["verdict"] == "hang" and {"CUDA_MODULE_LOADING": "EAGER"} in cures(finding)


@pytest.mark.parametrize("name", shipped())
def test_the_shipped_lists_pass_their_checks(name):
    result = shown("scan", name, "--check", code=0)
    assert {case["verdict"] for case in [*result["cases"], result["together"]]} == {"pass"}
    assert name != "kv-cache-copy" or [case["gb_per_s"] > 0 for case in result["cases"]] == [True] * 4


def test_doctor_knows_the_card():
    result = shown("doctor", code=0)
    assert result["machine"]["arch"].startswith("sm_") and not result["warnings"]


def test_no_op_raises_a_false_alarm():
    cases = list(every_case())
    raised = run_scripts([render(case, ScriptContext("cuda:0", check=True)) for case in cases])
    errors = {describe(case): error for case, error in zip(cases, raised, strict=True) if error}
    assert not {case: error for case, error in errors.items() if "No available kernel" not in error}


FLASH = """
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    q = torch.randn(70000, 1, 2, 8, dtype=torch.float16).cuda()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        torch.nn.functional.scaled_dot_product_attention(q, q, q)
"""


def test_a_traced_program_goes_to_the_flash_attention_limit():
    result = shown("trace", "--reuse-process", "--", "python3", write("app.py", FLASH), code=1)
    assert result["trace"]["suspect"]["line"].endswith("app.py:6")
    assert result["findings"][0]["smallest"]["dims"]["batch"] == 65536


def test_fix_gets_past_the_flash_attention_limit():
    fix = shown("fix", "--", "python3", write("app.py", FLASH), code=0)["fix"]
    assert fix["works"] and subprocess.run(fix["command"], shell=True).returncode == 0


def test_a_simulated_spin_in_a_triton_kernel_is_not_blamed_on_the_next_op():
    app = """
        import torch, triton, triton.language as tl
        from triton.language.extra.cuda import globaltimer
        @triton.jit
        def spin(x, seconds):
            began = globaltimer()
            while (globaltimer() - began) // 1_000_000_000 < seconds:
                pass
            tl.store(x, 1.0)
        x = torch.zeros(1, device="cuda")
        for seconds in (0, 9):
            spin[(1,)](x, seconds)
            x.relu()
    """
    result = shown("trace", "--timeout", 4, "--", "python3", write("app.py", app), code=1)
    assert result["trace"]["suspect"]["op"] == "triton.spin"


def test_an_index_out_of_range_ends_at_that_index():
    app = "import torch\nids = torch.arange(40) % 9\nids[23] = 9\ntorch.nn.Embedding(9, 4).cuda()(ids.cuda())"
    (finding,) = shown("trace", "--save-inputs", "--", "python3", write("app.py", app), code=1)["findings"]
    assert finding["programs_mistake"] and "an index of 9, in a table of 9 rows" in finding["data"]
