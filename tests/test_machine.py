"""The ROCm and CUDA paths, against SIMULATED files and messages in the real formats."""

import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from harness import render, run_scripts, write
from msgspec.structs import replace

from hangbisect import Change, Machine, Result, Settings, make_case
from hangbisect.execution.case_verdict import Expectation, judge, on_this_machine
from hangbisect.model import flags, gfx, messages
from hangbisect.model.outcome import same_failure
from hangbisect.ops.spec import ScriptContext
from hangbisect.remedies.search_space import space_of
from hangbisect.report.markdown import bug_report
from hangbisect.under_test.common.protocol import KernelLog, Observation
from hangbisect.under_test.os.linux import hardware, system_log

ROCM = Machine(device="cuda:0", rocm="7.1.25424", vendor="amd", targets=("gfx1100",), arch_list=("gfx1100",))
CUDA = Machine(device="cuda:0", cuda="13.0", vendor="nvidia", arch="sm_90", arch_list=("sm_90",))


@pytest.fixture
def install_torch(monkeypatch):
    """Only the files that say which torch it is."""

    def install(version, **built_for):
        write("site/torch/__init__.py", "")
        lines = [f"{name}: Optional[str] = {value!r}" for name, value in built_for.items()]
        write("site/torch/version.py", "\n".join([f"__version__ = {version!r}", *lines]))
        monkeypatch.delitem(sys.modules, "torch", raising=False)
        monkeypatch.syspath_prepend("site")

    return install


def described(**more):
    return msgspec.convert(hardware.describe("root") | more, Machine)


def amd(*versions, **more):
    for node, version in enumerate((0, *versions)):
        properties = f"gfx_target_version {version}\nsdma_fw_version 5{node}\ndrm_render_minor {127 + node}\n"
        write(f"root/sys/class/kfd/kfd/topology/nodes/{node}/properties", properties)
        write(f"root/sys/class/drm/renderD{127 + node}/device/fw_version/mes_fw_version", f"0x8{node}\n")
    write("root/opt/rocm/.info/version", "6.2.0-66\n")
    return described(**{"device": "cuda:0", "rocm": "6.2.41133", "cuda": None} | more)


def overrides(changes):
    return [change.env[gfx.OVERRIDE] for change in changes if gfx.OVERRIDE in change.env]


def field(machine, name):
    return bug_report(Result(run="out", machine=machine)).partition(f"### {name}\n\n")[2].partition("\n\n#")[0]


@pytest.mark.parametrize(
    ("version", "target", "tried", "last"),
    [
        (100103, "gfx1013", ["10.1.0"], []),
        (100301, "gfx1031", ["10.3.0"], []),
        (110000, "gfx1100", [], []),
        (110002, "gfx1102", [], ["11.0.0"]),
        (110003, "gfx1103", ["11.0.2"], ["11.0.0"]),
        (110501, "gfx1151", [], ["11.0.0"]),
        (90012, "gfx90c", ["9.0.0"], []),
        (90010, "gfx90a", [], []),
    ],
)
def test_the_true_target_decides_which_overrides_are_tried(version, target, tried, last):
    machine = amd(version)
    assert (machine.true_target, machine.system_rocm) == (target, "6.2.0-66")
    assert (overrides(flags.remedies(machine)), overrides(flags.last_resorts(machine))) == (tried, last)
    with_its_own_code = replace(machine, arch_list=(target,))
    assert overrides(flags.remedies(with_its_own_code) + flags.last_resorts(with_its_own_code)) == []


def test_of_two_cards_it_is_the_selected_one_or_none():
    second = amd(100301, 110003, flags={"HIP_VISIBLE_DEVICES": "1"})
    assert second.true_target == "gfx1103"
    assert "Firmware: sdma_fw_version=52 mes_fw_version=0x82\n" in field(second, "Additional Information")
    assert overrides(flags.remedies(amd(100301, 110003, flags={"ROCR_VISIBLE_DEVICES": "GPU-1f2e"}))) == []
    on_the_second = replace(make_case("linear", "8x4"), env={"HIP_VISIBLE_DEVICES": "1"})
    assert overrides(space_of(on_the_second, amd(100301, 110003), Settings()).remedies) == ["11.0.2"]


