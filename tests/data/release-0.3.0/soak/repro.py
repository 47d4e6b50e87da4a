# matmul 40x1x1. Written by hangbisect; it needs only torch.
import faulthandler, resource

faulthandler.enable()  # SIGABRT then prints the stack
# Under any other limit, ROCm spends minutes on a core dump, and aborts where it would have raised.
resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))


print("[phase] import", flush=True)
import torch

print("[phase] setup", flush=True)
"""A SIMULATED fault: the 300th product of a process raises."""

import itertools
import warnings

import torch

warnings.simplefilter("ignore")
calls = itertools.count(1)
library, real = torch.library.Library("aten", "IMPL"), torch.library.get_kernel("aten::mm", "CPU")


def faulty(keys, a, b):
    if next(calls) == 300:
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
    a = torch.randn(40, 1, dtype=torch.float32, device=device)
    b = torch.randn(1, 1, dtype=torch.float32, device=device)

    started = perf_counter()
    for repeat in range(1, 30_000 + 1):
        print("[repeat]", repeat, flush=True)
        print("[phase] op", flush=True)
        y = torch.matmul(a, b)
        if perf_counter() - started > 24:
            break
    print("[phase] sync", flush=True)
    print("[seconds]", (perf_counter() - started) / repeat, flush=True)

    print("[phase] follow-up", flush=True)
    (torch.ones(8, device=device) + 1).sum().item()  # a GPU reports its errors late
    print("[phase] exit", flush=True)


repro()
