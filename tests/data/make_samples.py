"""Make the samples of a release with that release: `python make_samples.py CHECKOUT 0.3.0 [NAME...]`.

They land in `release-VERSION` beside this file, with the paths and names of this machine replaced. Every fault is
SIMULATED. The samples of a release are made once, and never edited.
"""

import gzip
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = Path(__file__).absolute().parent / "program"
FOLDER = "/srv/sample/work"  # stands for the working folder, and is as long as its name
BOOT = "00000000-0000-0000-0000-000000000001"
QUICK = "--device cpu --hang-cost 1 --keep OMP_NUM_THREADS --keep ATEN_CPU_CAPABILITY --keep ONEDNN_MAX_CPU_ISA"
RUNS = {
    "fix": "fix --setup mm_error.py QUICK --out out -- python3 app.py",
    "fix-stopped": "fix --setup mm_error.py --max-hangs 1 QUICK --out out -- python3 app.py",
    "fix-killed": "fix --setup mm_error.py QUICK --out out -- python3 app.py",
    "case": "matmul 40x1x1 --dtype fp32 --setup mm_error.py QUICK --out out",
    "case-stopped": "matmul 40x1x1 --dtype fp32 --setup mm_error.py --max-hangs 2 QUICK --out out",
    "scan": "scan shapes.toml --setup mm_error.py --max-hangs 2 QUICK --out out",
    "versions": "versions --launcher 'env LIMIT=99' --launcher 'env LIMIT=5' --out out"
    " -- run --dim n=9 --max-hangs 2 QUICK -- sh -c 'test {n} -lt $LIMIT'",
    "soak": "matmul 40x1x1 --dtype fp32 --setup mm_late.py --soak 20 --max-hangs 2 QUICK --out out",
    "watch": "watch --kill --timeout 2 --out out -- python3 -c 'import threading as t; l = t.Lock(); l.acquire(); l.acquire()'",
    "trace-check": "trace --check --setup mm_wrong.py --max-hangs 2 QUICK --out out -- python3 app.py",
}


def run(checkout, name, work):
    command = f"exec python3 -m hangbisect {RUNS[name].replace('QUICK', QUICK)}"
    env = {"PYTHONPATH": checkout, "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    if name == "fix-killed":
        (work / "wait-at-the-end").touch()
    with subprocess.Popen(command, shell=True, cwd=work, env=env, stdin=subprocess.DEVNULL) as tool:
        while tool.poll() is None:
            if (work / "waiting").exists():
                tool.kill()
            time.sleep(0.1)


def without_this_machine(text, checkout, work):
    for own, neutral in {
        str(work): FOLDER,
        checkout: "/opt/hangbisect",
        str(Path(sys.executable).with_name("python3")): "python3",
        sys.prefix: "/opt/venv",
        sys.base_prefix: "/usr",
        platform.release(): "6.8.0",
        Path("/proc/sys/kernel/random/boot_id").read_text().strip(): BOOT,
    }.items():
        text = text.replace(own, neutral)
    text = re.sub(r"/tmp/hangbisect-\w+", "/opt", text)  # where the tracer was unpacked
    return re.sub(rf"\b{re.escape(platform.node())}\b", "host", text)


def keep(checkout, work, sample):
    shutil.copytree(work / "out", sample, ignore=shutil.ignore_patterns("*.startup"))
    for path in [path for path in sample.rglob("*") if path.is_file()]:
        data = path.read_bytes()
        if b"\0" in data:  # a ring of ops, which is mostly zeros
            assert len(str(work)) == len(FOLDER)
            data = data.replace(os.fsencode(work), FOLDER.encode())
            path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(data, mtime=0))
            path.unlink()
        else:
            path.write_text(without_this_machine(data.decode(), checkout, work))


def main(checkout, version, *names):
    for name in names or RUNS:
        with tempfile.TemporaryDirectory(dir="/tmp") as work:
            shutil.copytree(PROGRAM, work, dirs_exist_ok=True)
            run(checkout, name, Path(work))
            keep(checkout, Path(work), PROGRAM.parent / f"release-{version}" / name)


if __name__ == "__main__":
    main(*sys.argv[1:])
