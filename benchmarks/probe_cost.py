"""What a passing probe costs, beside a new Python that runs the same script.

Run as `python -m benchmarks.probe_cost [--device cpu]`. A probe's cost is the time from its start in the
journal to that of the next, so it includes the fsyncs and the tool's own work.
"""

import argparse
import itertools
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
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as folder:
        options = [
            "--tokens",
            8,
            "--tries",
            41,
            "--json",
            "--out",
            f"{folder}/run",
            *["--device", device] * bool(device),
        ]
        tool = measured(*TOOL, "linear", "64x64", *options, folder=folder)
        starts = [r["time"] for r in journal(f"{folder}/run") if r["type"] == "start" and r["entry"] is not None]
        probe = statistics.median(later - earlier for earlier, later in itertools.pairwise(starts[1:]))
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
    print(f"a new Python {cold:.2f} s, a probe {probe:.3f} s: {cold / probe:.1f} times cheaper")
    print(f"the tool's own process peaked at {tool.megabytes:.0f} MB")


if __name__ == "__main__":
    main()
