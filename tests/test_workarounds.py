"""Finding workarounds, and running programs under them. Every fault is SIMULATED, and raises for a hang."""

import ast
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import EXAMPLES, render, write
from msgspec.structs import replace

from hangbisect import make_case
from hangbisect.codegen.workaround_file import workaround_text
from hangbisect.model.case import Case, Change
from hangbisect.model.machine import Machine
from hangbisect.model.outcome import Outcome
from hangbisect.model.workaround import Workaround
from hangbisect.ops.families import family_of
from hangbisect.ops.spec import ScriptContext
from hangbisect.remedies.find import find_workaround
from hangbisect.remedies.methods import Methods
from hangbisect.remedies.overflow import overflow_workaround

CPU = Machine(device="cpu")
GPU = Machine(device="cuda:0", torch="2.9.1+rocm6.4", rocm="6.4", gpu="Radeon RX 7900 XTX")
FLAG = Change({"HSA_ENABLE_SDMA": "0"}, {})
USELESS_FLAGS = [Change({name: "1"}, {}) for name in ("HSA_XNACK", "AMD_LOG_LEVEL")]

FORKING_HOST = """
import contextlib, io, json, os, runpy, signal, sys, traceback, torch
torch.set_num_threads(1)
for line in sys.stdin:
    if os.fork():
        status = os.wait()[1]
        if status:
            print(json.dumps(["", f"ended with status {status}"]), flush=True)
        continue
    signal.alarm(200)
    script, out, error = line.strip(), io.StringIO(), ""
    sys.path.insert(0, os.path.dirname(script))
    sys.dont_write_bytecode = True
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
            runpy.run_path(script, run_name="__main__")
    except Exception:
        error = traceback.format_exc()
    print(json.dumps([out.getvalue(), error]), flush=True)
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


class Bench:
    """Stands in for the probing of a run."""

    def __init__(self, forked, setup):
        self.forked, self.setup = forked, setup
        self.files, self.verdicts = {}, []

    def attach(self, content):
        digest = hashlib.sha256(content).hexdigest()
        self.files[digest] = content.decode()
        return digest

    def probe(self, case):
        script = render(case, ScriptContext(setup=self.setup, process_settings=False))
        _, error = self.forked(script, self.files.get(case.files.get("workaround.py"), ""))
        last_line = error.strip().rpartition("\n")[2]
        verdict = "hang" if "SIMULATED" in last_line else "wrong" if "wrong values" in last_line else "unsupported"
        self.verdicts.append(verdict if error else "pass")
        return Outcome(self.verdicts[-1], message=error, op_seconds=0.001)

    def find(self, start, passed=(), cures=(), remedies=(), may_hang=True, **more):
        assert self.probe(start).failed
        self.verdicts.clear()
        options = {"machine": CPU, "probe": self.probe, "attach": self.attach, "may_hang": may_hang}
        return find_workaround(start, passed=passed, cures=cures, remedies=remedies, **options, **more)

    @property
    def hangs(self):
        return self.verdicts.count("hang")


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


@pytest.mark.parametrize(
    ("start", "setup", "words", "hangs"),
    [
        (LINEAR, products("n > 64"), "in pieces of at most 32 output features", 0),
        (LINEAR, products("m > 5"), "in pieces of at most 4 rows", 1),
        (LINEAR, products("k > 20"), "in pieces of at most 16 input features", 1),
        (LINEAR, products("w.dtype == torch.float16"), "in fp32", 1),
        (
            make_case("linear", "97x64", tokens=64),
            products("n % 8"),
            "padded to a multiple of 64 output features",
            1,
        ),
        (CONV, planted(convolution="a[0][0, 0].numel() > 800"), "in pieces of at most 16 in height", 0),
        (ATTENTION, planted(**{FLASH: "len(a[0]) > 8"}), "in pieces of at most 8 samples", 1),
        (ATTENTION, planted(**{FLASH: "a[1].shape[2] > 8"}), "with the math backend", 1),
        (RECORDED_FLASH, planted(**{FLASH: "len(a[0]) > 4"}), "in pieces of at most 4 samples", 1),
        (RECORDED_FLASH, planted(**{FLASH: "a[0].stride(2) > 8"}), "with the math backend", 0),
        (make_case("softmax", "6x50"), planted(_softmax="a[0].shape[1] > 32"), "put together from simpler ops", 1),
        (
            aten("bmm.default", tensor("d0", "d1", "d2"), tensor("d0", "d2", "d3"), d0=40, d1=2, d2=3, d3=4),
            planted(bmm="len(a[0]) > 32 and a[0].dtype == torch.float32"),
            "in pieces of at most 16 matrices",
            0,
        ),
        (make_case("memcpy", 1000), planted(copy_="a[0].nbytes > 600"), "in pieces of at most 256 bytes", 0),
        (
            PAD_BACKWARD,
            planted(reflection_pad1d_backward="a[0].shape[1] > 65"),
            "in pieces of at most 32 along axis 1",
            0,
        ),
        (GROUP_NORM, planted(native_group_norm="a[0].numel() > 200"), "in pieces of at most 8 along axis 1", 0),
        (
            aten("reflection_pad2d.default", GAPPED, [1, 1, 1, 1], d0=5, d1=4, d2=4),
            planted(reflection_pad2d="not a[0].is_contiguous()"),
            "on a contiguous copy",
            0,
        ),
    ],
)
def test_a_way_is_found_from_the_passing_side(forked, start, setup, words, hangs):
    bench = Bench(forked, setup)
    assert (bench.find(start).description, bench.hangs) == (words, hangs)


def test_a_librarys_batch_norm_is_verified_through_the_op_that_chooses_it(forked):
    bench, vector = Bench(forked, ""), tensor("d0")
    start = aten("miopen_batch_norm.default", tensor(3, "d0", 5), *[vector] * 4, True, 0.1, 1e-5, d0=4)
    options = {"passed": (), "cures": (), "remedies": (), "may_hang": True, "probe": bench.probe}
    on_cpu = lambda content: bench.attach(content.replace(b"'cuda'", b"'cpu'"))  # noqa: E731
    found = find_workaround(start, machine=GPU, attach=on_cpu, **options)
    assert (found.description, found.hooks[0].ops[0], bench.verdicts) == (
        "with torch's own kernel",
        "batch_norm.default",
        ["pass"],
    )


def test_a_flag_is_found_in_a_group_at_one_hang(forked):
    bench = Bench(forked, products("os.environ.get('HSA_ENABLE_SDMA') != '0'"))
    found = bench.find(LINEAR, remedies=[USELESS_FLAGS[0], FLAG, USELESS_FLAGS[1]])
    assert (found.change, found.hooks, bench.hangs) == (FLAG, (), 1)


def test_an_op_that_pieces_would_change_is_not_cut(forked):
    bench = Bench(forked, planted(cumsum="len(a[0]) > 32"))
    start = aten("cumsum.default", tensor("d0"), 0, d0=50)
    assert bench.find(start, passed=[start.resized({"d0": 32})], may_hang=False) is None
    assert bench.hangs == 0


def test_what_a_search_suggests_costs_no_hang_and_the_least_harmful_is_kept(forked):
    bench = Bench(forked, products("n > 64 and w.dtype == torch.float16"))
    passed = [LINEAR.resized(dims) for dims in ({"out": 64}, {"out": 8}, {"out": 64, "in": 1, "tokens": 1})]
    found = bench.find(LINEAR, passed, [Change({}, {"dtype": "fp32"})], may_hang=False)
    assert (found.description, bench.verdicts) == ("in pieces of at most 64 output features", ["pass", "pass"])
    assert workaround_text([found], CPU) in bench.files.values()


def test_a_pass_is_not_trusted_above_a_failure(forked):
    bench, start = Bench(forked, products("n % 2")), make_case("linear", "67x8", tokens=8)
    passed, failed = [start.resized({"out": out}) for out in (64, 72)], [start.resized({"out": 3})]
    found = bench.find(start, passed, may_hang=False, failed=failed)
    assert (found.description, bench.hangs) == ("padded to a multiple of 8 output features", 0)


@pytest.mark.parametrize(("slow", "words"), [(1.2, "in pieces of at most 64 output features"), (3, "in fp32")])
def test_more_harm_is_accepted_only_for_clearly_more_speed(slow, words):
    def probe(case):
        return Outcome("pass", op_seconds=slow if "in_pieces" in case.files["workaround.py"] else 1)

    suggestions = {
        "passed": [LINEAR.resized({"out": 64})],
        "cures": [Change({}, {"dtype": "fp32"})],
        "remedies": (),
    }
    found = find_workaround(LINEAR, **suggestions, machine=CPU, probe=probe, attach=bytes.decode, may_hang=False)
    assert found.description == words


def test_the_cpu_is_the_last_resort_and_only_sizeless_methods_serve_saved_inputs():
    texts = []

    def probe(case):
        texts.append(case.files["workaround.py"])
        return Outcome("pass" if "on_cpu" in texts[-1] else "hang")

    start = replace(aten("erf.default", tensor("d0"), dtype="fp16", d0=99), files={"inputs.pt": "0"})
    options = {"passed": [start.resized({"d0": 8})], "cures": (), "remedies": (), "may_hang": True}
    assert (
        find_workaround(start, **options, machine=GPU, probe=probe, attach=bytes.decode).description == "on the CPU"
    )
    assert len(texts) == 2 and not any("in_pieces" in text for text in texts)


@pytest.mark.parametrize(
    ("start", "op"),
    [
        (CONV, "convolution_backward"),
        (
            aten("native_layer_norm.default", tensor("d0", 8), [8], tensor(8), NO_ARGUMENT, 1e-5, d0=9),
            "native_layer_norm_backward",
        ),
    ],
)
def test_wrong_gradients_are_noticed(forked, start, op):
    setup = planted(**{op: "False"}).replace(
        "return real.call_boxed(keys, *a,", "return real.call_boxed(keys, a[0] * 8 / a[0].itemsize, *a[1:],"
    )
    bench = Bench(forked, setup)
    outcome = bench.probe(replace(start, files={"workaround.py": bench.attach(b"")}))
    assert "wrong values: the gradient of input 1" in outcome.message


@pytest.mark.parametrize(
    ("start", "function", "fails"),
    [
        (LINEAR, "torch.nn.functional.linear", "len(a[1]) > 64"),
        (CONV, "torch.nn.functional.conv2d", "a[0].shape[2] > 32"),
        (make_case("softmax", "40x5"), "torch.softmax", "len(a[0]) > 32"),
        (ATTENTION, "torch.nn.functional.scaled_dot_product_attention", "len(a[0]) > 8"),
    ],
)
def test_a_function_that_python_code_has_replaced_is_wrapped_too(forked, start, function, fails):
    body = f"    assert not {fails}, 'SIMULATED'\n    return real(*a, **named)\n"
    setup = f"def faulty(*a, real={function}, **named):\n{body}"
    bench = Bench(forked, f"{setup}{function} = faulty")
    passed = [start.resized({dim: size}) for dim, size in (("out", 64), ("height", 32), ("rows", 32), ("batch", 8))]
    passed = [case for case in passed if bench.probe(case).passed]
    assert bench.find(start, passed, may_hang=False).description.startswith("in pieces") and bench.hangs == 0


AS_IF_HEALTHY = """
import threading, torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

