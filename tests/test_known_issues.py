"""The file of known issues, and what matches it."""

from pathlib import Path

import pytest
from harness import hangbisect

from hangbisect.model import known_issues
from hangbisect.model.errors import UsageError
from hangbisect.model.machine import Card, Machine
from hangbisect.readers import text_file
from hangbisect.under_test.common.gpu_state import CardState, GpuQueue, GpuState, Packet

MES = "amdgpu 0000:c1:00.0: amdgpu: MES failed to respond to msg=REMOVE_QUEUE"
EVICTION = [MES, "amdgpu: MES might be in unrecoverable state", "amdgpu: Failed to evict queue 1"]
FAULT = ["amdgpu: [gfxhub] page fault (src_id:0)", "amdgpu:   Faulty UTCL2 client ID: TCP (0x8)"]
BUSY = (CardState("card0", 100),)
STUCK = GpuState((GpuQueue(7, 0, 1, False, Packet("kernel", "ncclDevKernel_Generic")),), BUSY)
IDLE = GpuState((GpuQueue(7, 5, 5, False),), BUSY)
WORKING = GpuState((GpuQueue(7, 5, 5, True),), BUSY)


def machine(target, count=1, mes="0x00000080", kernel="6.19.2-arch1", rocm="7.2.1", **more):
    cards = (Card(1, {"mes_fw_version": mes}),) * count
    return Machine(vendor="amd", targets=(target,) * count, cards=cards, kernel=kernel, rocm_release=rocm, **more)


def sources(on, text=(), failure="hang", gpu=None):
    issues = known_issues.matching(on, text, failure=failure, gpu=gpu)
    return [issue.url.rpartition("/")[2] for issue in issues]


def test_the_file_loads_and_its_titles_differ():
    titles = [issue.title for issue in known_issues.load()]
    assert len(set(titles)) == len(titles) > 10


@pytest.mark.parametrize(
    ("on", "text", "gpu", "expected"),
    [
        (machine("gfx1151"), [MES], None, []),
        (machine("gfx1100", kernel="6.8.0", mes="0x00000083"), EVICTION, None, []),
        (machine("gfx1151", kernel="6.18.3-200.fc43"), [MES], None, ["5590"]),
        (machine("gfx1151", kernel="6.9.0", amdgpu={"cwsr_enable": "0"}), [MES], None, []),
        (machine("gfx1151", kernel=None), [MES], None, []),
        (machine("gfx1151", kernel="6.18.4", rocm="7.1.1"), [], None, ["2991"]),
        (machine("gfx1151", rocm="7.14"), [], None, []),
        (machine("gfx1103"), EVICTION, None, ["6658"]),
        (machine("gfx1201"), FAULT, STUCK, ["6413"]),
        (machine("gfx1201", rocm="7.1"), [], None, ["5581"]),
        (machine("gfx1201", count=2), [], STUCK, ["5480", "6630"]),
        (machine("gfx1201", count=2, flags={"NCCL_PROTO": "Simple"}), [], STUCK, ["6630"]),
        (machine("gfx1151"), [], STUCK, ["6437"]),
        (machine("gfx1100"), [], IDLE, ["2625"]),
        (machine("gfx1100"), [], WORKING, []),
        (Machine(vendor="nvidia", targets=("gfx1151",), kernel="6.9.0"), [MES], STUCK, []),
    ],
)
def test_every_condition_has_to_hold(on, text, gpu, expected):
    assert sources(on, text, gpu=gpu) == expected


def test_bad_firmware_is_shown_before_anything_fails_with_the_reason():
    (issue,) = known_issues.matching(machine("gfx1151", mes="0x00000083"), [], failure=None)
    assert issue.because == "the card is a gfx1151, its MES firmware is 0x83" and "0x80" in issue.advice
    assert sources(machine("gfx1201", rocm="7.1"), failure=None) == []


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ('target = ["gfx1100"]', r"unknown field `target` - at `\$.issue\[0\]`"),
        ('text = ["(open"]', "is not a regular expression"),
        ('text = ["x"]\nkernel = { below = "new" }', r"kernel\.below"),
        ('failure = "hang"', "would match any machine"),
        ("text = [", "bad.toml: "),
    ],
)
def test_a_bad_entry_gets_a_clear_error(tmp_path, lines, said):
    path = tmp_path / "bad.toml"
    path.write_text(f'[[issue]]\ntitle = "t"\nadvice = "a"\nurl = "https://example.org/1"\n{lines}\n')
    with pytest.raises(UsageError, match=said):
        known_issues.load(path)


def test_scan_of_a_pasted_log_goes_by_the_machine_that_it_names():
    Path("pasted.txt").write_text("\n".join(["Name: gfx1103", *EVICTION]))
    ran = hangbisect("scan", "pasted.txt")
    assert ran.code == 2 and "Known issue (likely): gfx1103 hangs" in ran.err and "cwsr_enable=0" in ran.err
    Path("pasted.txt").write_text("\n".join(EVICTION))
    assert "Known issue" not in hangbisect("scan", "pasted.txt").err


def test_a_log_that_has_cases_shows_its_known_issues_too(tmp_path):
    product = "rocblas-bench -f gemm -r f32_r --transposeA T --transposeB N -m 8 -n 4 -k 2 --ldc 8"
    (tmp_path / "log").write_text("\n".join(["torch 2.9.1+rocm7.2 on gfx1201", product, *FAULT, ""]))
    shapes = text_file.read(tmp_path / "log")
    assert len(shapes.entries) == 1 and "reads past its operand" in shapes.skip_notes()[-1]


def test_a_failing_run_shows_an_issue_that_was_printed_before_its_error():
    script = "echo HSA_NO_SCRATCH_RECLAIM=1 must be set >&2; echo RuntimeError: NCCL error >&2; exit 1"
    ran = hangbisect("run", "--json", "--no-shrink", "--", "sh", "-c", script)
    assert [issue["advice"] for issue in ran.json["known_issues"]] == ["set HSA_NO_SCRATCH_RECLAIM=1"]
