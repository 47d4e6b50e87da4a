# linear 5x1. Written by hangbisect; it needs only torch.

print("[phase] import", flush=True)
import torch

print("[phase] setup", flush=True)
# A SIMULATED fault.
real = torch.nn.functional.linear
def linear(x, w, b=None):
    if len(w) > 4:
        raise RuntimeError("too many rows")
    return real(x, w, b)
torch.nn.functional.linear = linear
# End of the setup file.

from time import perf_counter


def repro():
    print("[phase] init", flush=True)
    device = torch.device("cpu")
    torch.manual_seed(0)

    print("[phase] alloc", flush=True)
    x = torch.randn(1, 1, 1, dtype=torch.float32, device=device)
    w = torch.randn(5, 1, dtype=torch.float32, device=device)
    b = torch.randn(5, dtype=torch.float32, device=device)

    started = perf_counter()
    print("[phase] op", flush=True)
    y = torch.nn.functional.linear(x, w, b)
    print("[phase] sync", flush=True)
    print("[seconds]", perf_counter() - started, flush=True)

    print("[phase] follow-up", flush=True)
    (torch.ones(8, device=device) + 1).sum().item()  # a GPU reports its errors late
    print("[phase] exit", flush=True)


repro()