def r(*shape):
    return torch.randn(shape, requires_grad=True)

def results(call):
    torch.manual_seed(0)
    function, *inputs = eval(f"[{{call}}]")
    with torch.inference_mode():
        inferred = function(*inputs)
    y = function(*inputs)
    gradients = torch.autograd.grad((y * torch.randn(y.shape)).sum(), [t for t in inputs if t.requires_grad])
    return inferred, y, *gradients

calls = {calls!r}
healthy = list(map(results, calls))
exec({setup!r}, {{}})
import workaround
found = []
thread = threading.Thread(target=lambda: found.extend(map(results, calls)))
thread.start(), thread.join()
assert len(found) == len(calls), calls[len(found)]
for call, got, want in zip(calls, found, healthy):
    for n, (a, b) in enumerate(zip(got, want)):
        assert a.shape == b.shape and torch.allclose(a, b, atol=1e-4, rtol=1e-4), (call, n)
"""
PRODUCT_CALLS = [
    "F.linear, r(2, 7, 11), r(13, 11), r(13)",
    "F.linear, r(9, 11), r(13, 11)",
    "lambda b, x, w: torch.addmm(b, x, w, beta=2, alpha=3), r(9, 1), r(9, 11), r(11, 13)",
    "lambda x, w: x @ w, r(0, 11), r(11, 13)",
]
CONV_CALLS = [
    "F.conv2d, r(2, 3, 14, 9), r(5, 3, 3, 3), r(5)",
    "lambda *t: F.conv2d(*t, 2, (3, 1), 2), r(1, 3, 15, 12), r(3, 3, 3, 2), r(3)",
    "lambda *t: F.conv2d(*t, 3, 4), r(1, 1, 9, 7), r(1, 1, 1, 1), r(1)",
    "lambda *t: F.conv2d(*t, padding=1, groups=3), r(1, 6, 8, 4), r(3, 2, 3, 3), r(3)",
    "lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w, padding='same'), r(1, 9, 9, 2), r(2, 2, 3, 3)",
    "lambda *t: F.conv1d(*t, 2, 1), r(1, 2, 23), r(2, 2, 4), r(2)",
    "lambda *t: F.conv3d(*t, 1, 1), r(1, 2, 3, 8, 7), r(2, 2, 3, 3, 3), r(2)",
    "lambda *t: F.conv_transpose2d(*t, 2, 1, 1), r(2, 3, 8, 7), r(3, 5, 3, 4), r(5)",
    "lambda *t: F.conv_transpose1d(*t, 3, 0, 2, 2, 2), r(1, 4, 13), r(4, 3, 2), r(6)",
]
ATTENTION_CALLS = [
    "sdpa_kernel(SDPBackend.FLASH_ATTENTION)(F.scaled_dot_product_attention), *(r(3, 3, 9, 8) for _ in 'qkv')",
    "lambda *t: F.scaled_dot_product_attention(*t, is_causal=True), *(r(3, 1, 9, 8) for _ in 'qkv')",
    "lambda *t: F.scaled_dot_product_attention(*t, enable_gqa=True), r(1, 6, 5, 8), r(1, 3, 7, 8), r(1, 3, 7, 8)",
    "lambda *t: F.scaled_dot_product_attention(*t, enable_gqa=True), r(1, 4, 5, 8), r(1, 2, 7, 8), r(1, 4, 7, 8)",
    "F.scaled_dot_product_attention, *(r(3, 3, 9, 8) for _ in 'qkv'), torch.randn(3, 1, 1, 9)",
    "F.scaled_dot_product_attention, *(r(3, 9, 8) for _ in 'qkv'), torch.randn(9, 9)",
]
SMALL_LINEAR, SMALL_CONV = make_case("linear", "9x9", tokens=9), make_case("conv", "2x4x9x9")
BATCH = tensor("d0", "d1", 4, 4)


def aten_pieces(target, *args, **most):
    return pieces_of(aten(target, BATCH, *args, d0=5, d1=6), **{"axis 0 of 4": 2, "axis 1 of 4": 3})


def at_most(*sizes, at=0):
    return f"a[{at}].ndim == 4 and (len(a[{at}]) > {sizes[0]} or a[{at}].shape[1] > {sizes[1]})"


@pytest.mark.parametrize(
    ("workarounds", "setup", "calls"),
    [
        (
            [pieces_of(SMALL_LINEAR, rows=4, columns=5, inner=6)],
            products("m and k and (m > 4 or n > 5 or k > 6)"),
            PRODUCT_CALLS,
        ),
        (
            [pieces_of(SMALL_LINEAR, columns=8), methods_for(SMALL_LINEAR).padded({"columns": 4, "inner": 3})],
            products("m and k and (n > 8 or n % 4 or k % 3)"),
            PRODUCT_CALLS,
        ),
        ([methods_for(SMALL_LINEAR).in_dtype("fp64")], products("w.dtype == torch.float32"), PRODUCT_CALLS),
        ([methods_for(SMALL_LINEAR).laid_out("transposed")], products("not w.is_contiguous()"), PRODUCT_CALLS),
        (
            [pieces_of(make_case("matmul", "4x9x9x9"), batch=2, inner=5)],
            planted(bmm="len(a[0]) > 2 or a[0].shape[2] > 5"),
            ["torch.matmul, r(5, 3, 7), r(5, 7, 6)", "torch.baddbmm, r(6), r(5, 3, 7), r(5, 7, 6)"],
        ),
        (
            [pieces_of(SMALL_CONV, height=6, width=6, batch=1, channels=2, filters=2)],
            planted(
                convolution="len(a[0]) > 1 or a[0].shape[1] > 2 or max(a[0].shape[-2:]) > 6",
                convolution_backward="len(a[1]) > 1 or a[1].shape[1] > 2 or max(a[1].shape[-2:]) > 6",
            ),
            CONV_CALLS,
        ),
        (
            [methods_for(SMALL_CONV).padded({"channels": 4, "filters": 4})],
            planted(convolution="a[8] == 1 and a[0].shape[1] % 4"),
            CONV_CALLS,
        ),
        (
            [pieces_of(ATTENTION, batch=2, heads=2, queries=4)],
            planted(**{FLASH: at_most(2, 2) + " or a[0].shape[2] > 4"}),
            ATTENTION_CALLS,
        ),
        ([methods_for(ATTENTION).with_backend("math")], planted(**{FLASH: "True"}), ATTENTION_CALLS),
        (
            [
                aten_pieces("native_layer_norm.default", [4]),
                aten_pieces("native_group_norm.default"),
                aten_pieces("native_batch_norm.default"),
                aten_pieces("_softmax.default", -1),
                aten_pieces("upsample_nearest2d.default"),
                aten_pieces("max_pool2d_with_indices.default"),
                aten_pieces("sum.dim_IntList", [3]),
                aten_pieces("mul.Tensor"),
                aten_pieces("silu_.default"),
            ],
            planted(
                native_layer_norm=at_most(2, 3),
                native_layer_norm_backward=at_most(2, 3),
                native_group_norm=at_most(2, 3),
                native_group_norm_backward=at_most(2, 3),
                native_batch_norm=at_most(5, 3),
                upsample_nearest2d_backward=at_most(2, 3),
                _softmax_backward_data="a[2] in (3, -1) and " + at_most(2, 3),
            ),
            [
                "lambda x, w, b: F.layer_norm(x, [4], w, b), r(5, 6, 4, 4), r(4), r(4)",
                "lambda x, w, b: F.group_norm(x, 3, w, b), r(5, 6, 4, 4), r(6), r(6)",
                "lambda x, w: F.batch_norm(x, m := torch.ones(6), m + 1, w, training=True) + m[:, None, None],"
                "r(5, 6, 4, 4), r(6)",
                "lambda x: x.softmax(-1) + x.softmax(0) + x.flatten(0, 1).softmax(1).view_as(x), r(5, 6, 4, 4)",
                "lambda x: F.max_pool2d(F.interpolate(x, scale_factor=1.5), 2), r(5, 6, 4, 4)",
                "lambda x: x.sum(0) + x.sum([1], keepdim=True).sum(0), r(5, 6, 4, 4)",
                "lambda x, y: F.silu(x * y * 2.5, inplace=True), r(5, 6, 4, 4), r(6, 1, 1)",
            ],
        ),
    ],
)
def test_other_calls_give_what_a_healthy_stack_gives(forked, workarounds, setup, calls):
    text = file_for(workarounds, CPU)
    out, error = forked(AS_IF_HEALTHY.format(calls=calls, setup=setup), text)
    assert error == "", out
    assert ast.parse(text, feature_version=(3, 8)) and "import hangbisect" not in text


def test_known_passes_are_left_alone_and_a_size_that_cannot_be_cut_is_made_up_for(forked):
    text = file_for([pieces_of(make_case("softmax", "99x10"), **{"axis 0 of 2": 8})], CPU)
    app = "import workaround\ntorch.ones(8, 10).softmax(1), torch.ones(6, 20).softmax(1)"
    out, error = forked(planted(_softmax="print(*a[0].shape)") + app, text)
    assert (out.splitlines()[1:], error) == (["8 10", "3 20", "3 20"], "")


def test_autocast_and_compiled_code(forked):
    app = """
