"""Cases and SIMULATED faults for the tests of workarounds. A fault raises in place of a hang."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from harness import write

from hangbisect import make_case
from hangbisect.codegen.workaround_file import workaround_text
from hangbisect.model.case import Case, Change
from hangbisect.model.machine import Machine
from hangbisect.model.workaround import Workaround
from hangbisect.ops.catalogue import family_of
from hangbisect.remedies.methods import Methods

CPU = Machine(device="cpu")
GPU = Machine(device="cuda:0", torch="2.9.1+rocm6.4", rocm="6.4", gpu="Radeon RX 7900 XTX")
FLAG = Change({"HSA_ENABLE_SDMA": "0"}, {})
USELESS_FLAGS = [Change({name: "1"}, {}) for name in ("HSA_XNACK", "AMD_LOG_LEVEL")]

FORKING_HOST = """
import contextlib, json, os, runpy, signal, sys, tempfile, traceback, torch, torch._dynamo
torch.set_num_threads(1)
for line in sys.stdin:
    if os.fork():
        status = os.wait()[1]
        if status:
            print(json.dumps(["", f"ended with status {status}"]), flush=True)
        continue
    signal.alarm(200)
    script, out, error = line.strip(), tempfile.TemporaryFile("w+"), ""
    sys.path.insert(0, os.path.dirname(script))
    sys.dont_write_bytecode = True
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
            runpy.run_path(script, run_name="__main__")
    except Exception:
        error = traceback.format_exc()
    out.seek(0)
    print(json.dumps([out.read(), error]), flush=True)
    os._exit(0)
"""


@pytest.fixture(scope="module")
def forked():
    """Runs a script beside a workaround.py, in a fork of one Python that has imported torch."""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", FORKING_HOST], stdin=pipe, stdout=pipe, text=True) as host:

        def run(script, workaround=""):
            Path("workaround.py").write_text(workaround)
            print(write("script.py", script), file=host.stdin, flush=True)
            return json.loads(host.stdout.readline())

        yield run


def planted(**conditions):
    """A setup under which these kernels fail where their condition on the arguments `a` holds."""
    kernels = "".join(f"plant({op!r}, lambda a: {condition})\n" for op, condition in conditions.items())
    return f"""\
import os, torch, warnings
warnings.simplefilter("ignore")
library = torch.library.Library("aten", "IMPL")
def plant(op, fails):
    real = torch.library.get_kernel("aten::" + op, "CPU")
    def faulty(keys, *a, **named):
        if op == "copy_":  # a kernel in Python is handed a number as such
            a = a[0], torch.as_tensor(a[1])
        if fails(a):
            raise RuntimeError("SIMULATED")
        return real.call_boxed(keys, *a, **named)
    library.impl(op, faulty, "CPU", with_keyset=True)
{kernels}"""


def products(condition):
    """The condition sees `m`, `k`, `n` and the second matrix `w`."""
    check = f"(lambda m, k, n, w: {condition})(*a[-2].shape, a[-1].shape[1], a[-1])"
    return planted(addmm=check, mm=check)


def aten(target, *args, dtype="fp32", **dims):
    return Case(
        "aten", dims, {"dtype": dtype, "inputs": "device"}, {}, {"target": target, "args": list(args), "kwargs": {}}
    )


def tensor(*shape, **more):
    return {"tensor": list(shape), **more}


def file_for(changes, machine):
    return workaround_text([Workaround("a simulated fault", change) for change in changes], machine)


def methods_for(case, on_gpu=False):
    return Methods(case, family_of(case), (), on_gpu)


def pieces_of(case, **most):
    return methods_for(case).in_pieces(family_of(case).sizes(case) | most)


LINEAR = make_case("linear", "96x40", tokens=24, dtype="fp16")
CONV = make_case("conv", "1x4x40x24")
ATTENTION = make_case("attention", "12x2x16x8", backend="flash", causal=True)
NO_ARGUMENT = {"none": True}
FLASH = "_scaled_dot_product_flash_attention_for_cpu"
GAPPED = tensor("d0", 2, "d1", "d2", order=[0, 1, 2, 3], gaps=[9, 1, 1, 1])
PAD_BACKWARD = aten(
    "reflection_pad1d_backward.default", tensor(1, "d0", "d1"), tensor(1, "d0", "d2"), [2, 2], d0=70, d1=20, d2=16
)
GROUP_NORM = aten(
    "native_group_norm.default", tensor(1, "d0", "d1"), tensor("d0"), tensor("d0"), 1, 32, 9, 8, 1e-5, d0=32, d1=9
)
GAPPED_HEADS = tensor("d0", "d1", "d2", "d3", order=[0, 1, 2, 3], gaps=[1, 1, 2, 1])
RECORDED_FLASH = aten(f"{FLASH}.default", *[GAPPED_HEADS] * 3, d0=6, d1=2, d2=5, d3=8)
