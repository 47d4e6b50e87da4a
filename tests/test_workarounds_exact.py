"""A workaround computes what its op computes. Every fault is SIMULATED, and raises in place of a hang."""

import re
import subprocess
import sys
from textwrap import dedent

import pytest
from harness import ROOT
from workaround_cases import (
    ATTENTION,
    CONV,
    CPU,
    FLASH,
    LINEAR,
    aten,
    file_for,
    methods_for,
    pieces_of,
    planted,
    products,
    tensor,
)

from hangbisect.codegen.workaround_file import workaround_text
from hangbisect.model.call import Call
from hangbisect.remedies.overflow import overflow_workaround

ROW = tensor("d0")
QUICK_OPINFOS = (
    r"^(addmm|__rmod__|max.reduction_with_dim|native_layer_norm|nn.functional."
    r"(conv2d|batch_norm|scaled_dot_product_attention))$"
)


def check(forked, changes, app, setup="import torch\n"):
    out, error = forked(setup + dedent(app), file_for(changes, CPU))
    assert not error, out + error
    return out


def in_fp32(target, *args):
    return methods_for(aten(target, ROW, *args, dtype="fp16", d0=9)).in_dtype("fp32")


def test_opinfo_samples_give_the_plain_ops_results():
    command = [sys.executable, "-m", "benchmarks.workarounds", "--dtypes", "float16", "--only", QUICK_OPINFOS]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    acted = dict(re.findall(r"(\w[\w ]*): acted in (\d+)", ran.stdout))
    assert all(
        int(acted[method]) > 9 for method in ("pieces", "padding", "layout", "dtype", "simpler ops", "stacked")
    )


@pytest.mark.parametrize("change", [pieces_of(ATTENTION, queries=5), methods_for(ATTENTION).with_backend("math")])
def test_causal_attention_keeps_its_mask_and_leaves_the_switches_alone(forked, change):
    app = """
        from torch.nn.attention import SDPBackend, sdpa_kernel
        q, k, v = torch.randn(3, 2, 2, 16, 8)
        allowed = torch.arange(16).view(1, 1, 1, 16) % 3 != 1
        masks = allowed, torch.zeros(16, 16).masked_fill(~allowed, -torch.inf), None
        attend = lambda mask: torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=True)
        healthy = list(map(attend, masks))
        plant("_scaled_dot_product_flash_attention_for_cpu", lambda a: a[0].shape[2] > 5)
        import workaround
        for backends in ([SDPBackend.FLASH_ATTENTION], [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            with sdpa_kernel(backends):
                setter, torch._C._set_sdp_use_math = torch._C._set_sdp_use_math, None
                for mask, want in zip(masks, healthy):
                    torch.testing.assert_close(attend(mask), want, check_stride=True)
                torch._C._set_sdp_use_math = setter
    """
    check(forked, [change], app, planted())


def test_a_child_that_is_forked_while_a_thread_is_in_attention_can_use_it(forked):
    app = """
        import signal, threading, workaround
        q, inside, forked = torch.randn(1, 1, 16, 8), threading.Event(), threading.Event()
        attend = lambda: torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        wait_once = lambda a: not inside.is_set() and (inside.set() or not forked.wait())
        plant("_scaled_dot_product_flash_attention_for_cpu", wait_once)
        threading.Thread(target=attend).start()
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(20), attend(), os._exit(0)
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
    """
    check(forked, [pieces_of(ATTENTION, queries=5)], app, planted())


def test_an_op_whose_meaning_depends_on_its_dtype_is_not_widened(forked):
    app = """
        x = torch.tensor([0.3, torch.inf, 2048]).half()
        def results():
            torch.manual_seed(0)
            compared = x == 0.3, x < 2049, x == torch.tensor(0.3)
            return *compared, x.nan_to_num(), x.nextafter(-x), x.view(torch.int16), torch.rand_like(x), x % 0.1
        want = results()
        import workaround
        torch.testing.assert_close(results(), want, rtol=0, atol=0, equal_nan=True)
        workaround.STRICT = True
        assert (x == x).all()
        try:
            x.nan_to_num()
        except NotImplementedError as error:
            print(error)
    """
    targets = "eq.Scalar eq.Tensor lt.Scalar nan_to_num nextafter view.dtype rand_like remainder.Scalar"
    assert "another dtype" in check(forked, [in_fp32(target) for target in targets.split()], app)