import workaround
layer, x = torch.nn.Linear(40, 96), torch.randn(24, 40)
want = (layer.weight.double() * x[:, None]).sum(2).add(layer.bias).float()
with torch.autocast("cpu", torch.bfloat16):
    y = layer(x)
y.sum().backward()
assert torch.allclose(y, want.bfloat16(), atol=0.03, rtol=0.03)
assert torch.allclose(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), want, atol=1e-5)
with torch.no_grad():
    assert torch.allclose(torch.addmm(layer.bias, x, layer.weight.t(), out=torch.empty(24, 96)), want, atol=1e-5)
"""
    setup = products("n > 64") + "plant('addmm.out', lambda a: a[2].shape[1] > 64)"
    assert forked(setup + app, file_for([pieces_of(LINEAR, columns=64)], CPU))[1] == ""


def test_an_overflow_is_mended_by_staying_wide(forked):
    app = """
        import torch
        torch.manual_seed(0)
        layers = [torch.nn.Linear(16, 16), torch.nn.Linear(16, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 4)]
        net, x = torch.nn.Sequential(*layers).half(), torch.randn(3, 16).half()
        layers[0].weight.data *= 2000
        layers[1].weight.data *= 2000
        assert not net(x).isfinite().all()
        want = net.float()(x.float())
        import workaround
        y = net.half()(x)
        y.sum().backward()
        assert torch.allclose(y, want)
        assert all(weight.grad.isfinite().all() for weight in net.parameters())
    """
    assert forked(app, workaround_text([overflow_workaround("aten.addmm.default", "fp16")], CPU))[1] == ""


def test_a_switch_that_the_program_sets_is_set_again_and_a_new_torch_is_noticed(forked):
    start = replace(CONV, switches={"mkldnn.enabled": True})
    cure = methods_for(start).for_cure(Change({}, {}, {"mkldnn.enabled": False}))
    app = "import workaround\ntorch.backends.mkldnn.enabled = True\ntorch.nn.Conv1d(1, 1, 1)(torch.ones(1, 1))"
    text = file_for([cure], replace(CPU, torch="2.4.0"))
    out, error = forked(planted(convolution="torch.backends.mkldnn.enabled") + app, text)
    assert error == "" and "may no longer be needed: it was written for torch 2.4.0" in out


def test_the_file_says_what_it_is_for_and_holds_only_what_it_uses():
    text = workaround_text([Workaround("a hang in 'app.py'\nraise SystemExit", FLAG)], GPU)
    heading = text.partition("\n\n")[0]
    assert all(line.startswith("#") for line in heading.splitlines())
    assert all(fact in heading for fact in ("app.py", "HSA_ENABLE_SDMA=0", "2.9.1+rocm6.4", "RX 7900 XTX"))
    assert "def add_hook" not in text and "def in_tiles" not in file_for([pieces_of(LINEAR, columns=64)], GPU)


def under_workaround(*command, **env):
    argv = [sys.executable, "workaround.py", "--", *map(str, command)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=200, env=os.environ | env)


def test_from_outside_it_keeps_the_users_startup_and_status_and_leaves_torch_unimported():
    write("workaround.py", workaround_text([Workaround("a hang", Change({"A": "1", "B": None}, {}))], CPU))
    site = write("own site/sitecustomize.py", "import sys; sys.own = True").parent
    app = "import os, sys; print(os.getenv('A'), os.getenv('B'), sys.own, 'torch' in sys.modules); sys.exit(7)"
    ran = under_workaround("sh", "-c", '"$0" -c "$1"', sys.executable, app, PYTHONPATH=str(site), B="set")
    assert (ran.returncode, ran.stdout, ran.stderr.count("active")) == (7, "1 None True False\n", 1)
    assert under_workaround("no-such-program").returncode == 127


def test_from_outside_it_reaches_a_spawned_child_under_the_simulated_driver():
    start = make_case("linear", "2050x8", tokens=2, dtype="fp16")
    write("workaround.py", file_for([pieces_of(start, columns=2048)], CPU))
    app = f"""
        import multiprocessing, runpy
        def work():
            import torch
            runpy.run_path({str(EXAMPLES / "simulated_driver.py")!r})
            print(*torch.nn.Linear(8, 2050).half()(torch.ones(2, 8).half()).shape)
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=work).start()
    """
    ran = under_workaround(sys.executable, write("app.py", app), PYTHONPATH="")
    assert (ran.returncode, ran.stdout, ran.stderr.count("active")) == (0, "2 2050\n", 1)


def test_pieces_of_an_integer_product_add_up_exactly(forked):
    text = file_for([pieces_of(SMALL_LINEAR, inner=4)], CPU)
    script = "import torch, workaround\nx = torch.full([1, 9], 10**6 + 1)\nprint((x @ x.T).item())"
    out, error = forked(script, text)
    assert (out.split()[-1], error) == (str(9 * (10**6 + 1) ** 2), "")
