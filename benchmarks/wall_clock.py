"""Time to an answer with real processes, on a SIMULATED hang with two thresholds: in a kernel on a GPU, or a sleep.

Run as `python -m benchmarks.wall_clock [--device cpu]`. The rival is midpoint bisection with a new Python for each
probe, a cache, and no cure, rule or confirmation. Its probes are counted, and one of each kind is timed. With
`--against`, the rival is the default search of another checkout. Other options go to hangbisect.
"""

import argparse
import contextlib
import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import TOOL, measured, tool_in
from benchmarks.search import midpoint
from benchmarks.time_spent import print_time_spent
from hangbisect import make_case
from hangbisect.codegen.kinds import script_of
from hangbisect.ops.spec import ScriptContext

TIMEOUT = 5
START, LEAST = (1024, 3840, 2560), (1, 2500, 1300)  # tokens, out and in
# The kernel spins for about 7 s, and then ends by itself.
SETUP = f"""\
import time, torch
healthy = torch.nn.functional.linear
def faulty(x, weight, bias=None):
    if weight.shape[0] >= {LEAST[1]} and weight.shape[1] >= {LEAST[2]} and weight.dtype == torch.float16:
        torch.cuda._sleep(14 * 10**9) if weight.is_cuda else time.sleep(600)
    return healthy(x, weight, bias)
torch.nn.functional.linear = faulty
"""


def ours(folder, args, *options, tool=TOOL, name="hangbisect"):
    setup, out = Path(folder, "setup.py"), Path(tempfile.mkdtemp(dir=folder), "run")
    setup.write_text(SETUP + (f"time.sleep({args.slow_start})\n" if args.slow_start else ""))
    common = ("--dtype", "fp16", "--timeout", TIMEOUT, "--device", args.device, "--setup", setup, "--json")
    tool = measured(*tool, "linear", "3840x2560", *common, "--out", out, *options, folder=folder, code=1)
    result = json.loads(tool.out)
    finding, probes, machine = result["findings"][0], result["probes"], result["machine"]
    print(
        f"{name} {' '.join(options)}: {tool.seconds:.0f} s, {probes['total']} probes, "
        f"{probes['failing']} hangs, on {machine['gpu'] or machine['cpu']}\n"
        f"  {finding['rule']}; cures {finding['cures']}; "
        f"workaround {finding['workaround_words']}; confirmed {finding['confirmed']}"
    )
    print_time_spent(out)
    return tool.seconds


def seconds_of_a_probe(folder, device, dims):
    """As a careful person would time it: the timeout begins once the op does."""
    script = Path(folder, "probe.py")
    case = make_case("linear", dims[1:], tokens=dims[0], dtype="fp16")
    script.write_text(script_of(case, ScriptContext(device, setup=SETUP)).text)
    began = time.monotonic()
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as probe:
        next(line for line in probe.stdout if line == "[phase] op\n")
        with contextlib.suppress(subprocess.TimeoutExpired):
            probe.wait(TIMEOUT)
        probe.kill()
    return time.monotonic() - began


def rival(folder, device):
    hung = []

    @functools.cache
    def hangs(dims):
        hung.extend([dims] * all(size >= least for size, least in zip(dims, LEAST, strict=True)))
        return dims in hung

    assert midpoint(START, hangs) == LEAST
    passes = hangs.cache_info().misses - len(hung)
    a_pass, a_hang = (seconds_of_a_probe(folder, device, dims) for dims in ((1, 2499, 1300), LEAST))
    print(
        f"midpoint: {passes} passes at {a_pass:.1f} s and {len(hung)} hangs at {a_hang:.1f} s: "
        f"{passes * a_pass + len(hung) * a_hang:.0f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--keep", metavar="DIR", help="put the runs there")
    parser.add_argument("--against", metavar="DIR", help="a checkout of another version")
    parser.add_argument("--slow-start", type=float, metavar="SECONDS", help="a sleep that stands for a GPU's start")
    parser.add_argument("--default-only", action="store_true", help="leave out --reuse-process")
    parser.add_argument("--no-rival", action="store_true")
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or scratch
        theirs = args.against and ours(folder, args, tool=tool_in(args.against), name=args.against)
        for more in [()] if args.default_only else [(), ("--reuse-process",)]:
            seconds = ours(folder, args, *more, *options)
            if theirs:
                print(f"  as a share of the other's time: {seconds / theirs:.2f}")
        if not (theirs or args.no_rival):
            rival(folder, args.device)


if __name__ == "__main__":
    main()
