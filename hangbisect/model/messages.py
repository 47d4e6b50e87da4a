"""Patterns that classify the error messages of GPU runtimes, libraries, drivers and torch."""

import re

FATAL_ERROR = "Fatal Python error: "  # how faulthandler begins its report of a crash
# On Windows faulthandler uses another heading. With a bare code after it, the exception was handled and is no
# crash.
_FATAL_ON_WINDOWS = re.compile(r"Windows fatal exception: (?!code 0x)")
_HANDLED_ON_WINDOWS = re.compile(
    r"Windows fatal exception: code 0x.*\n(?:(?:Current thread|Thread|  File) .*\n|\n)*"
)

# How `--check` ends its message about a NaN or an infinity that is the op's true result.
IN_THE_REFERENCE_TOO = "as the reference does"

GPU_HANG = re.compile(r"GPU Hang|the launch timed out")
# HIP raises this after a reset. CUDA raises it for a bad kernel too.
LAUNCH_FAILURE = re.compile(r"unspecified launch failure|ErrorLaunchFailure")
GPU_FAULT = re.compile(
    r"[Mm]emory access fault|Memory Fault Error|HSA_STATUS_ERROR_MEMORY_(?:FAULT|APERTURE_VIOLATION)"
    r"|illegal memory access|ErrorIllegalAddress|(?:error|\]): misaligned address"
)
# The runtime's message about what a kernel did. Any exception that follows says only that the launch failed.
QUEUE_ERROR = re.compile(r"[Aa]borting with error ?: HSA_STATUS_ERROR")
CORE_DUMP = re.compile(r"GPU core ?dump")
# A reset in the kernel's log. For NVIDIA, the Xid codes are timeouts and a card that has fallen off the bus.
GPU_RESET = re.compile(
    r"GPU reset begin|ring \S+ timeout(?!, but soft recovered)|Starting \S+ ring reset|device wedged"
    r"|device lost from bus|Xid \([^)]*\): (?:8|79|109|119),|^Windows reset the GPU",
    re.IGNORECASE,
)

NO_CODE = re.compile(
    r"rocBLAS error: (?:Cannot read|Could not load)|invalid device function|no kernel image is available"
    r"|device kernel image is invalid|No compatible code objects found|Unable to find code object"
    r"|(?:hip|cuda)Error(?:NoBinaryForGpu|InvalidDeviceFunction|InvalidImage|NoKernelImageForDevice)"
    r"|HSA_STATUS_ERROR_INVALID_CODE_OBJECT\b|_STATUS_ARCH_MISMATCH|has no code for gfx"
)
# hipBLASLt prints this and continues, and its caller can often fall back on another library.
NO_HIPBLASLT_CODE = re.compile(r"rocblaslt error: (?:Cannot read|Could not load)")
_NOT_SUPPORTED = re.compile(
    r"_STATUS_NOT_SUPPORTED|miopenStatus(?:NotImplemented|UnsupportedOp)|rocblas_status_not_implemented"
    r"|hipBLASLt on an? unsupported architecture|No suitable algorithm was found|unable to find an engine"
)
UNSUPPORTED = re.compile(
    r"not implemented for|^NotImplementedError|No available kernel|No viable backend"
    rf"|module 'torch[\w.]*' has no attribute|No module named 'torch|{_NOT_SUPPORTED.pattern}"
)
NO_INPUT = re.compile(r"EOFError: EOF when reading a line")
OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|^MemoryError|bad_alloc|_STATUS_ALLOC_FAILED"
    r"|hipErrorOutOfMemory|miopenStatusAllocFailed|rocblas_status_memory_error"
    # With 1000 MB free or more, it is something else that has run out.
    r"|HSA_STATUS_ERROR_OUT_OF_RESOURCES(?!.*Free mem ?: \d{4,} MB)",
    re.IGNORECASE,
)

