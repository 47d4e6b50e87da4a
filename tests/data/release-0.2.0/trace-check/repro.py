# matmul 40x1x1. Written by hangbisect; it needs only torch.
import faulthandler, resource

faulthandler.enable()  # SIGABRT then prints the stack
# Under any other limit, ROCm spends minutes on a core dump, and aborts where it would have raised.
resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))


print("[phase] import", flush=True)
import torch

print("[phase] setup", flush=True)
"""A SIMULATED fault: a product of more than 32 rows is wrong."""

import warnings

import torch

warnings.simplefilter("ignore")
library, real = torch.library.Library("aten", "IMPL"), torch.library.get_kernel("aten::mm", "CPU")


def faulty(keys, a, b):
    if len(a) > 32:
        return real.call_boxed(keys, a, b) + 5
    return real.call_boxed(keys, a, b)


library.impl("mm", faulty, "CPU", with_keyset=True)
# End of the setup file.

from time import perf_counter


def repro():
    print("[phase] init", flush=True)
    device = torch.device("cpu")
    torch.manual_seed(0)

    print("[phase] alloc", flush=True)
    a = torch.randn(40, 1, dtype=torch.float32, device=device)
    b = torch.randn(1, 1, dtype=torch.float32, device=device)

    started = perf_counter()
    print("[phase] op", flush=True)
    y = torch.matmul(a, b)
    print("[phase] sync", flush=True)
    print("[seconds]", perf_counter() - started, flush=True)

    print("[phase] follow-up", flush=True)
    (torch.ones(8, device=device) + 1).sum().item()  # a GPU reports its errors late
    results = [t.detach().cpu() for t in [y]]
    y, a, b = results[0], a.detach().cpu(), b.detach().cpu()

    print("[phase] check", flush=True)
    if not all(t.isfinite().all() for t in results):
        raise AssertionError("wrong values: " + "NaN or infinity")
    got, tolerance = y.reshape(1, 40, 1), 0.0005
    blocks = [(slice(g, g + 209715), slice(r, r + 40))
              for g in range(0, 1, 209715) for r in range(0, 40, 40)]
    for some, rows in blocks:
        left, right = a.reshape(1, 40, 1)[some, rows], b.reshape(1, 1, 1)[some]
        want = torch.einsum("grk,gkn->grn", left.double(), right.double())
        bad = (got[some, rows] - want).abs() > tolerance * (want.abs() + 1)
        if bad.any():
            raise AssertionError("wrong values: " + f"{bad.sum()} differ, from row {rows.start + bad.nonzero()[0, 1]}")
    print("[phase] exit", flush=True)


repro()
