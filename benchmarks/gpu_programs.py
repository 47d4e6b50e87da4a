"""On a GPU: what `trace`, `trace --check` and an idle workaround cost two programs, and a scan of one's cases.

Run as `python -m benchmarks.gpu_programs`, with transformers and torchvision. The programs start side by side, and
then take turns, so that each is timed with the others idle.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import TOOL, measured
from hangbisect import Machine
from hangbisect.codegen.workaround_file import workaround_text
from hangbisect.model.case import Change, Harm, Hook, Patch
from hangbisect.model.workaround import Workaround

MODELS = Path(__file__).with_name("models.py")
ROUNDS = 5


def ways(folder, model):
    trace = (*TOOL, "trace", "--timeout", "600")
    found = {
        "plain": (sys.executable,),
        "a bare wait": (sys.executable, MODELS.with_name("bare_wait.py")),
        "trace": (*trace, "--out", f"{folder}/{model}", "--", sys.executable),
        "trace --check": (*trace, "--check", "--out", f"{folder}/{model}-check", "--", sys.executable),
    }
    if model == "gpt2":  # which has no convolution
        on_cpu = Patch("cpu", "on the CPU", Harm.CPU, (Hook(("convolution",), "on_cpu"),))
        idle = Workaround("a convolution", Change({}, {}, patches=(on_cpu,)))
        Path(folder, "workaround.py").write_text(workaround_text([idle], Machine()))
        found["a workaround"] = (sys.executable, f"{folder}/workaround.py", "--", sys.executable)
    return found


def take_a_turn(program):
    print(file=program.stdin, flush=True)
    return float(program.stdout.readline())


def main():
    with tempfile.TemporaryDirectory() as folder:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        programs = {
            (model, way): subprocess.Popen([*prefix, MODELS, model], **pipes)
            for model in ("gpt2", "resnet")
            for way, prefix in ways(folder, model).items()
        }
        warm_up = {key: float(program.stdout.readline()) for key, program in programs.items()}
        rounds = [{key: take_a_turn(program) for key, program in programs.items()} for _ in range(ROUNDS)]
        seconds = {key: statistics.median(times[key] for times in rounds) for key in programs}
        for (model, way), took in seconds.items():
            ratio = took / seconds[model, "plain"]
            print(f"{model}, {way}: {took:.3f} s, {ratio:.2f} times; warm-up {warm_up[model, way]:.0f} s")
        for program in programs.values():
            program.stdin.close()
        print("exit codes", [program.wait() for program in programs.values()])
        options = ("--reuse-process", "--json", "--out", f"{folder}/scan")
        scan = measured(*TOOL, "scan", f"{folder}/resnet/shapes.toml", *options, folder=folder)
        result = json.loads(scan.out)
        passed = sum(case["verdict"] == "pass" for case in result["cases"])
        print(f"scan: {passed} of {len(result['cases'])} pass, {scan.seconds:.1f} s, on {result['machine']['gpu']}")


if __name__ == "__main__":
    main()
