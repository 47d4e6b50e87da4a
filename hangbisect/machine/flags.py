"""The catalogue: every flag that is recorded, inherited from the shell, or may be set by a shape list."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from hangbisect.case import Change
from hangbisect.machine import gfx
from hangbisect.machine.facts import Backend, Machine

SELECTORS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")

_ROCM: tuple[Backend, ...] = ("rocm",)
_CUDA: tuple[Backend, ...] = ("cuda",)
_GPU: tuple[Backend, ...] = ("rocm", "cuda")
_CPU: tuple[Backend, ...] = ("cpu",)


@dataclass(frozen=True)
class Flag:
    name: str
    backends: tuple[Backend, ...]
    # Values that differ from the default. With none, the flag is only ever tried unset.
    cures: tuple[str, ...] = ()
    # It makes streams take turns, so code in which one stream waits for another deadlocks under it.
    serialises: bool = False


CATALOGUE = (
    Flag("HSA_ENABLE_SDMA", _ROCM, ("0",)),
    Flag("HSA_ENABLE_PEER_SDMA", _ROCM),
    Flag("HSA_ENABLE_INTERRUPT", _ROCM, ("0",)),
    Flag("HSA_NO_SCRATCH_RECLAIM", _ROCM, ("1",)),
    Flag("HSA_XNACK", _ROCM),
    Flag(gfx.OVERRIDE, _ROCM),  # its values depend on the card
    Flag("GPU_MAX_HW_QUEUES", _ROCM, ("1",), serialises=True),
    Flag("AMD_SERIALIZE_KERNEL", _ROCM, ("3",), serialises=True),
    Flag("AMD_SERIALIZE_COPY", _ROCM, ("3",), serialises=True),
    Flag("HIP_LAUNCH_BLOCKING", _ROCM),  # AMD_SERIALIZE_KERNEL=3 covers it
    Flag("AMD_LOG_LEVEL", _ROCM),
    Flag("TORCH_BLAS_PREFER_HIPBLASLT", _ROCM, ("0", "1")),  # the default depends on the card
    Flag("ROCBLAS_USE_HIPBLASLT", _ROCM, ("0",)),
    Flag("MIOPEN_FIND_MODE", _ROCM, ("FAST",)),
    Flag("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", _ROCM, ("1",)),
    Flag("PYTORCH_HIP_ALLOC_CONF", _ROCM, ("expandable_segments:True",)),
    Flag("PYTORCH_NO_HIP_MEMORY_CACHING", _ROCM),
    Flag("PYTORCH_NO_CUDA_MEMORY_CACHING", _GPU, ("1",), serialises=True),  # ROCm reads this spelling too
    Flag("PYTORCH_ALLOC_CONF", _GPU),
    Flag("PYTORCH_TUNABLEOP_ENABLED", _GPU),  # setting it is slow, and writes files
    Flag("DISABLE_ADDMM_CUDA_LT", _GPU, ("1",)),
    Flag("CUBLAS_WORKSPACE_CONFIG", _GPU, (":4096:8",)),
    Flag("TORCHDYNAMO_DISABLE", _GPU),
    Flag("PYTORCH_CUDA_ALLOC_CONF", _CUDA, ("expandable_segments:True",)),
    Flag("CUDA_LAUNCH_BLOCKING", _CUDA, ("1",), serialises=True),
    Flag("CUDA_MODULE_LOADING", _CUDA, ("EAGER",)),
    Flag("OMP_NUM_THREADS", _CPU, ("1",)),
    Flag("OMP_THREAD_LIMIT", _CPU),
    Flag("MKL_NUM_THREADS", _CPU),
    Flag("ATEN_CPU_CAPABILITY", _CPU, ("default",)),
    Flag("ONEDNN_MAX_CPU_ISA", _CPU, ("AVX2",)),
)

NAMES = frozenset({*SELECTORS, *(flag.name for flag in CATALOGUE)})
SERIALISING = frozenset(flag.name for flag in CATALOGUE if flag.serialises)


def recorded(named: Iterable[str]) -> frozenset[str]:
    """All that a run reads of the environment: the catalogue, and the flags that the user named."""
    return NAMES.union(named)


def is_selector(name: str) -> bool:
    return name.endswith("_VISIBLE_DEVICES")


def is_name(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text) is not None


def remedies(machine: Machine) -> list[Change]:
    """The settings worth trying as a cure on this backend."""
    settings = [
        (flag.name, value) for flag in CATALOGUE if machine.backend in flag.backends for value in flag.cures
    ]
    if machine.backend == "rocm" and machine.true_target:
        settings += [(gfx.OVERRIDE, value) for value in gfx.overrides_for(machine.true_target, machine.arch_list)]
    return [Change({name: value}, {}) for name, value in settings]
