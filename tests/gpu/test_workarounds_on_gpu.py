"""The methods that only a GPU can run. Skipped elsewhere."""

import glob
import subprocess
import sys

import pytest
from harness import write
from workaround_cases import ATTENTION, CONV, LINEAR, file_for, methods_for, pieces_of

from hangbisect.model.machine import Machine

pytestmark = pytest.mark.skipif(not glob.glob("/dev/nvidia[0-9]*"), reason="needs an NVIDIA GPU")

APP = """
    import torch
    import torch.nn.functional as F
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def results():
        torch.manual_seed(0)
        shapes = (2, 4, 32, 64), (4, 4, 3, 3), (64, 64)
        x, kernel, weight = leaves = [(torch.randn(shape) / 4).cuda().half().requires_grad_() for shape in shapes]
        image = F.conv2d(x.to(memory_format=torch.channels_last), kernel, padding=1)
        q = F.linear(image.contiguous(), weight)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            y = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        return image, q, y, *torch.autograd.grad(y.float().square().mean() * 100, leaves)

    want = results()
    import workaround
    got = results()
    torch.testing.assert_close(got, want, atol=0.03, rtol=0.03)
    assert got[0].stride() == want[0].stride()
    with torch.autograd.profiler.profile() as profile:
        results()
    print(*{event.name for event in profile.function_events})
"""


@pytest.mark.parametrize(
    ("changes", "runs"),
    [
        ([methods_for(case, on_gpu=True).on_cpu() for case in (LINEAR, CONV, ATTENTION)], "aten::_to_copy"),
        ([methods_for(ATTENTION).with_backend("efficient")], "aten::_efficient_attention_backward"),
        ([pieces_of(ATTENTION, queries=8)], "aten::_scaled_dot_product_attention_math"),
    ],
)
def test_a_program_that_insists_on_flash_attention_gets_the_same_results(changes, runs):
    write("workaround.py", file_for(changes, Machine(device="cuda:0")))
    ran = subprocess.run([sys.executable, write("app.py", APP)], capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0, ran.stderr
    assert runs in ran.stdout.split() and "aten::_flash_attention_forward" not in ran.stdout.split()