@pytest.mark.parametrize(("hip", "offered"), [("7.1.25424", True), ("7.2.53211", False)])
def test_expandable_segments_come_last_on_rocm_and_never_where_they_hang(hip, offered):
    space = space_of(make_case("linear", "8x4"), replace(ROCM, rocm=hip), Settings())
    assert "expandable" not in str(space.remedies) and ("expandable" in str(space.last_resorts)) == offered


def test_channels_last_reaches_miopen():
    flag, case = flags.MIOPEN_CHANNELS_LAST, make_case("conv", "1x4x8x8", layout="channels-last")
    rocm = ScriptContext("cuda:0", backend="rocm")
    assert f"os.environ['{flag}'] = '1'" in render(case, rocm).partition("import torch")[0]
    assert flag not in render(case, ScriptContext("cuda:0", backend="cuda")) + render(
        make_case("conv", "1x4x8x8"), rocm
    )
    assert "'1'" not in render(case, ScriptContext("cuda:0", backend="rocm", unset=(flag,)))
    remedies = space_of(make_case("conv", "1x4x8x8"), ROCM, Settings()).remedies
    assert Change({flag: "1"}, {"layout": "channels-last"}) in remedies


@pytest.mark.parametrize(
    ("torch", "built_for", "said"),
    [
        ("2.13.0+git1f2e", {"hip": "7.16.26", "rocm": "10.1.0"}, "10.1.0 (HIP 7.16.26)"),
        ("2.7.0+rocm6.3", {"hip": "6.3.42131"}, "6.3 (HIP 6.3.42131)"),
        ("2.7.0a0", {"hip": "6.2.41133"}, "torch has HIP 6.2.41133; the system has ROCm 6.2.0-66"),
    ],
)
def test_hips_version_is_not_given_as_rocms(install_torch, torch, built_for, said):
    install_torch(torch, **built_for)
    amd(110000)
    machine = described()
    assert (machine.rocm, field(machine, "ROCm Version")) == (built_for["hip"], said)


def test_the_forms_newer_fields(install_torch):
    install_torch("2.9.0+rocm7.1", hip="7.1.25424")
    for path in ("torch/lib/rocblas/library/TensileLibrary_lazy_gfx1100.dat", "torch-2.9.0.dist-info/RECORD"):
        write(f"site/{path}", "")
    write("site/private_project-1.0.dist-info/RECORD", "")
    machine = amd(110000)
    assert (field(machine, "Installation Method"), machine.rocblas_targets) == ("Python wheels", ("gfx1100",))
    assert field(machine, "Installed ROCm Packages / Versions") == "```text\ntorch 2.9.0\n```"


@pytest.mark.parametrize(
    ("built_for", "facts"),
    [({"hip": "6.2.41133"}, ("amd", "6.8.5", "gfx1036")), ({"cuda": "13.0"}, ("nvidia", "580.65", None))],
)
def test_with_both_vendors_the_facts_are_of_the_card_that_torch_is_for(install_torch, built_for, facts):
    install_torch("2.9.0", **built_for)
    write("root/dev/nvidia0", "")
    write("root/proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65  Mon\n")
    write("root/sys/module/amdgpu/version", "6.8.5\n")
    amd(100306)
    machine = described(device="cuda:0")
    assert (machine.vendor, machine.driver, machine.true_target) == facts
    assert replace(machine, driver="1.0").differences(machine) == [f"driver was 1.0 and is now {facts[1]}"]


