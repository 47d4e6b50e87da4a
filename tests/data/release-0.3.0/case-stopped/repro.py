# matmul 36x1x1. Written by hangbisect; it needs only torch.
import faulthandler, resource

faulthandler.enable()  # SIGABRT then prints the stack
# Under any other limit, ROCm spends minutes on a core dump, and aborts where it would have raised.
resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))


print("[phase] import", flush=True)
import torch

print("[phase] setup", flush=True)
"""A SIMULATED fault: a product of more than 32 rows raises."""

import warnings

import torch

warnings.simplefilter("ignore")
library, real = torch.library.Library("aten", "IMPL"), torch.library.get_kernel("aten::mm", "CPU")


def faulty(keys, a, b):
    if len(a) > 32:
        raise RuntimeError("CUDA error: HIPBLAS_STATUS_INTERNAL_ERROR")
    return real.call_boxed(keys, a, b)


library.impl("mm", faulty, "CPU", with_keyset=True)
# End of the setup file.

from time import perf_counter


def repro():
    print("[phase] init", flush=True)
    device = torch.device("cpu")
    torch.manual_seed(0)

    print("[phase] alloc", flush=True)
    a = torch.randn(36, 1, dtype=torch.float32, device=device)
    b = torch.randn(1, 1, dtype=torch.float32, device=device)

    started = perf_counter()
    print("[phase] op", flush=True)
    y = torch.matmul(a, b)
    print("[phase] sync", flush=True)
    print("[seconds]", perf_counter() - started, flush=True)

    print("[phase] follow-up", flush=True)
    (torch.ones(8, device=device) + 1).sum().item()  # a GPU reports its errors late
    print("[phase] exit", flush=True)


repro()
