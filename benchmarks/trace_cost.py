"""What tracing costs a program on the CPU: per op, in memory, and on distilgpt2.

Run as `python -m benchmarks.trace_cost --python PYTHON`, where that Python has torch and transformers.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import TOOL, measured

# The shapes and the scalar keep changing, so that a cache without a bound would show.
OPS = """\
import re, time, torch
def megabytes():
    return int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
tensors = [torch.ones(n) for n in range(1, 51)]
began = time.perf_counter()
for n in range(1_000_000):
    if n == 100_000:
        early = megabytes()
    tensors[n % 50].add_(1 if n % 10 else n * 1e-9)
print(time.perf_counter() - began, early, megabytes())
"""
MODEL = """\
import statistics, time, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
tokens, times = torch.arange(128)[None], []
with torch.no_grad():
    for _ in range(33):
        began = time.perf_counter()
        model(tokens)
        times.append(time.perf_counter() - began)
print(statistics.median(times[3:]))
"""


def printed(python, source, *, traced):
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "program.py")
        program.write_text(source)
        prefix = (*TOOL, "trace", "--out", f"{folder}/run", "--") if traced else ()
        return list(map(float, measured(*prefix, python, program, folder=folder).out.splitlines()[0].split()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    python = parser.parse_args().python
    (plain, _, _), (traced, early, late) = (printed(python, OPS, traced=traced) for traced in (False, True))
    print(f"an op takes {plain:.1f} us, and {traced:.1f} us under trace")
    print(f"the traced program holds {early:.1f} MB after 100,000 ops and {late:.1f} MB after 1,000,000")
    rounds = [[printed(python, MODEL, traced=traced)[0] for traced in (False, True)] for _ in range(3)]
    plain, traced = map(statistics.median, zip(*rounds, strict=True))
    print(f"distilgpt2 at 128 tokens: {plain * 1e3:.0f} ms, then {traced * 1e3:.0f}: {traced / plain:.2f} times")


if __name__ == "__main__":
    main()
