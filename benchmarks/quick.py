"""What has to be quick without any probe: `--help`, a log of a million lines, and resuming a long scan.

Run as `python -m benchmarks.quick`.
"""

import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import msgspec

from benchmarks.measure import TOOL, measured
from hangbisect.codegen.kinds import script_of
from hangbisect.execution.script_runner import script_digest
from hangbisect.model.case import sequence
from hangbisect.model.outcome import Outcome
from hangbisect.ops.spec import ScriptContext
from hangbisect.readers.shape_list import MOST_CASES
from hangbisect.store.journal import Journal
from hangbisect.store.records import End, Start

CALL = (
    "./rocblas-bench -f gemm_ex --transposeA T --transposeB N -m {m} -n 8 -k 512 --alpha 1 --a_type f16_r "
    "--lda 512 --b_type f16_r --ldb 512 --beta 0 --c_type f16_r --ldc {m} --d_type f16_r --ldd {m} "
    "--compute_type f32_r --algo 0 --solution_index 0 --flags 0\n"
)


def help_seconds(*words):
    began = time.monotonic()
    subprocess.run([*TOOL, *words, "--help"], capture_output=True, check=True)
    return time.monotonic() - began


def long_scan(folder):
    """The journal of a scan whose cases have all passed, alone and together. One of them is run for real."""
    shapes = Path(folder, "shapes.txt")
    shapes.write_text("".join(f"{1 + n % 200}x{1 + n // 200}\n" for n in range(MOST_CASES)))
    run = Path(folder, "run")
    measured(*TOOL, "scan", shapes, "--device", "cpu", "--max-time", 0.01, "--out", run, folder=folder, code=125)
    with contextlib.closing(Journal(run)) as journal, open(journal.path, "ab") as file:
        machine, cases = journal.history.facts(0).machine, [entry.case for entry in journal.history.job.entries]
        context = ScriptContext("cpu", machine.torch)
        for number, case in enumerate([*cases[1:], sequence(cases)], journal.history.next_id):
            start = Start(number, 0, "case", None, case, script_digest(script_of(case, context)), 30, "", 0)
            file.write(msgspec.json.Encoder().encode_lines([start, End(number, Outcome("pass", seconds=0.01))]))
    return run


def main():
    for words in ((), ("linear",)):
        seconds = statistics.median(help_seconds(*words) for _ in range(15))
        print(f"hangbisect {' '.join([*words, '--help'])}: {seconds:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "rocblas.log")
        with log.open("w") as file:
            file.writelines(CALL.format(m=1 + n % 10_000) if n % 7 else f"step {n}\n" for n in range(1_000_000))
        read = measured(*TOOL, "scan", log, "--list", "--json", folder=folder)
        resumed = measured(*TOOL, "resume", long_scan(folder), "--max-time", 9999, folder=folder)
    cases = len(json.loads(read.out)["cases"])
    print(f"a log of 1,000,000 lines and {cases} cases: {read.seconds:.1f} s, {read.megabytes:.0f} MB")
    print(f"resuming a scan of {MOST_CASES} cases: {resumed.seconds:.0f} s, {resumed.megabytes:.0f} MB")


if __name__ == "__main__":
    main()
