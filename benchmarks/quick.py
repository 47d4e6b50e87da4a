"""What has to be quick without any probe: `--help`, and reading a log of a million lines.

Run as `python -m benchmarks.quick`.
"""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.measure import TOOL, measured

CALL = (
    "./rocblas-bench -f gemm_ex --transposeA T --transposeB N -m {m} -n 8 -k 512 --alpha 1 --a_type f16_r "
    "--lda 512 --b_type f16_r --ldb 512 --beta 0 --c_type f16_r --ldc {m} --d_type f16_r --ldd {m} "
    "--compute_type f32_r --algo 0 --solution_index 0 --flags 0\n"
)


def help_seconds(*words):
    began = time.monotonic()
    subprocess.run([*TOOL, *words, "--help"], capture_output=True, check=True)
    return time.monotonic() - began


def main():
    for words in ((), ("linear",)):
        seconds = statistics.median(help_seconds(*words) for _ in range(15))
        print(f"hangbisect {' '.join([*words, '--help'])}: {seconds:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "rocblas.log")
        with log.open("w") as file:
            file.writelines(CALL.format(m=1 + n % 10_000) if n % 7 else f"step {n}\n" for n in range(1_000_000))
        read = measured(*TOOL, "scan", log, "--list", "--json", folder=folder)
    cases = len(json.loads(read.out)["cases"])
    print(f"a log of 1,000,000 lines and {cases} cases: {read.seconds:.1f} s, {read.megabytes:.0f} MB")


if __name__ == "__main__":
    main()
