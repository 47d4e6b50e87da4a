"""Running programs under workarounds. Every fault is SIMULATED, and raises in place of a hang."""

import ast
import os
import subprocess
import sys

import pytest
from harness import EXAMPLES, write
from msgspec.structs import replace
from workaround_cases import (
    ATTENTION,
    CONV,
    CPU,
    FLAG,
    FLASH,
    GPU,
    LINEAR,
    aten,
    file_for,
    methods_for,
    pieces_of,
    planted,
    products,
    tensor,
)

from hangbisect import make_case
from hangbisect.codegen.workaround_file import workaround_text
from hangbisect.model.call import Call
from hangbisect.model.case import Change
from hangbisect.model.workaround import Workaround
from hangbisect.remedies.overflow import overflow_workaround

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
HALF = {"shape": [16], "dtype": "float16"}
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
def test_other_calls_give_what_a_healthy_torch_gives(forked, workarounds, setup, calls):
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


def test_an_overflow_is_fixed_by_staying_wide(forked):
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
    assert (
        forked(app, workaround_text([overflow_workaround(Call("aten.addmm.default", args=[HALF]))], CPU))[1] == ""
    )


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
