# aten.topk.default d0=6. Written by hangbisect; it needs only torch.

print("[phase] import", flush=True)
import torch
from time import perf_counter


def repro():
    print("[phase] init", flush=True)
    device = torch.device("cpu")
    torch.manual_seed(0)

    print("[phase] alloc", flush=True)
    t0 = torch.randn((6,), dtype=torch.float32, device=device)

    started = perf_counter()
    print("[phase] op", flush=True)
    y = torch.ops.aten.topk.default(t0, 9)
    print("[phase] sync", flush=True)
    print("[seconds]", perf_counter() - started, flush=True)

    print("[phase] follow-up", flush=True)
    (torch.ones(8, device=device) + 1).sum().item()  # a GPU reports its errors late
    print("[phase] exit", flush=True)


repro()
