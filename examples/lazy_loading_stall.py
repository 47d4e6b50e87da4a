"""A REAL stall on an NVIDIA GPU, which CUDA_MODULE_LOADING=EAGER cures. It needs torch 2.8 or later.

    hangbisect run --timeout 3 -- examples/lazy_loading_stall.py

One kernel waits for a value that `add_` is to write from another stream. Loaded lazily, the first `add_`
cannot start until that kernel has ended. The kernel gives up by itself after 6 s.
"""

import torch

SOURCE = """
extern "C" __global__ void wait_for(volatile int* flag) {
    unsigned long long began, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (!*flag && now - began < 6000000000ull);
}
"""

# Eager loading takes seconds. In phase `init` they count against the start-up allowance, not the timeout.
print("[phase] init", flush=True)
flag = torch.zeros(1, dtype=torch.int32, device="cuda")
wait_for = torch.cuda._compile_kernel(SOURCE, "wait_for")
waiter, writer = torch.cuda.Stream(), torch.cuda.Stream()
torch.cuda.synchronize()
print("[phase] op", flush=True)
with torch.cuda.stream(waiter):
    wait_for(grid=(1, 1, 1), block=(1, 1, 1), args=[flag])
with torch.cuda.stream(writer):
    flag.add_(1)
torch.cuda.synchronize()
