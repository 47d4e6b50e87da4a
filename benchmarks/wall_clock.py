"""Time to an answer with real processes, on a SIMULATED hang with two thresholds: in a kernel on a GPU, or a sleep.

Run as `python -m benchmarks.wall_clock [--device cpu]`. The rival is midpoint bisection with a new Python for each
probe, a cache, and no cure, rule or confirmation. Its probes are counted, and one of each kind is timed. With
`--against`, the rival is the default search of another checkout.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import TOOL, journal, measured, tool_in
from benchmarks.search import midpoint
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
    print_where_the_time_went(journal(out))
    return tool.seconds


def print_where_the_time_went(records):
    """Each probe is charged from its start to the next one's, so that the tool's own time is counted too."""
    outcomes = {record["id"]: record["outcome"] for record in records if record["type"] == "end"}
    spent = collections.defaultdict(list)
    for start, following in itertools.pairwise(record for record in records if record["type"] == "start"):
        outcome = outcomes[start["id"]]
        process = next((way for way in ("shared", "spare", "forked") if outcome.get(way)), "new Python")
        flags = ", other flags" if start["case"]["env"] else ""
        what = "check" if start["case"]["op"] == "control" else outcome["verdict"]
        spent[f"{what}, {process}{flags}"].append((following["time"] - start["time"], outcome["wall"]))
    for what, times in sorted(spent.items()):
        total, watched = map(sum, zip(*times, strict=True))
        print(f"    {what:32} {len(times):5} in {total:5.1f} s, of which {total - watched:4.1f} s between probes")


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
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or scratch
        times = [ours(folder, args)]
        if not args.default_only:
            times.append(ours(folder, args, "--reuse-process"))
        if args.against:
            theirs = ours(folder, args, tool=tool_in(args.against), name=args.against)
            print("as a share of its time:", ", ".join(f"{seconds / theirs:.2f}" for seconds in times))
        else:
            rival(folder, args.device)


if __name__ == "__main__":
    main()