_NAMES_THE_GPU = re.compile(
    r"\b(?i:(?:cuda|hip|cudnn|miopen|[nr]ccl|(?:cu|hip|roc)(?:blas(?:lt)?|fft|solver|sparse|rand))"
    r"(?: driver| runtime)?[ _]?(?:error|status|failure))"
    r"|\b(?:CU|HIP|HSA|ROC|MIOPEN)[A-Z]*_STATUS_|\bnccl[A-Z]\w+Error|AcceleratorError|device-side assert"
    r"|Triton Error \[|out of resource: (?:shared memory|threads|tensor memory)|HW Exception by GPU"
)
# Errors from torch's checks of a call's shapes, dtypes and devices, in which no kernel is involved.
WRONG_CALL = re.compile(
    r"shapes cannot be multiplied|must match the (?:existing )?size|Sizes of tensors must match"
    r"|[Ee]xpected size for|is invalid for input of size|expected input\S* .*to have \d+ channels"
    r"|Given normalized_shape=|Dimension out of range|have the same dtype|dtypes match|[Ee]xpected scalar type"
    r"|type \(\S+\) should be the same|to be on the same device|mixed dtype|to have same dtype"
    r"|inconsistent tensor size|size mismatch, got|view size is not compatible|selected index k out of range"
    r"|to have one of the following scalar types|expected target dtype"
    r"|Kernel size can't be greater|could not infer output dtype"
)
FROM_THE_COMPILER = re.compile(r"InductorError|BackendCompilerFailed|InternalTorchDynamoError")
# The exceptions of a typo, a missing package and a missing file, at the start of a message or of a quoted one.
_MISTAKE = re.compile(
    r"(?:^|died: )(?:(?:Name|UnboundLocal|Attribute|Type|Key|Syntax|Indentation|Tab|Import|ModuleNotFound"
    r"|FileNotFound|IsADirectory|NotADirectory|Permission|Index|ZeroDivision)Error\b"
    r"|\S+: (?:can't open file|No module named))|values to unpack|Expected input batch_size"
    # Autograd's checks of how it is used.
    r"|modified by an inplace operation|used in an in-place operation|through the graph a second time"
    r"|does not have a grad_fn|implicitly created only for scalar outputs"
    # The program has asked for this refusal.
    r"|does not have a deterministic implementation"
)
# How a kernel's failed check of its inputs shows. ROCm's builds of torch abort the queue, and print no assertion.
_FAILED_ASSERTION = re.compile(r"device-side assert|HSA_STATUS_ERROR_EXCEPTION")
_FAILED_KERNEL_CHECK = re.compile(rf"{_FAILED_ASSERTION.pattern}|{LAUNCH_FAILURE.pattern}")
_TAKES_INDICES = re.compile(
    r"aten\._?(?:unsafe_)?(?:index|embedding|gather|scatter|take|put|nll_loss|multi(?:label)?_margin_loss"
    r"|max_unpool|one_hot)"
)
_FROM_THE_GPU = (_NAMES_THE_GPU, GPU_HANG, LAUNCH_FAILURE, GPU_FAULT, NO_CODE, _NOT_SUPPORTED)


def with_one_crash_heading(output: str) -> str:
    """Return the output with faulthandler's Windows headings changed to Linux's, and handled errors removed."""
    return _HANDLED_ON_WINDOWS.sub("", _FATAL_ON_WINDOWS.sub(FATAL_ERROR, output))


def a_flag_may_cure(message: str) -> bool:
    """Return whether the message is a GPU library's "not supported", which a flag may get past."""
    return any(pattern.search(message) for pattern in (NO_CODE, NO_HIPBLASLT_CODE, _NOT_SUPPORTED))


def is_gpu_error(message: str) -> bool:
    """Return whether the message is an error from the GPU's software, other than running out of memory."""
    return any(pattern.search(message) for pattern in _FROM_THE_GPU) and not OUT_OF_MEMORY.search(message)


def is_gpu_reset(message: str) -> bool:
    """Whether the runtime says that the GPU hung. After a reset, HIP raises a launch failure."""
    is_hip = re.search(r"\bHIP\b|hipError", message)
    return bool(GPU_HANG.search(message) or (is_hip and LAUNCH_FAILURE.search(message)))


def is_programs_error(message: str) -> bool:
    """Return whether the message names an exception that GPU software never raises, such as ValueError."""
    return bool(re.match(r"(?!Runtime|Assertion)\w+Error\b", message)) and not is_gpu_error(message)


def is_programs_mistake(message: str) -> bool:
    """Return whether the message reports a typo, an import error, a missing file, or tensors that do not match."""
    return bool(_MISTAKE.search(message) or WRONG_CALL.search(message)) and not is_gpu_error(message)


def may_be_a_check_of_inputs(message: str) -> bool:
    """Whether an op's error may be torch's refusal of its inputs, such as a probability above 1."""
    is_torchs_lack = UNSUPPORTED.search(message) or "INTERNAL ASSERT" in message
    return bool(_FAILED_ASSERTION.search(message)) or not (is_gpu_error(message) or is_torchs_lack)


def may_be_a_bad_index(op: str, message: str) -> bool:
    """Whether this op takes indices, and failed as a GPU does when one of them is out of range."""
    return bool(_TAKES_INDICES.match(op) and _FAILED_KERNEL_CHECK.search(message))
