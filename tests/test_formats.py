"""What users have stored has to open in every later release. Never edit a sample: add one for a new format."""

import gzip
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fake_supervisor import FakeSupervisor, error
from harness import DATA, as_json, cures, hangbisect, journal, probes
from public_surface import surface

from hangbisect import load_result, to_json, write_report
from hangbisect.codegen.kinds import describe
from hangbisect.model.outcome import FAILURES
from hangbisect.readers.load import load
from hangbisect.store.journal import read_records

SECOND = DATA / "release-0.2.0"
FAULT = "RuntimeError: CUDA error: HIPBLAS_STATUS_INTERNAL_ERROR"


def holds(new, old):
    """Keys may be added, and nothing may be lost."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_a_run_of_format_1_opens_whole_and_goes_on():
    shutil.copytree(DATA / "run-format-1", "out")
    assert holds(json.loads(to_json(load_result("out"))), json.loads(Path("out/result.json").read_text()))
    assert "HSA_XNACK" in hangbisect("report", "out").out
    stored = probes()
    finding = as_json("resume", "out", "--max-hangs", 99).finding
    assert (finding["smallest"]["dims"], cures(finding), finding["complete"]) == ({"n": 33}, [{"mode": "b"}], True)
    assert probes()[: len(stored)] == stored and [case for case, _ in probes()].count(finding["start"]) == 1


def opened(folder):
    """Copy a stored run to `out`, check that it opens whole, and return its result's JSON."""
    shutil.copytree(folder, "out")
    for packed in Path("out").rglob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
        packed.unlink()
    stored = json.loads(Path("out/result.json").read_text())
    assert holds(json.loads(to_json(load_result("out"))), stored) and write_report("out").startswith("# ")
    return stored


def sample(kind):
    return opened(DATA / f"run-format-1-{kind}")


def edit_journal(pattern, replacement):
    path = Path("out/journal.jsonl")
    path.write_text(re.sub(pattern, replacement, path.read_text()))


def fit_any_torch():
    edit_journal(r'"(torch|torch_git)":"[^"]*"', r'"\1":null')


@pytest.mark.parametrize("kind", ["case", "scan"])
def test_ops_of_format_1_go_on_without_running_their_failures_again(kind):
    sample(kind)
    start = {"batch": 1, "tokens": 1, "out": 8, "in": 1}
    fake = FakeSupervisor(lambda case: case.dims["out"] > 4 and error("RuntimeError: too many rows"))
    (finding,) = fake.resume(max_hangs=99).findings
    assert (finding.smallest.dims["out"], finding.confirmed) == (5, True)
    assert not any(case == finding.start for case, _ in fake.runs) and finding.start.dims == start


def test_on_an_amd_card_the_outcomes_of_format_1_are_not_taken_for_todays_scripts():
    sample("case")
    edit_journal('"vendor":null', '"vendor":"amd"')
    assert FakeSupervisor(lambda case: False).resume().verdict == "pass"


@pytest.mark.parametrize(("stored", "drivers"), [("580.65", (None, "580.65")), ("6.8.5", ("6.8.5", None))])
def test_nvidias_driver_in_format_1_is_not_taken_for_that_of_an_amd_card(stored, drivers):
    sample("case")
    edit_journal('"vendor":null(.*)"driver":null', rf'"vendor":"amd"\1"driver":"{stored}"')
    edit_journal('"device":"cpu","gpu"', '"device":"cuda:0","gpu"')
    (machine,) = (record.machine for record, _ in read_records(Path("out")) if hasattr(record, "machine"))
    assert (machine.driver, machine.other_driver) == drivers


def test_a_result_that_names_no_version_is_of_the_first():
    sample("versions")
    found = load_result("out")
    assert {found.version, *(target.result.version for target in found.targets)} == {"0.1.0"}


def test_a_trace_of_format_1_goes_on_without_its_program():
    sample("trace")
    result = FakeSupervisor(lambda case: error("RuntimeError: selected index k out of range")).resume(max_hangs=99)
    assert (result.trace.suspect.op, result.trace.reproduced) == ("aten.topk.default", True)
    assert result.findings[0].smallest.dims == {"d0": 1}


def test_versions_of_format_1_go_on():
    sample("versions")
    fit_any_torch()
    found = as_json("resume", "out", "--max-hangs", 99).json
    assert found["first_bad"] == "env LIMIT=5"
    assert found["targets"][1]["result"]["findings"][0]["smallest"]["dims"] == {"n": 5}


def test_a_list_of_version_1_opens_whole():
    shapes = load(str(DATA / "list-version-1.toml"), {})
    assert (shapes.timeout, shapes.slow_after, shapes.entries[0].name) == (90, 45, "a linear")
    assert [describe(entry.case).removesuffix(" HSA_ENABLE_SDMA=0") for entry in shapes.entries] == [
        "linear 8x4 fp16 batch=2 tokens=3 repeat=2 bias=off layout=transposed backward=on inputs=copied warmup=1",
        "attention 1x2x3x8 fp16 kv=5 backend=manual causal=on",
        "conv 1x4x9x9 bf16 out_channels=6 kernel=5x1 stride=2x2 padding=0x0 dilation=2x2 groups=2",
        "memcpy 4x1KiB fp16 pitch=2048 direction=d2h pinned=on async=on method=2d offset=16",
        "softmax 7 fp16 impl=manual; then matmul 2x3x4x5 fp16; then ffn 4x16 fp16; then alloc 2x1MiB fp16",
        "aten.cumsum.default d0=4 fp16",
    ]
    assert all(entry.case.env == {"HSA_ENABLE_SDMA": "0"} for entry in shapes.entries)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_all_that_a_release_offered_is_still_there(release):
    released = (DATA / f"release-{release}/surface.txt").read_text().splitlines()
    assert len(released) > 500 and sorted(set(released) - surface()) == []


