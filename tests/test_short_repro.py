"""The short repro: it is given only if those very lines have failed. Every fault here is simulated."""

from pathlib import Path

import pytest
from fake_supervisor import FakeSupervisor
from harness import NO_CPU_FLAGS, as_json, every_case, planted
from msgspec.structs import replace
from torch_forks import run_forked

from hangbisect import make_case
from hangbisect.codegen import short_repro
from hangbisect.codegen.kinds import script_of
from hangbisect.model.case import Loop, sequence
from hangbisect.model.outcome import Outcome
from hangbisect.ops import catalogue
from hangbisect.ops.spec import ScriptContext

QUICK = ("--device=cpu", "--hang-cost=1", *NO_CPU_FLAGS)


def short_script(case, phase="op", **context):
    failure = Outcome("wrong" if phase == "check" else "hang", phase)
    return script_of(short_repro.as_short(case, failure), ScriptContext(check=phase == "check", **context))


@pytest.mark.slow
def test_the_short_repro_of_any_op_passes_where_nothing_is_wrong():
    one, other = make_case("linear", "8x4", tokens=2), make_case("linear", "2x8", tokens=2)
    chain = sequence([one, other], feed=True)
    loops = [replace(case, loop=loop) for case in (one, chain) for loop in (Loop(5, 3), Loop(0.01))]
    cases = [case for case in every_case() if case.choices.get("dtype") == "bf16" and not catalogue.needs_gpu(case)]
    cases = [case.resized({"tokens": 4}) if "tokens" in case.dims else case for case in cases]
    texts = [short_script(case).short for case in (*cases, chain, *loops)]
    assert all(texts)
    checked = {short_script(case, "check").short for case in cases}
    ran = run_forked("\n".join({*texts, *checked}))
    assert ran.code == 0, ran.err


def test_on_a_gpu_it_is_ten_lines_that_wait_for_the_result():
    case = replace(make_case("linear", "2049x1", dtype="fp16"), env={"HSA_ENABLE_SDMA": "1"})
    lines = [line for line in short_script(case, device="cuda:1").short.splitlines() if line]
    assert lines[:3] == ["import os", "os.environ['HSA_ENABLE_SDMA'] = '1'", "import torch"]
    assert len(lines) == 11 and lines[-1] == "torch.cuda.synchronize()"


def test_it_has_failed_and_fails_again_by_itself():
    setup = planted("mm", "a[1].shape[1] > 1", "return a[0].new_full((1, a[1].shape[1]), 9)")
    finding = as_json("linear", "2x1", "--tokens=1", "--no-bias", "--check", "--setup", setup, *QUICK).finding
    assert (finding["verdict"], finding["confirmed"]) == ("wrong", True)
    assert Path(finding["short_repro"]).read_text() == finding["short_script"]
    assert '"short_repro.py", line' in finding["stack"] and "run_announced" not in finding["stack"]
    assert "not close" in run_forked(finding["short_script"]).err


def test_it_costs_no_failure_and_is_withheld_if_it_passes():
    def search(out, short_fails):
        fake = FakeSupervisor(lambda case: case.dims["out"] > 40 and (short_fails or "short" not in case.params))
        result = fake.cases("linear", "64x4", hang_cost=10)
        Path("out").rename(out)
        return result.findings[0], result.probes.failing

    (with_it, failures), (without, as_before) = search("with", True), search("without", False)
    assert with_it.short_repro and with_it.confirmed and failures == as_before
    assert without.confirmed and without.failure_rate is None
    assert without.short_repro is None and not Path("without/short_repro.py").exists()