def test_an_amd_card_under_wsl2(install_torch):
    write("root/dev/dxg", "")
    install_torch("2.9.0+cpu")
    assert described().backend == "cpu"
    install_torch("2.9.0+rocm7.1", hip="7.1.25424")
    machine = described(arch="gfx1031", arch_list=["gfx1030"])
    assert (machine.backend, overrides(flags.remedies(machine))) == ("rocm", ["10.3.0"])
    assert "WSL2" in field(machine, "Operating System")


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
    log = system_log.follow(str(path))
    log.mark()
    with path.open("a") as file:
        file.write(f"3,2,6,-;{timeout}\n DEVICE=+pci:amdgpu\n6,3,7,-;usb 1-1: new device\n4,4,8,-;{xid}\n")
    assert log.since_mark({}).lines == (timeout, xid)


def test_a_log_that_cannot_be_read_says_why(monkeypatch):
    monkeypatch.setenv("PATH", "")
    log = system_log.follow("missing").since_mark({})
    assert log.source is None and "missing: No such file" in log.problem and "journalctl" in log.problem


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
    outcome = ended(f"{said}\n", -6)
    assert outcome.verdict == verdict and said in outcome.message


def ended(stderr, status=1, machine=ROCM, logged=(), **more):
    seen = Observation(status=status, stderr=stderr, kernel_log=KernelLog("/dev/kmsg", logged), **more)
    return on_this_machine(judge(seen, Expectation(30)), machine)


def raised(error):
    return f'Traceback (most recent call last):\n  File "repro.py", line 9, in repro\n    sync()\n{error}\n'


FAULT = "Memory access fault by GPU node-{} (Agent handle: 0x5a10) on address {}. Reason: {}.\n"
ILLEGAL_ACCESS = raised("RuntimeError: HIP error: an illegal memory access was encountered")
QUEUE = ":0:rocdevice.cpp :3020: 91 us: Callback: Queue 0x7f00 aborting with error : HSA_STATUS_ERROR_{}\n"
RESET = "amdgpu 0000:03:00.0: amdgpu: GPU reset begin!"


def test_one_fault_is_one_failure_whatever_its_face():
    faces = [
        ended(FAULT.format(1, "0x7f00", "Page not present or supervisor privilege"), -6, phase="sync"),
        ended(FAULT.format(2, "(nil)", "Unknown") + "GPU coredump: handler exited with error (status: 1)\n", -6),
        ended(FAULT.format(1, "0x1000", "Write access to a read-only page"), None, stopped_for="deadline"),
        ended(QUEUE.format("MEMORY_APERTURE_VIOLATION: The agent attempted to access memory"), 134),
        ended(ILLEGAL_ACCESS, phase="follow-up"),
        ended(ILLEGAL_ACCESS, -11, phase="exit"),
        ended(ILLEGAL_ACCESS, logged=(RESET,)),
    ]
    assert all(same_failure(one, other) for one in faces for other in faces)
    assert not any("coredump" in face.message for face in faces)
    others = [ended("", -11), ended(raised("RuntimeError: HIP error: invalid argument"))]
    assert not any(same_failure(face, other) for face in faces for other in others)


@pytest.mark.parametrize(
    ("stderr", "machine", "logged", "verdict"),
    [
        (raised("RuntimeError: HIP error: unspecified launch failure"), ROCM, (), "hang"),
        (raised("torch.AcceleratorError: CUDA error: unspecified launch failure"), ROCM, (), "hang"),
        (raised("RuntimeError: CUDA error: unspecified launch failure"), CUDA, (), "error"),
        (
            raised("RuntimeError: CUDA error: unspecified launch failure"),
            CUDA,
            ("NVRM: Xid (PCI:0000:01:00): 109, pid=7, errorString CTX SWITCH TIMEOUT",),
            "hang",
        ),
        (
            QUEUE.format("EXCEPTION:") + raised("RuntimeError: HIP error: unspecified launch failure"),
            ROCM,
            (),
            "error",
        ),
        (raised("AssertionError: wrong values: 3 of 8"), ROCM, (RESET,), "hang"),
        (raised("FileNotFoundError: weights.bin"), ROCM, (RESET,), "error"),
        (raised("RuntimeError: no"), ROCM, ("amdgpu: ring gfx_0.0.0 timeout, but soft recovered",), "error"),
    ],
)
def test_a_reset_is_a_hang(stderr, machine, logged, verdict):
    assert ended(stderr, machine=machine, logged=logged).verdict == verdict


