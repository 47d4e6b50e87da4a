"""What users have stored has to open in every later release. Never edit a sample: add one for a new format."""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest
from fake_supervisor import FakeSupervisor, error
from harness import DATA, as_json, cures, hangbisect, probes

from hangbisect import load_result, to_json, write_report
from hangbisect.codegen.kinds import describe
from hangbisect.readers.load import load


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


def sample(kind):
    shutil.copytree(DATA / f"run-format-1-{kind}", "out")
    for packed in Path("out").rglob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
        packed.unlink()
    stored = json.loads(Path("out/result.json").read_text())
    assert holds(json.loads(to_json(load_result("out"))), stored) and write_report("out").startswith("# ")
    return stored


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
    path = Path("out/journal.jsonl")
    path.write_text(path.read_text().replace('"vendor":null', '"vendor":"amd"'))
    assert FakeSupervisor(lambda case: False).resume().verdict == "pass"


def test_a_trace_of_format_1_goes_on_without_its_program():
    sample("trace")
    result = FakeSupervisor(lambda case: error("RuntimeError: selected index k out of range")).resume(max_hangs=99)
    assert (result.trace.suspect.op, result.trace.reproduced) == ("aten.topk.default", True)
    assert result.findings[0].smallest.dims == {"d0": 1}


def test_versions_of_format_1_go_on():
    sample("versions")
    path = Path("out/journal.jsonl")
    path.write_text(re.sub(r'"(torch|torch_git)":"[^"]*"', r'"\1":null', path.read_text()))  # to fit any torch here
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
