"""What the messages of GPU runtimes, their libraries and torch mean."""

import re

GPU_HANG = re.compile(r"^.*(?:GPU Hang|the launch timed out).*$", re.MULTILINE)
NO_CODE = re.compile(
    r"^.*(?:rocBLAS error: Cannot read|invalid device function|no kernel image is available"
    r"|hipErrorNoBinaryForGpu).*$",
    re.MULTILINE,
)
OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|^MemoryError|bad_alloc|_STATUS_ALLOC_FAILED"
    r"|hipErrorOutOfMemory",
    re.IGNORECASE,
)
UNSUPPORTED = re.compile(
    r"not implemented for|^NotImplementedError|No available kernel|No viable backend|_STATUS_NOT_SUPPORTED"
    r"|module 'torch[\w.]*' has no attribute|No module named 'torch|unable to find an engine"
)
_FROM_THE_GPU = re.compile(
    r"(?:CUDA|HIP|cuDNN|MIOpen)\w* ?(?:error|status)|_STATUS_|AcceleratorError", re.IGNORECASE
)


def a_flag_may_cure(message: str) -> bool:
    """Whether it is a GPU library's "not supported", which another library or an override may get past."""
    return bool(NO_CODE.search(message)) or "_STATUS_NOT_SUPPORTED" in message


def is_gpu_error(message: str) -> bool:
    """Whether the GPU's software raised it, for another reason than a lack of memory."""
    return bool(_FROM_THE_GPU.search(message)) and not OUT_OF_MEMORY.search(message)
