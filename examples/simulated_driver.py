"""A SIMULATED faulty driver, to try hangbisect without a broken GPU. Nothing here is a real fault.

F.linear blocks for ever when its weight has over 2048 rows in fp16, unless HSA_ENABLE_SDMA=0.
"""

import os
import time

import torch

real_linear = torch.nn.functional.linear


def faulty_linear(x, weight, bias=None):
    if weight.shape[0] > 2048 and weight.dtype == torch.float16 and os.environ.get("HSA_ENABLE_SDMA") != "0":
        time.sleep(86400)
    return real_linear(x, weight, bias)


torch.nn.functional.linear = faulty_linear
