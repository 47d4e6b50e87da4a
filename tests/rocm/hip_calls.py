"""Calls of the real HIP runtime and rocBLAS, which fail as they would under torch.

usage: hip_calls.py copy ROWS | scale | multiply
"""

import ctypes
import sys
from ctypes import byref, c_float, c_size_t, c_void_p

ROW_BYTES = 2**16
HOST_TO_DEVICE = 1
AS_IT_IS = 111  # rocblas_operation_none

hip = ctypes.CDLL("libamdhip64.so.7")
hip.hipGetErrorString.restype = ctypes.c_char_p


def check(status):
    if status:
        raise RuntimeError(f"HIP error: {hip.hipGetErrorString(status).decode()}")


def on_device(size):
    pointer = c_void_p()
    check(hip.hipMalloc(byref(pointer), c_size_t(size)))
    return pointer


def copy(rows):
    """From pinned memory with gaps between its rows, which takes the DMA engine."""
    rows, pinned = int(rows), c_void_p()
    width, pitch = c_size_t(ROW_BYTES), c_size_t(2 * ROW_BYTES)
    check(hip.hipHostMalloc(byref(pinned), c_size_t(rows * pitch.value), 0))
    check(hip.hipMemcpy2D(on_device(rows * ROW_BYTES), width, pinned, pitch, width, c_size_t(rows), HOST_TO_DEVICE))


def rocblas():
    library, handle = ctypes.CDLL("librocblas.so.5"), c_void_p()
    assert library.rocblas_create_handle(byref(handle)) == 0
    return library, handle, on_device(ROW_BYTES), byref(c_float(2))


def scale():
    """Its kernel is in the library itself."""
    library, handle, x, two = rocblas()
    assert library.rocblas_sscal(handle, 32, two, x, 1) == 0


def multiply():
    """Its kernels are in a file for each target."""
    library, handle, x, two = rocblas()
    assert library.rocblas_sgemm(handle, AS_IT_IS, AS_IT_IS, 32, 32, 32, two, x, 32, x, 32, two, x, 32) == 0


if __name__ == "__main__":
    {"copy": copy, "scale": scale, "multiply": multiply}[sys.argv[1]](*sys.argv[2:])
    check(hip.hipDeviceSynchronize())
