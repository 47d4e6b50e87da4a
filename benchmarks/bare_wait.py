"""The floor under any tracer: `python bare_wait.py PROGRAM.py ...` only waits for the GPU after each op."""

import runpy
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Waiting(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        torch.cuda.synchronize()
        return result


if __name__ == "__main__":
    sys.argv.pop(0)
    with Waiting():
        runpy.run_path(sys.argv[0], run_name="__main__")
