"""A SIMULATED fault: the 300th product of a process raises."""

import itertools
import warnings

import torch

warnings.simplefilter("ignore")
calls = itertools.count(1)
library, real = torch.library.Library("aten", "IMPL"), torch.library.get_kernel("aten::mm", "CPU")


def faulty(keys, a, b):
    if next(calls) == 300:
        raise RuntimeError("CUDA error: HIPBLAS_STATUS_INTERNAL_ERROR")
    return real.call_boxed(keys, a, b)


library.impl("mm", faulty, "CPU", with_keyset=True)