def test_pieces_resize_their_out_and_leave_overlap_for_torch_to_refuse(forked):
    app = """
        import workaround
        x, out = torch.arange(12.0), torch.empty(0)
        plant("mul.Tensor", lambda a: a[0].numel() > 4)
        plant("mul.out", lambda a: a[0].numel() > 4)
        assert torch.mul(x, x, out=out) is out and out.tolist() == [n * n for n in range(12)] and out._version == 1
        for target, other in ((x[4:], x[:-4]), (x[:1].expand(12), x + 1)):
            try:
                target.add_(other)
            except RuntimeError as error:
                print(error)
        version = x._version
        assert x.add_(x).tolist() == list(range(0, 24, 2)) and x._version == version + 1
    """
    changes = [pieces_of(aten(op, ROW, ROW, d0=12), **{"axis 0 of 1": 4}) for op in ("mul.out", "add_.Tensor")]
    assert check(forked, changes, app, planted()).count("single memory location") == 2


@pytest.mark.parametrize(
    "change", [methods_for(CONV).padded({"channels": 8}), methods_for(CONV).laid_out("contiguous")]
)
def test_a_channels_last_convolution_keeps_the_strides_that_compiled_code_asserts(forked, change):
    app = """
        x = torch.randn(2, 3, 6, 5).to(memory_format=torch.channels_last).requires_grad_()
        weight = torch.randn(5, 3, 3, 3, requires_grad=True)
        def results():
            y = torch.conv2d(x, weight)
            return y, *torch.autograd.grad(y, (x, weight), y)
        want = results()
        plant("convolution", lambda a: a[0].shape[1] == 3 and not a[0].is_contiguous())
        import workaround
        torch.testing.assert_close(results(), want, check_stride=True, atol=1e-3, rtol=1e-4)
    """
    check(forked, [change], app, planted())


def test_methods_stack_in_any_order(forked):
    methods = methods_for(LINEAR)
    changes = [pieces_of(LINEAR, columns=64), methods.laid_out("transposed"), methods.padded({"inner": 16})]
    changes.append(methods.in_dtype("fp32"))
    app = """
        import workaround
        y = torch.nn.functional.linear(*(torch.ones(shape).half() for shape in ((24, 40), (96, 40), (96,))))
        assert y.dtype == torch.float16 and (y == 41).all()
    """
    setup = products("n > 64 or k % 16 or w.dtype == torch.float16 or not w.is_contiguous()")
    check(forked, changes, app, setup)
    check(forked, changes[::-1], app, setup)


def test_only_a_cast_that_overflows_is_skipped(forked):
    cast = Call(
        "aten._to_copy.default", args=[{"shape": [2], "dtype": "float32"}], kwargs={"dtype": {"torch": "float16"}}
    )
    found = overflow_workaround(cast)
    assert "overflow of fp16" in found.subject and "kept in fp32" in found.description
    app = """
        import torch, workaround
        assert torch.tensor([1.0, -torch.inf]).half().dtype == torch.float16
        assert (torch.tensor([[1e5, 2e5]]).half() @ torch.ones(2, 1).half()).item() == 3e5
    """
    assert forked(app, workaround_text([found], CPU))[1] == ""


@pytest.mark.parametrize("change", [pieces_of(ATTENTION, queries=8), methods_for(ATTENTION).with_backend("math")])
def test_attention_is_worked_around_inside_compiled_code(forked, change):
    app = """
        import workaround
        q = torch.randn(1, 16, 2, 8).transpose(1, 2)
        attend = lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q).transpose(1, 2).view(16, 16)
        want = ((q @ q.mT / 8**0.5).softmax(-1) @ q).transpose(1, 2).reshape(16, 16)
        torch.testing.assert_close(torch.compile(attend, backend="aot_eager", fullgraph=True)(q), want)
    """
    check(forked, [change], app, planted(**{FLASH: "a[0].shape[2] > 8"}))
