"""torch's global settings: those that a replay copies from a program, and those that are tried as cures."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from hangbisect.model.case import Change, SwitchValue
from hangbisect.model.machine import Backend

ByBackend = tuple[tuple[Backend, SwitchValue], ...]

_OFF_ON_A_GPU: ByBackend = (("rocm", False), ("cuda", False))
_OFF_ANYWHERE: ByBackend = (*_OFF_ON_A_GPU, ("cpu", False))


@dataclass(frozen=True)
class Switch:
    name: str
    read: str  # a Python expression, in which `chosen` has what the tracer saw being set
    write: str  # a Python statement, with {} for the value
    default: SwitchValue | None  # None where it depends on the machine
    bears_on: str  # a pattern for the names of the ops that read it
    # Each function of torch through which a program can set it, with any arguments that select it.
    setters: tuple[str, ...]
    cures: ByBackend = ()  # values to try on a case, and on a program
    slow_path: ByBackend = ()  # values to try only on a program, whose data may show a fault that a case's does not
    dtype: str | None = None  # the only dtype that it affects, if there is just one
    neutral: SwitchValue | None = None  # the value that undoes a program's choice, if the default is not known
    # A description of each value, worded to follow "with".
    meanings: Mapping[SwitchValue, str] = field(default_factory=dict)


def _attribute(name: str, default: bool, bears_on: str, *setters: str, **more: Any) -> Switch:
    path = f"torch.backends.{name}"
    return Switch(name, path, path + " = {}", default, bears_on, setters, **more)


def _attention_backend(name: str, title: str, slow_path: ByBackend = ()) -> Switch:
    module = "torch.backends.cuda"
    read, write = f"{module}.{name}_sdp_enabled()", f"{module}.enable_{name}_sdp({{}})"
    meanings: dict[SwitchValue, str] = {
        False: f"another attention backend in place of {title}",
        True: f"attention's {name} backend allowed",
    }
    # No setters: the attention backends are fixed as a set, so that one is always left on.
    return Switch(f"{name}_sdp", read, write, True, "attention", (), slow_path=slow_path, meanings=meanings)


def _library(name: str, bears_on: str, **more: Any) -> Switch:
    write = f"torch.backends.cuda.preferred_{name}_library({{}})"
    return Switch(name, f"chosen.get('{name}')", write, None, bears_on, (f"_set_{name}_preferred_backend",), **more)


def _reduced_sums(short_name: str, dtype: str) -> Switch:
    name = f"allow_{short_name}_reduced_precision_reduction"
    return _attribute(
        f"cuda.matmul.{name}",
        True,
        _BLAS_OPS,
        f"_set_cublas_{name}",
        slow_path=_OFF_ON_A_GPU,
        dtype=dtype,
        meanings={False: f"{short_name} products added up in fp32"},
    )


_CUDNN_OPS = "conv|batch_norm|rnn|lstm|gru|ctc|grid_sampler"
_BLAS_OPS = "mm|mv|dot|matmul|linear|ffn|attention|einsum"
_MATMUL_TF32 = ("_set_float32_matmul_precision", "_set_cublas_allow_tf32", "_set_fp32_precision_setter cuda matmul")
_CONV_TF32 = ("_set_cudnn_allow_tf32", "_set_fp32_precision_setter cuda conv")
_NO_TF32_IN_PRODUCTS, _NO_TF32_IN_CONVOLUTIONS = "fp32 products in full precision", "no TF32 in convolutions"

CATALOGUE = (
    Switch("threads", "torch.get_num_threads()", "torch.set_num_threads({})", None, "", ("set_num_threads",)),
    Switch(
        "deterministic",
        "torch.are_deterministic_algorithms_enabled()",
        "torch.use_deterministic_algorithms({}, warn_only=True)",
        False,
        "",
        ("_set_deterministic_algorithms",),
        meanings={False: "torch's usual kernels in place of the deterministic ones"},
    ),
    # On ROCm, cuDNN's switches are MIOpen's.
    _attribute(
        "cudnn.enabled",
        True,
        _CUDNN_OPS,
        "_set_cudnn_enabled",
        cures=_OFF_ON_A_GPU,
        meanings={False: "torch's own kernels in place of cuDNN's or MIOpen's"},
    ),
    _attribute(
        "cudnn.benchmark",
        False,
        _CUDNN_OPS,
        "_set_cudnn_benchmark",
        meanings={False: "no search for the fastest convolution"},
    ),
    _attribute("cudnn.deterministic", False, _CUDNN_OPS, "_set_cudnn_deterministic"),
    _attribute(
        "cudnn.allow_tf32",
        True,
        "conv|rnn|lstm|gru",
        *_CONV_TF32,
        slow_path=_OFF_ON_A_GPU,
        dtype="float32",
        meanings={False: _NO_TF32_IN_CONVOLUTIONS},
    ),
    _attribute("miopen.immediate", False, "conv", "_set_miopen_immediate"),
    _attribute(
        "mkldnn.enabled",
        True,
        "conv|mkldnn",
        "_set_mkldnn_enabled",
        cures=(("cpu", False),),
        meanings={False: "torch's own kernels in place of oneDNN's"},
    ),
    Switch(
        "matmul_precision",
        "torch.get_float32_matmul_precision()",
        "torch.set_float32_matmul_precision({})",
        "highest",
        _BLAS_OPS,
        _MATMUL_TF32,
        dtype="float32",
        meanings={"highest": _NO_TF32_IN_PRODUCTS},
    ),
    # From torch 2.9, a program that sets TF32 in this way makes the older readers above raise.
    Switch(
        "matmul.fp32_precision",
        "torch.backends.cuda.matmul.fp32_precision",
        "torch.backends.cuda.matmul.fp32_precision = {}",
        None,
        _BLAS_OPS,
        _MATMUL_TF32,
        dtype="float32",
        neutral="ieee",
        meanings={"ieee": _NO_TF32_IN_PRODUCTS},
    ),
    Switch(
        "conv.fp32_precision",
        "torch.backends.cudnn.conv.fp32_precision",
        "torch.backends.cudnn.conv.fp32_precision = {}",
        None,
        "conv",
        _CONV_TF32,
    ),
    _reduced_sums("fp16", "float16"),
    _reduced_sums("bf16", "bfloat16"),
    _attribute(
        "cuda.matmul.allow_fp16_accumulation",
        False,
        _BLAS_OPS,
        "_set_cublas_allow_fp16_accumulation",
        dtype="float16",
        meanings={False: "no accumulation in fp16"},
    ),
    _library(
        "blas",
        _BLAS_OPS,
        # On ROCm, `cublas` is rocBLAS. Some torches ignore the flag for that.
        slow_path=(("rocm", "cublas"), ("cuda", "cublaslt")),
        neutral="cublas",
        meanings={"cublas": "cuBLAS or rocBLAS for products", "cublaslt": "cuBLASLt or hipBLASLt for products"},
    ),
    _library("linalg", "linalg|cholesky|lu_solve|triangular_solve", neutral="default"),
    _library("rocm_fa", "attention", neutral="aotriton"),
    _attention_backend("flash", "flash", _OFF_ANYWHERE),
    _attention_backend("mem_efficient", "the efficient one", _OFF_ON_A_GPU),
    _attention_backend("math", "math"),
    _attention_backend("cudnn", "cuDNN's", (("cuda", False),)),
    Switch(
        "math_sdp_reduction",
        "torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()",
        "torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp({})",
        False,
        "attention",
        ("_set_math_sdp_allow_fp16_bf16_reduction",),
        meanings={False: "attention's math backend in fp32"},
    ),
    Switch(
        "mha_fastpath",
        "torch.backends.mha.get_fastpath_enabled()",
        "torch.backends.mha.set_fastpath_enabled({})",
        True,
        "transformer_encoder_layer|native_multi_head_attention|nested_tensor_from_mask",
        ("set_fastpath_enabled",),
        slow_path=_OFF_ANYWHERE,
        meanings={False: "no fast path in TransformerEncoder and MultiheadAttention, so padding is not set to 0"},
    ),
)

# Programs change these around single calls, so the tracer reads them at every call. It reads the others only for a
# call of a new case.
TOGGLED = {"cudnn.enabled", "mkldnn.enabled", "matmul_precision", "flash_sdp", "mem_efficient_sdp", "math_sdp"}
BY_NAME = {switch.name: switch for switch in CATALOGUE}


def statements(switches: Mapping[str, SwitchValue]) -> list[str]:
    """Return the lines of Python that set these switches, once torch is imported."""
    return [BY_NAME[name].write.format(ascii(value)) for name, value in switches.items()]


def usual_value(name: str) -> SwitchValue | None:
    """Return the value that undoes a program's choice, or None if that is not known."""
    switch = BY_NAME[name]
    return switch.neutral if switch.default is None else switch.default


