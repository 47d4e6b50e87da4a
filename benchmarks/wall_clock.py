"""Time to an answer with real processes and the default 30 s timeout, on a SIMULATED hang with two thresholds.

Run as `python -m benchmarks.wall_clock`. It takes about a quarter of an hour. The rival is midpoint bisection
with a new Python for each probe. It is given a cache, and is asked for no cure and no confirmation.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import TOOL, measured
from benchmarks.search import midpoint
from hangbisect import make_case
from hangbisect.ops.spec import Scene
from hangbisect.scripts.op_script import render

SETUP = """\
import time, torch
real = torch.nn.functional.linear
def linear(x, w, b=None):
    if w.shape[0] >= {out} and w.shape[1] >= {width}:
        time.sleep(86400)
    return real(x, w, b)
torch.nn.functional.linear = linear
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=int, default=2500, help="the least `out` that hangs")
    parser.add_argument("--in", type=int, default=1300, dest="width", help="the least `in` that hangs")
    setup = SETUP.format(**vars(parser.parse_args()))
    with tempfile.TemporaryDirectory() as folder:
        script, hung = Path(folder, "script.py"), []
        script.write_text(setup)
        options = ("--device", "cpu", "--setup", script, "--json", "--out", f"{folder}/run")
        tool = measured(*TOOL, "linear", "3840x2560", *options, folder=folder, code=1)
        result = json.loads(tool.out)
        print(f"hangbisect: {tool.seconds:.0f} s, {result['probes']}, {result['findings'][0]['smallest']['dims']}")

        @functools.cache
        def hangs(dims):
            script.write_text(render(make_case("linear", dims[1:], tokens=dims[0]), Scene(setup=setup)).text)
            try:
                subprocess.run([sys.executable, script], capture_output=True, timeout=30, check=True)
            except subprocess.TimeoutExpired:
                hung.append(dims)
            return dims in hung

        began = time.monotonic()
        found = midpoint((1024, 3840, 2560), hangs)
        seconds = time.monotonic() - began
    print(f"midpoint: {seconds:.0f} s, {hangs.cache_info().misses} probes, {len(hung)} hangs, {found}")
    print(f"{seconds / tool.seconds:.1f} times sooner")


if __name__ == "__main__":
    main()
