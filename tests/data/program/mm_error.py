"""A SIMULATED fault: a product of more than 32 rows raises."""

import warnings

import torch

warnings.simplefilter("ignore")
library, real = torch.library.Library("aten", "IMPL"), torch.library.get_kernel("aten::mm", "CPU")


def faulty(keys, a, b):
    if len(a) > 32:
        raise RuntimeError("CUDA error: HIPBLAS_STATUS_INTERNAL_ERROR")
    return real.call_boxed(keys, a, b)


library.impl("mm", faulty, "CPU", with_keyset=True)
