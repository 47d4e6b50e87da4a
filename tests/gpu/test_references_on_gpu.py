"""A GPU's fused optimizers and attention gradients have references, and can be done without."""

import glob

import pytest
from torch_forks import in_torch

pytestmark = pytest.mark.skipif(not glob.glob("/dev/nvidia[0-9]*"), reason="needs an NVIDIA GPU")

# ruff: noqa: F821
with_torch = in_torch("""
import functools, itertools, math, torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from hangbisect.under_test.checks.reference.expectation import expect
torch.manual_seed(0)

class Judging(TorchDispatchMode):
    def __init__(self, part_of_name):
        super().__init__()
        self.part_of_name, self.found = part_of_name, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        expected = self.part_of_name in func.name() and expect(func, args, kwargs or {})
        result = func(*args, **kwargs or {})
        if expected:
            self.found.append(expected.judge(result))
        return result

def trained(kind, dtype=torch.float32):
    weight = torch.linspace(-1, 2, 5000, device="cuda", dtype=dtype)
    optimizer = kind([weight], lr=0.01, weight_decay=0.1, fused=True)
    for found_inf in (0.0, 1.0, 0.0, 0.0):
        weight.grad = (weight.sin() + 2) * (math.inf if found_inf else 64)
        optimizer.grad_scale, optimizer.found_inf = torch.tensor([64.0, found_inf], device="cuda")
        optimizer.step()
    return weight

OPTIMIZERS = functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.Adam, torch.optim.AdamW
""")


@with_torch
def test_fused_steps_are_right():
    for kind, dtype in itertools.product(OPTIMIZERS, (torch.float32, torch.float16, torch.bfloat16)):
        with Judging("_fused_") as judging:
            trained(kind, dtype)
        assert [found.kind for found in judging.found] == ["right"] * 4, (kind, dtype, judging.found)


@with_torch
def test_optimizers_that_are_held_off_take_the_same_steps():
    from hangbisect.under_test.workaround import optimizers

    fused = list(map(trained, OPTIMIZERS))
    for hold in (optimizers.hold_fused_optimizers_off, optimizers.hold_foreach_optimizers_off):
        hold()
        with Judging("_fused_") as judging:
            torch.testing.assert_close(list(map(trained, OPTIMIZERS)), fused)
        assert not judging.found


@with_torch
def test_each_backends_gradients_are_right():
    backends = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
    for backend, dtype, length in itertools.product(backends, (torch.float16, torch.bfloat16), (100, 2048)):
        q, k, v = torch.randn(3, 2, 4, length, 64, device="cuda", dtype=dtype, requires_grad=True)
        is_causal = backend == SDPBackend.FLASH_ATTENTION or dtype is torch.float16
        mask = None if is_causal else torch.rand(2, 1, length, length, device="cuda") > 0.2
        with sdpa_kernel(backend), Judging("attention_backward") as judging:
            F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal).backward(torch.randn_like(q))
        assert [found.kind for found in judging.found] == ["right"], (backend, dtype, length, judging.found)
