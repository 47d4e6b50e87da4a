"""torch's global settings: those that a replay takes over from a program, and those that are tried as cures."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from hangbisect.model.case import Change, SwitchValue
from hangbisect.model.machine import Backend

ByBackend = tuple[tuple[Backend, SwitchValue], ...]

_OFF_ON_A_GPU: ByBackend = (("rocm", False), ("cuda", False))


@dataclass(frozen=True)
class Switch:
    name: str
    read: str  # a Python expression, in which `chosen` has what the tracer saw being set
    write: str  # a Python statement, with {} for the value
    default: SwitchValue | None  # None where it depends on the machine
    bears_on: str = ""  # a pattern for the names of the ops that read it
    cures: ByBackend = ()  # to try on a case, and on a program
    slow_path: ByBackend = ()  # to try on a program alone, whose data may show what a case's does not


def _attribute(name: str, default: bool, bears_on: str, cures: ByBackend = (), slow_path: ByBackend = ()) -> Switch:
    path = f"torch.backends.{name}"
    return Switch(name, path, path + " = {}", default, bears_on, cures, slow_path)


def _attention_backend(name: str, slow_path: ByBackend = ()) -> Switch:
    module = "torch.backends.cuda"
    return Switch(
        f"{name}_sdp",
        f"{module}.{name}_sdp_enabled()",
        f"{module}.enable_{name}_sdp({{}})",
        True,
        "attention",
        slow_path=slow_path,
    )


_CUDNN_OPS = "conv|batch_norm|rnn|lstm|gru|ctc|grid_sampler"
_BLAS_OPS = "mm|mv|dot|matmul|linear|ffn|attention|einsum"

CATALOGUE = (
    Switch("threads", "torch.get_num_threads()", "torch.set_num_threads({})", None),
    Switch(
        "deterministic",
        "torch.are_deterministic_algorithms_enabled()",
        "torch.use_deterministic_algorithms({}, warn_only=True)",
        False,
    ),
    # On ROCm, cuDNN's switches are MIOpen's.
    _attribute("cudnn.enabled", True, _CUDNN_OPS, _OFF_ON_A_GPU),
    _attribute("cudnn.benchmark", False, _CUDNN_OPS),
    _attribute("cudnn.deterministic", False, _CUDNN_OPS),
    _attribute("cudnn.allow_tf32", True, _CUDNN_OPS, slow_path=_OFF_ON_A_GPU),
    _attribute("mkldnn.enabled", True, "conv", (("cpu", False),)),
    Switch(
        "matmul_precision",
        "torch.get_float32_matmul_precision()",
        "torch.set_float32_matmul_precision({})",
        "highest",
        _BLAS_OPS,
    ),
    # From torch 2.9, a program that sets TF32 in this way makes the older readers above raise.
    Switch(
        "matmul.fp32_precision",
        "torch.backends.cuda.matmul.fp32_precision",
        "torch.backends.cuda.matmul.fp32_precision = {}",
        None,
        _BLAS_OPS,
    ),
    Switch(
        "conv.fp32_precision",
        "torch.backends.cudnn.conv.fp32_precision",
        "torch.backends.cudnn.conv.fp32_precision = {}",
        None,
        "conv",
    ),
    _attribute("cuda.matmul.allow_fp16_reduced_precision_reduction", True, _BLAS_OPS, slow_path=_OFF_ON_A_GPU),
    _attribute("cuda.matmul.allow_bf16_reduced_precision_reduction", True, _BLAS_OPS, slow_path=_OFF_ON_A_GPU),
    _attribute("cuda.matmul.allow_fp16_accumulation", False, _BLAS_OPS),
    Switch(
        "blas",
        "chosen.get('blas')",
        "torch.backends.cuda.preferred_blas_library({})",
        None,
        _BLAS_OPS,
        slow_path=(("rocm", "cublas"),),  # which is rocBLAS there. Some torches ignore the flag for that
    ),
    _attention_backend("flash", (*_OFF_ON_A_GPU, ("cpu", False))),
    _attention_backend("mem_efficient", _OFF_ON_A_GPU),
    _attention_backend("math"),
    _attention_backend("cudnn", (("cuda", False),)),
)

# Programs change these around single calls, so the tracer reads them at every call, and the rest at a new case.
TOGGLED = {"cudnn.enabled", "mkldnn.enabled", "matmul_precision", "flash_sdp", "mem_efficient_sdp", "math_sdp"}
BY_NAME = {switch.name: switch for switch in CATALOGUE}


def statements(switches: Mapping[str, SwitchValue]) -> list[str]:
    """Return the lines of Python that set them, once torch is imported."""
    return [BY_NAME[name].write.format(ascii(value)) for name, value in switches.items()]


def remedies(backend: Backend, op_name: str) -> list[Change]:
    """Return the settings worth trying as a cure for this op."""
    return [
        Change({}, {}, {switch.name: value})
        for switch in CATALOGUE
        for cured_on, value in switch.cures
        if cured_on == backend and re.search(switch.bears_on, op_name)
    ]


def fast_paths_off(backend: Backend, op_name: str) -> list[Change]:
    """Return the settings that each turn off a fast path which this op of a program may take."""
    return [
        Change({}, {}, {switch.name: value})
        for switch in CATALOGUE
        for tried_on, value in (*switch.cures, *switch.slow_path)
        if tried_on == backend and re.search(switch.bears_on, op_name)
    ]
