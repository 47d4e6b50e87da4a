"""What a passing probe costs, beside a new Python that runs the same script.

Run as `python -m benchmarks.probe_cost [--device cpu] [--cold] [--no-spares]`. A probe's cost is the mean time
from one start in the journal to the next, so it includes the fsyncs and the tool's own work.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import TOOL, journal, measured
from hangbisect import make_case
from hangbisect.codegen.op_script import render
from hangbisect.ops.spec import ScriptContext


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--cases", type=int, default=41)
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        shapes = Path(folder, "shapes.toml")
        cases = (f'[[case]]\nop = "linear"\nshape = "{64 + n}x64"' for n in range(args.cases))
        shapes.write_text("\n".join(["version = 1", *cases]))
        options += [
            "--tokens",
            8,
            "--json",
            "--out",
            f"{folder}/run",
            *["--device", args.device] * bool(args.device),
        ]
        tool = measured(*TOOL, "scan", shapes, *options, folder=folder)
        starts = [r["time"] for r in journal(f"{folder}/run") if r["type"] == "start" and r["entry"] is not None]
        settled = starts[3:]  # the first ones start the host and the spares
        probe = (settled[-1] - settled[0]) / (len(settled) - 1)
        machine = json.loads(tool.out)["machine"]
        script = Path(folder, "repro.py")
        script.write_text(render(make_case("linear", "64x64", tokens=8), ScriptContext(machine["device"])).text)
        times = []
        for _ in range(5):
            began = time.monotonic()
            subprocess.run([sys.executable, script], capture_output=True, check=True)
            times.append(time.monotonic() - began)
    cold = statistics.median(times)
    print(f"{machine['gpu'] or machine['cpu']}, torch {machine['torch']}")
    print(f"a new Python {cold:.2f} s, a probe {probe:.3f} s: {probe / cold:.2f} of it")
    print(f"the tool's own process peaked at {tool.megabytes:.0f} MB")


if __name__ == "__main__":
    main()