def sample_of_0_2_0(name):
    """Open the sample in the test's folder, beside the program that it ran."""
    shutil.copytree(DATA / "program", ".", dirs_exist_ok=True)
    stored = opened(SECOND / name)
    edit_journal('"cwd":"[^"]*"', f'"cwd":{json.dumps(str(Path.cwd()))}')
    return stored


def failing_cases():
    records = journal()
    failed = {r["id"] for r in records if r["type"] == "end" and r["outcome"]["verdict"] in FAILURES}
    return [r["case"] for r in records if r["type"] == "start" and r["id"] in failed]


def too_many_rows():
    return FakeSupervisor(lambda case: case.dims.get("m", 0) > 32 and not case.files and error(FAULT))


@pytest.mark.parametrize("name", ["case", "case-stopped", "scan", "fix", "fix-stopped"])
def test_a_run_of_0_2_0_finds_its_failure_again_in_the_journal(name):
    stored, fake = sample_of_0_2_0(name), too_many_rows()
    result = json.loads(to_json(fake.resume(max_hangs=len(failing_cases()))))
    assert fake.runs == [] and result["verdict"] == stored["verdict"]
    assert [(f["start"], f["smallest"]) for f in result["findings"]] == [
        (f["start"], f["smallest"]) for f in stored["findings"]
    ]
    assert not stored["trace"] or holds(result["trace"]["suspect"], stored["trace"]["suspect"])


@pytest.mark.parametrize("name", ["case", "case-stopped", "scan"])
def test_a_search_of_0_2_0_goes_on_to_its_end(name):
    sample_of_0_2_0(name)
    fake, failed = too_many_rows(), failing_cases()
    (finding,) = fake.resume(max_hangs=99).findings
    assert (finding.smallest.dims["m"], finding.confirmed, finding.complete) == (33, True, True)
    # Only the smallest case may fail again, to confirm a workaround.
    assert not any(case in failed and case["dims"]["m"] > 33 for case in failing_cases()[len(failed) :])


@pytest.mark.parametrize("failure", ['"wrong","phase":"check"', '"hang","phase":"op"'])
def test_of_a_checked_trace_of_0_2_0_only_what_the_old_check_found_is_run_again(failure):
    stored = sample_of_0_2_0("trace-check")
    edit_journal('"wrong","phase":"check"', failure)
    start, fake = stored["findings"][0]["start"], FakeSupervisor(lambda case: 40 in case.dims.values())
    result = json.loads(to_json(fake.resume(max_hangs=99)))
    assert holds(result["trace"]["suspect"], stored["trace"]["suspect"]) and result["verdict"] in ("wrong", "hang")
    assert [record.get("role") for record in journal()].count("program") == 1
    assert any(json.loads(to_json(case)) == start for case, _ in fake.runs) == ("wrong" in failure)


def test_a_program_that_the_user_stopped_under_0_2_0_was_interrupted():
    sample_of_0_2_0("fix-stopped")
    edit_journal('"verdict":"error"', '"verdict":"unsupported","stopped_for":"user"')
    ends = [record for record, _ in read_records(Path("out")) if hasattr(record, "outcome")]
    assert [end.outcome.verdict for end in ends] == ["interrupted"]


def test_versions_of_0_2_0_go_on():
    sample_of_0_2_0("versions")
    fit_any_torch()
    failed = failing_cases()
    found = as_json("resume", "out", "--max-hangs", 99).json
    assert found["first_bad"] == "env LIMIT=5"
    assert found["targets"][1]["result"]["findings"][0]["smallest"]["dims"] == {"n": 5}
    assert not any(case in failed for case in failing_cases()[len(failed) :])


@pytest.mark.parametrize(
    "name", ["fix-stopped", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fix", "fix-killed"))]
)
def test_a_fix_of_0_2_0_goes_on_without_letting_the_program_fail_again(name):
    sample_of_0_2_0(name)
    fit_any_torch()
    edit_journal('"boot_id":"[^"]*"', f'"boot_id":"{Path("/proc/sys/kernel/random/boot_id").read_text().strip()}"')
    ran = as_json("resume", "out", "--max-hangs", 99)
    assert (ran.code, ran.json["fix"]["works"], ran.json["trace"]["suspect"]["op"]) == (0, True, "aten.mm.default")
    assert [case["op"] for case in failing_cases()].count("run") == 1
    if name == "fix-stopped":
        shutil.copy(SECOND / "fix/workaround.py", "old.py")
        old, new = [sys.executable, "old.py", "--"], [sys.executable, "out/workaround.py", "--"]
        for workarounds in (old, [*old, *new], [*new, *old]):
            under_the_fault = [sys.executable, "-c", "import mm_error, model"]
            assert subprocess.check_output([*workarounds, *under_the_fault], text=True) == "sum 160.0\n"


@pytest.mark.parametrize("name", ["case-stopped", "fix-stopped", "soak", "watch"])
def test_a_run_of_0_3_0_opens_whole(name):
    stored = opened(DATA / "release-0.3.0" / name)
    assert stored["verdict"] in FAILURES and hangbisect("report", "out").code in (0, 1)


def test_a_loop_of_0_3_0_keeps_its_count_when_it_is_resumed():
    opened(DATA / "release-0.3.0/soak")
    edit_journal('"cwd":"[^"]*"', f'"cwd":{json.dumps(str(Path.cwd()))}')
    fake = too_many_rows()
    (finding,) = fake.resume(max_hangs=len(failing_cases())).findings
    assert (fake.runs, finding.late.failed_at) == ([], (300, 300))
