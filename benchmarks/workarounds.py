"""Whether a workaround computes what its op computes, over torch's own OpInfo samples.

Run as `python -m benchmarks.workarounds`, in a Python that has torch and expecttest. Exit 1 on any difference.

Each sample runs forward and backward, in place, with out=, and under inference mode, where the dispatcher shows
composite ops. Every aten call that it makes is then made again on copies in several layouts: plainly, and under the
very text of workaround.py for each method, alone and stacked. A comparison counts only if a method acted.
"""

import argparse
import contextlib
import io
import itertools
import random
import re
import sys
import time
from collections import Counter

from benchmarks.opinfo import DTYPES, Workers, leave_if_the_gpu_is_lost, op_names, torch_in_a_worker

MOST_SAMPLES_DRAWN = 60


def differences_of(index, device, count, seed, dtypes):
    """Compare the calls of one OpInfo. Return the counts, and a line for each difference. Runs in a worker."""
    torch = torch_in_a_worker()
    from torch.testing._internal.common_methods_invocations import op_db

    from benchmarks.workaround_comparison import compare, recorded_calls

    torch._C._set_cudnn_allow_tf32(False)  # or fp32 has the rounding of fp16
    info, counts, lines, seen = op_db[index], Counter(), [], set()
    for dtype in (getattr(torch, name) for name in dtypes):
        if not info.supports_dtype(dtype, device):
            continue
        torch.manual_seed(index + seed)
        chance = random.Random(f"{info.name}{dtype}{seed}")
        backward = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
        drawn = []
        with contextlib.suppress(Exception):  # such as samples that need a library which is not there
            drawn += itertools.islice(info.sample_inputs(device, dtype, requires_grad=backward), MOST_SAMPLES_DRAWN)
        for sample in chance.sample(drawn, min(count, len(drawn))):
            for call in recorded_calls(info, sample, seen):
                with contextlib.redirect_stderr(io.StringIO()):  # each workaround says that it is active
                    for method, acted, difference in compare(call, device, chance):
                        counts[method, acted] += 1
                        lines += [f"{method}: {difference}"] if difference else []
    leave_if_the_gpu_is_lost(torch, device)
    return counts, lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--samples", type=int, default=1, help="of each OpInfo, in each dtype")
    parser.add_argument("--dtypes", nargs="+", default=(*DTYPES, "int64"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression for the names of the OpInfos")
    parser.add_argument("--seconds", type=float, default=3600, help="begin nothing after this long")
    options = parser.parse_args()
    began, workers = time.monotonic(), Workers(options.jobs)
    names, *_ = workers.threads.map(lambda _: workers.run(op_names), range(options.jobs))
    chosen = [index for index, name in enumerate(names) if re.search(options.only, name)]
    random.Random(options.seed).shuffle(chosen)

    counts, differences, done, lost = Counter(), 0, 0, 0

    def run(index):
        try:
            return workers.run(differences_of, index, options.device, options.samples, options.seed, options.dtypes)
        except Exception as error:
            return str(error.__cause__ or error)[-800:]

    for index, answer in workers.map(run, chosen, began + options.seconds):
        if isinstance(answer, str):
            print(f"LOST {names[index]}: {answer}", flush=True)
            lost += 1
            continue
        done, counts, differences = done + 1, counts + answer[0], differences + len(answer[1])
        for line in answer[1]:
            print(f"DIFFERS {names[index]}: {line:.500}", flush=True)

    for method in sorted({method for method, _ in counts}):
        print(f"{method:>12}: acted in {counts[method, True]} calls, and left {counts[method, False]} alone")
    acted = sum(count for (_, acted), count in counts.items() if acted)
    print(f"{done} of {len(chosen)} OpInfos on {options.device}, in {time.monotonic() - began:.0f} s")
    print(f"differences: {differences} of {acted} comparisons in which a method acted")
    sys.exit(differences > 0 or lost > 0)


if __name__ == "__main__":
    main()
