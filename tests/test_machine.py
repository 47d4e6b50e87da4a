"""The ROCm and CUDA paths, against SIMULATED files and messages in the real formats."""

import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from harness import as_json, program, render, write

from hangbisect import Machine, make_case
from hangbisect.machine import flags, gfx
from hangbisect.ops.spec import Scene
from hangbisect.supervisor import system
from hangbisect.supervisor.kernel_log import KernelLog


def amd(*versions, **more):
    for node, version in enumerate((0, *versions)):
        properties = f"simd_count 40\ngfx_target_version {version}\nsdma_fw_version 52\n"
        write(f"root/sys/class/kfd/kfd/topology/nodes/{node}/properties", properties)
    write("root/opt/rocm/.info/version", "6.2.0-66\n")
    return msgspec.convert(system.describe("root") | {"device": "cuda:0", "rocm": "6.2.41133"} | more, Machine)


def overrides(machine):
    return [change.env[gfx.OVERRIDE] for change in flags.remedies(machine) if gfx.OVERRIDE in change.env]


@pytest.mark.parametrize(
    ("version", "target", "tried"),
    [
        (100103, "gfx1013", ["10.1.0"]),
        (100301, "gfx1031", ["10.3.0"]),
        (110000, "gfx1100", []),
        (110501, "gfx1151", ["11.0.0"]),
        (90012, "gfx90c", ["9.0.0"]),
        (90010, "gfx90a", []),
    ],
)
def test_the_true_target_decides_which_overrides_are_tried(version, target, tried):
    machine = amd(version)
    assert (machine.true_target, machine.system_rocm, overrides(machine)) == (target, "6.2.0-66", tried)


def test_of_two_cards_it_is_the_selected_one_or_none():
    assert amd(100301, 110003, flags={"HIP_VISIBLE_DEVICES": "1"}).true_target == "gfx1103"
    assert overrides(amd(100301, 110003, flags={"ROCR_VISIBLE_DEVICES": "GPU-1f2e"})) == []


@pytest.mark.parametrize(
    ("facts", "warning"),
    [
        ({"flags": {gfx.OVERRIDE: "10.1.0"}, "arch": "gfx1010", "arch_list": ["gfx1010"]}, ""),
        ({"flags": {gfx.OVERRIDE: "10.3.0"}}, "another generation"),
        ({"flags": {gfx.OVERRIDE: ""}}, "no GPU will be found"),
        ({"arch": "gfx1013", "arch_list": ["gfx90a:xnack-", "gfx1030"]}, "no code for gfx1013"),
    ],
)
def test_warnings(facts, warning):
    assert [warning in text for text in amd(100103, **facts).warnings()] == [True] * bool(warning)


def test_each_backend_is_offered_only_flags_that_it_reads():
    def names(machine):
        return {name for change in flags.remedies(machine) for name in change.env}

    rocm, cuda, cpu = names(amd(110000)), names(Machine(device="cuda:0", cuda="13.0")), names(Machine(device="cpu"))
    assert "HSA_ENABLE_SDMA" in rocm - cuda - cpu and "CUDA_MODULE_LOADING" in cuda - rocm - cpu
    assert "OMP_NUM_THREADS" in cpu - rocm - cuda


def test_the_drivers_lines_since_the_probe_began_are_kept():
    timeout = "amdgpu 0000:03:00.0: amdgpu: ring sdma0 timeout, signaled seq=7, emitted seq=9"
    xid = "NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus."
    path = write("kmsg", "3,1,5,-;amdgpu: an old line\n")
    log = KernelLog(str(path))
    log.mark()
    with path.open("a") as file:
        file.write(f"3,2,6,-;{timeout}\n DEVICE=+pci:amdgpu\n6,3,7,-;usb 1-1: new device\n4,4,8,-;{xid}\n")
    assert log.since_mark()["lines"] == [timeout, xid]


def test_a_log_that_cannot_be_read_says_why(monkeypatch):
    monkeypatch.setenv("PATH", "")
    log = KernelLog("missing").since_mark()
    assert log["source"] is None and "missing: No such file" in log["problem"] and "journalctl" in log["problem"]


@pytest.mark.parametrize(
    ("said", "verdict"),
    [
        ("HW Exception by GPU node-1 (Agent handle: 0x5a10) reason :GPU Hang", "hang"),
        ("Memory access fault by GPU node-1 (Agent handle: 0x5a10) on address 0x7f00. Reason: Unknown.", "crash"),
        ("Queue 0x7f00 aborting with error : HSA_STATUS_ERROR_INVALID_ISA: code: 0x100f", "crash"),
        ("rocBLAS error: Cannot read /x/TensileLibrary.dat: Illegal seek for GPU arch : gfx1013", "unsupported"),
    ],
)
def test_the_runtimes_last_words(said, verdict):
    case = as_json("run", "--no-shrink", "--", program(f"print({said!r}, file=sys.stderr); os.abort()")).case
    assert case["verdict"] == verdict and said in case["message"]


@pytest.mark.parametrize("on_stream", [False, True])
def test_the_2d_copy_calls_the_hip_runtime_that_torch_has_loaded(on_stream):
    source = """
        #include <string.h>
        int hipMemcpy2D(char *to, size_t to_pitch, char *from, size_t pitch, size_t width, size_t rows, int kind) {
            for (size_t row = 0; row < rows; row++) memcpy(to + row * to_pitch, from + row * pitch, width);
            return kind != 1;
        }
        int hipMemcpy2DAsync(char *to, size_t a, char *from, size_t b, size_t c, size_t d, int kind, void *stream) {
            return stream != (void *)0x7f0000000001 || hipMemcpy2D(to, a, from, b, c, d, kind);
        }
    """
    library = Path("libamdhip64.so.7").absolute()
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, write("hip.c", source)], check=True)
    setup = f"import ctypes, types\nctypes.CDLL({str(library)!r})\ntorch.version.hip = '6.2'\n"
    setup += "torch.cuda.Stream = lambda: types.SimpleNamespace(cuda_stream=0x7F0000000001)"
    case = make_case("memcpy", "4x64", pitch=256, offset=128, method="2d", **{"async": on_stream})
    script = write("copy.py", render(case, Scene(setup=setup))).rename("repro.py")
    assert subprocess.check_output([sys.executable, script]).endswith(b"[phase] exit\n")
