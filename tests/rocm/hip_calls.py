"""Calls of the real HIP runtime and rocBLAS, which fail as they would under torch.

usage: hip_calls.py copy ROWS | scale | multiply | products COUNT [DTYPE] | graph COUNT | copy_then_scale BYTES
"""

import ctypes
import sys
from ctypes import byref, c_float, c_size_t, c_void_p

ROW_BYTES = 2**16
HOST_TO_DEVICE = 1
AS_IT_IS, TRANSPOSED = 111, 112  # rocblas_operation
DTYPES = {"fp16": 150, "fp32": 151, "bf16": 168}  # rocblas_datatype
OUTPUTS, INPUTS = 384, 256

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


def copy_then_scale(size):
    """The copy is asynchronous, so the kernel waits for it behind a barrier."""
    size, pinned = int(size), c_void_p()
    library, handle, x, two = rocblas()
    assert library.rocblas_sscal(handle, 32, two, x, 1) == 0  # loads its code
    check(hip.hipHostMalloc(byref(pinned), c_size_t(size), 0))
    check(hip.hipMemcpyAsync(on_device(size), pinned, c_size_t(size), HOST_TO_DEVICE, None))
    assert library.rocblas_sscal(handle, 32, two, x, 1) == 0


def multiply():
    """Its kernels are in a file for each target."""
    library, handle, x, two = rocblas()
    assert library.rocblas_sgemm(handle, AS_IT_IS, AS_IT_IS, 32, 32, 32, two, x, 32, x, 32, two, x, 32) == 0


def linear_on(stream, dtype):
    """Return a function that launches the product which torch makes of a linear layer with so many tokens."""
    library, handle, _, _ = rocblas()
    assert library.rocblas_set_stream(handle, stream) == 0
    kind, one, zero = DTYPES[dtype], byref(c_float(1)), byref(c_float(0))
    weight, x, y = (on_device(2**24) for _ in range(3))
    operands = (weight, kind, INPUTS, x, kind, INPUTS, zero, y, kind, OUTPUTS, y, kind, OUTPUTS)

    def linear(tokens):
        sizes = (TRANSPOSED, AS_IT_IS, OUTPUTS, tokens, INPUTS)
        assert library.rocblas_gemm_ex(handle, *sizes, one, *operands, DTYPES["fp32"], 0, 0, 0) == 0

    return linear


def products(count, dtype="fp16"):
    """The first has 101 tokens, the second 102, and so on, so that each can be told from the others."""
    linear = linear_on(None, dtype)
    for number in range(1, int(count) + 1):
        linear(100 + number)


def graph(count):
    """The same products, captured and then launched as one graph."""
    stream, captured, ready = c_void_p(), c_void_p(), c_void_p()
    check(hip.hipStreamCreate(byref(stream)))
    linear = linear_on(stream, "fp16")
    check(hip.hipStreamBeginCapture(stream, 2))  # hipStreamCaptureModeRelaxed, since rocBLAS loads its code now
    for number in range(1, int(count) + 1):
        linear(100 + number)
    check(hip.hipStreamEndCapture(stream, byref(captured)))
    check(hip.hipGraphInstantiate(byref(ready), captured, None, None, c_size_t(0)))
    check(hip.hipGraphLaunch(ready, stream))


if __name__ == "__main__":
    calls = {call.__name__: call for call in (copy, scale, multiply, products, graph, copy_then_scale)}
    calls[sys.argv[1]](*sys.argv[2:])
    check(hip.hipDeviceSynchronize())
