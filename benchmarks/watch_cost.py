"""What `watch` costs a training loop: its steps a second, alone and watched, in alternating runs.

usage: python benchmarks/watch_cost.py [RUNS [SECONDS [TIMEOUT]]]
"""

import statistics
import subprocess
import sys
import tempfile

PROGRAM = """
import sys, time, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
for width, depth in ((64, 24), (4096 if device == "cuda" else 512, 2)):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(depth))).to(device)
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-6), torch.randn(width, width, device=device)
    def step():
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
    for _ in range(10):
        step()
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < float(sys.argv[1]):
        step()
        steps += 1
    print(steps / (time.perf_counter() - began))
"""
LOOPS = ("small kernels, bound by Python", "large kernels, bound by the device")


def rates(prefix: list[str], seconds: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.check_output([*prefix, sys.executable, "-c", PROGRAM, seconds], cwd=folder, text=True)
    return [float(line) for line in printed.split()]


def main(runs: str = "5", seconds: str = "30", timeout: str = "120") -> None:
    watch = [sys.executable, "-m", "hangbisect", "watch", "--kill", "--timeout", timeout, "--"]
    pairs = [(rates([], seconds), rates(watch, seconds)) for _ in range(int(runs))]
    for index, loop in enumerate(LOOPS):
        alone, watched = ([round(pair[side][index], 1) for pair in pairs] for side in (0, 1))
        cost = statistics.median(alone) / statistics.median(watched) - 1
        print(f"{loop}: {cost:+.1%}  (steps a second: alone {alone}, watched {watched})")


if __name__ == "__main__":
    main(*sys.argv[1:])
