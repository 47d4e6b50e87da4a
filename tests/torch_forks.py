"""Running many scripts that need torch for the price of one import: each in a fork of one process."""

import atexit
import functools
import inspect
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from harness import ROOT, Ran

HOST = """
import json, os, runpy, signal, sys, traceback
import torch, torch._dynamo  # any dispatch mode imports the second
torch.set_num_threads(1)
for line in sys.stdin:
    script, seconds = json.loads(line)
    if os.fork() == 0:
        os.dup2(os.open(script + ".out", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
        os.dup2(os.open(script + ".err", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        code = 0
        try:
            runpy.run_path(script)
        except BaseException:
            traceback.print_exc()
            code = 1
        sys.stdout.flush()
        os._exit(code)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""

# SIMULATED: `corrupt(result, args)` runs after the real CPU kernel of an op, in every dtype.
PLANT = """
import warnings, torch
warnings.simplefilter("ignore")
library = torch.library.Library("aten", "IMPL")
def plant(op, corrupt):
    real = torch.library.get_kernel("aten::" + op, "CPU")
    def faulty(keys, *args, **named):
        result = real.call_boxed(keys, *args, **named)
        corrupt(result, args)
        return result
    library.impl(op, faulty, "CPU", with_keyset=True)
"""


@functools.cache
def host():
    pipe, env = subprocess.PIPE, os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen([sys.executable, "-c", HOST], stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=env)
    atexit.register(process.communicate)
    return process


def run_forked(text, seconds=120):
    """As script.py in the current folder. SIGALRM ends it after so many seconds."""
    script = Path("script.py").absolute()
    script.write_text(text)
    print(json.dumps([str(script), seconds]), file=host().stdin, flush=True)
    code = int(host().stdout.readline())
    return Ran(code, Path(f"{script}.out").read_text(), Path(f"{script}.err").read_text())


def in_torch(prelude):
    """Makes a test of a function whose body runs in a fork, after `prelude`."""

    def decorate(function):
        body = textwrap.dedent(inspect.getsource(function).split(":\n", 1)[1])

        def test():
            ran = run_forked(PLANT + prelude + body)
            assert ran.code == 0, ran.out + ran.err

        return test

    return decorate