NO_HIPBLASLT = 'rocblaslt error: Cannot read "TensileLibrary_lazy_gfx1103.dat": No such file or directory\n'


@pytest.mark.parametrize(
    ("stderr", "status", "verdict"),
    [
        (raised("RuntimeError: HIP error: device kernel image is invalid"), 1, "unsupported"),
        (
            raised("RuntimeError: CUDA error: HIPBLAS_STATUS_NOT_SUPPORTED when calling a heuristic"),
            1,
            "unsupported",
        ),
        (raised("RuntimeError: miopenStatusNotImplemented"), 1, "unsupported"),
        ("rocBLAS error: Could not load /x/TensileLibrary.dat\n", -6, "unsupported"),
        (":1:hip_fatbin.cpp :687 : 4 us:  No compatible code objects found for: gfx1031\n", -11, "unsupported"),
        (NO_HIPBLASLT + raised("RuntimeError: CUDA error: HIPBLAS_STATUS_INVALID_VALUE"), 1, "unsupported"),
        (NO_HIPBLASLT + raised("RuntimeError: HIP error: invalid configuration argument"), 1, "error"),
        (QUEUE.format("OUT_OF_RESOURCES: It failed. Code: 0x1008 Available Free mem : 34 MB"), -6, "oom"),
        (QUEUE.format("OUT_OF_RESOURCES: It failed. Code: 0x1008 Available Free mem : 9120 MB"), -6, "crash"),
    ],
)
def test_what_is_no_bug(stderr, status, verdict):
    outcome = ended(stderr, status)
    assert (outcome.verdict, messages.a_flag_may_cure(outcome.message)) == (verdict, verdict == "unsupported")


def test_a_silent_segfault_is_put_down_to_missing_code_only_where_code_is_missing():
    unlisted = replace(ROCM, targets=("gfx1101",))
    machines = [unlisted, unlisted.under({gfx.OVERRIDE: "11.0.0"}), ROCM, replace(unlisted, device="cpu")]
    assert [ended("", -11, machine).verdict for machine in machines] == ["unsupported", "crash", "crash", "crash"]


@pytest.mark.parametrize(
    ("message", "is_the_gpus"),
    [
        ("RuntimeError: Triton Error [HIP]:  Code: 1, Messsage: invalid argument", True),
        ("OutOfResources: out of resource: shared memory, Required: 81920, Hardware limit: 65536", True),
        ("DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1970, unhandled system error", True),
        ("ncclUnhandledCudaError: Call to CUDA function failed.", True),
        ("RuntimeError: miopenStatusUnknownError", True),
        ("RuntimeError: cuFFT error: CUFFT_INTERNAL_ERROR", True),
        ("RuntimeError: CUDA driver error: invalid argument", True),
        ("RuntimeError: CUDA error: out of memory", False),
        ("KeyError: 'http_status_code'", False),
        ("ValueError: no such membership status", False),
    ],
)
def test_whose_error_it_is(message, is_the_gpus):
    assert messages.is_gpu_error(message) == is_the_gpus


def test_the_2d_copy_calls_the_hip_runtime_that_torch_has_loaded():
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
    cases = [
        make_case("memcpy", "4x64", pitch=256, offset=128, method="2d", **{"async": on}) for on in (False, True)
    ]
    assert run_scripts([render(case, ScriptContext(setup=setup)) for case in cases]) == [None, None]
