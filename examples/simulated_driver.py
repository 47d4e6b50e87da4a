"""A SIMULATED faulty driver, to try hangbisect without a broken GPU. Nothing here is a real fault.

The kernel of a linear layer blocks for ever when its weight has over 2048 rows in fp16, unless HSA_ENABLE_SDMA=0.
"""

import functools
import os
import time
import warnings

import torch


def faulty_linear(product, *args, **kwargs):
    weight = args[-1].t()
    if weight.shape[0] > 2048 and weight.dtype == torch.float16 and os.environ.get("HSA_ENABLE_SDMA") != "0":
        time.sleep(86400)
    return product(*args, **kwargs, out=weight.new_empty(0))  # with `out` it is another kernel, torch's own


# Under the dispatcher, where a driver's kernels are. A layer runs addmm, or mm if it has no bias.
faulty_linear.kernels = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that torch's kernels are overridden
    for backend in ("CPU", "CUDA"):
        faulty_linear.kernels.impl("addmm", functools.partial(faulty_linear, torch.addmm), backend)
        faulty_linear.kernels.impl("mm", functools.partial(faulty_linear, torch.mm), backend)