def described(name: str, value: SwitchValue | None) -> str:
    """Describe a switch's value in words that can follow "with". None stands for its usual value."""
    value = usual_value(name) if value is None else value
    if value is None:
        return f"{name} unset"
    meaning = BY_NAME[name].meanings.get(value)
    return f"{meaning} ({name}={value})" if meaning else f"{name}={value}"


def remedies(backend: Backend, op_name: str) -> list[Change]:
    """Return the settings worth trying as a cure for this op."""
    return [
        Change({}, {}, {switch.name: value})
        for switch in CATALOGUE
        for cured_on, value in switch.cures
        if cured_on == backend and re.search(switch.bears_on, op_name)
    ]


def other_paths(
    backend: Backend, op_name: str, dtypes: Collection[str], changed: Mapping[str, SwitchValue]
) -> list[Change]:
    """Return the settings that each turn off a fast path of this op, or undo one that the program has `changed`.

    `dtypes` are those of the op's tensors, if they are known.
    """
    found = []
    for switch in CATALOGUE:
        if re.search(switch.bears_on, op_name) and (not switch.dtype or not dtypes or switch.dtype in dtypes):
            values = [value for tried_on, value in (*switch.cures, *switch.slow_path) if tried_on == backend]
            undoing = [usual_value(switch.name)] if switch.name in changed else []
            new = [value for value in (*undoing, *values) if value not in (None, changed.get(switch.name))]
            found += [Change({}, {}, {switch.name: value}) for value in new[:1]]
    return found
