"""The catalogue of flags: environment variables that are recorded, inherited, or set by a shape list."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from hangbisect.model import gfx
from hangbisect.model.case import Change
from hangbisect.model.machine import PAL_SWITCH, Backend, Machine

SELECTORS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
# Without it, torch makes a channels-last input contiguous before MIOpen sees it.
MIOPEN_CHANNELS_LAST = "PYTORCH_MIOPEN_SUGGEST_NHWC"

_ROCM: tuple[Backend, ...] = ("rocm",)
_CUDA: tuple[Backend, ...] = ("cuda",)
_GPU: tuple[Backend, ...] = ("rocm", "cuda")
_CPU: tuple[Backend, ...] = ("cpu",)
_COLLECTIVES = "c10d"
_NO_SINGLE_OP = "(?!)"
_READ_BY_PAL = re.compile(r"PAL_|GPU_CP_DMA_")
_READ_BY_ROCR = re.compile(r"HSA_|ROC_(AQL|SIGNAL)_")
_READ_BY_NCCL = re.compile(r"[NR]CCL_")  # torch for Windows has no NCCL


@dataclass(frozen=True)
class Flag:
    name: str
    backends: tuple[Backend, ...]
    # The values to try as cures. If there are none, the flag is only ever tried unset.
    cures: tuple[str, ...] = ()
    # Whether it serialises streams, so that code in which one stream waits for another deadlocks under it.
    serialises: bool = False
    # Whether it selects less well tested kernels, which may cause a failure of their own.
    experimental: bool = False
    bears_on: str = ""  # a pattern for the names of the ops that read it
    older_names: tuple[str, ...] = ()  # set along with it, since the library's version is not known

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.older_names)

    @property
    def changes(self) -> list[Change]:
        return [Change(dict.fromkeys(self.names, value), {}) for value in self.cures]


CATALOGUE = (
    Flag("HSA_ENABLE_SDMA", _ROCM, ("0",)),
    Flag("PAL_DISABLE_SDMA", _ROCM, ("1",)),
    Flag("GPU_CP_DMA_COPY_SIZE", _ROCM, ("1024",)),
    Flag(PAL_SWITCH, _ROCM),
    Flag("HSA_ENABLE_PEER_SDMA", _ROCM),
    Flag("HSA_ENABLE_INTERRUPT", _ROCM, ("0",)),
    Flag("HSA_NO_SCRATCH_RECLAIM", _ROCM, ("1",)),
    Flag("HSA_XNACK", _ROCM),
    Flag(gfx.OVERRIDE, _ROCM),  # its values depend on the card
    Flag("HSA_DISABLE_CACHE", _ROCM),  # setting it is very slow
    Flag("HSA_DISABLE_COREDUMP_ON_EXCEPTION", _ROCM),
    Flag("HIP_SKIP_ABORT_ON_GPU_ERROR", _ROCM),  # it changes only how a failure shows
    Flag("GPU_MAX_HW_QUEUES", _ROCM, ("1", "2"), serialises=True),
    Flag("GPU_FORCE_BLIT_COPY_SIZE", _ROCM, ("128",)),
    Flag("DEBUG_CLR_BATCH_CPU_SYNC_SIZE", _ROCM, ("0",)),
    Flag("DEBUG_HIP_DYNAMIC_QUEUES", _ROCM),
    Flag("ROC_AQL_QUEUE_SIZE", _ROCM, ("1024",)),
    Flag("ROC_SIGNAL_POOL_SIZE", _ROCM, ("16384",)),
    Flag("AMD_SERIALIZE_KERNEL", _ROCM, ("3",), serialises=True),
    Flag("AMD_SERIALIZE_COPY", _ROCM, ("3",), serialises=True),
    Flag("HIP_LAUNCH_BLOCKING", _ROCM),  # AMD_SERIALIZE_KERNEL=3 covers it
    Flag("HIP_FORCE_DEV_KERNARG", _ROCM),
    Flag("AMD_LOG_LEVEL", _ROCM),
    Flag("TORCH_BLAS_PREFER_HIPBLASLT", _ROCM, ("0", "1")),  # the default depends on the card
    Flag("TORCH_BLAS_PREFER_CUBLASLT", _GPU),  # on ROCm it wins over the HIP spelling
    Flag("ROCBLAS_USE_HIPBLASLT", _ROCM, ("0",)),
    Flag("MIOPEN_FIND_MODE", _ROCM, ("FAST",)),
    Flag("MIOPEN_FIND_ENFORCE", _ROCM),  # setting it rewrites the user's tuning database
    Flag("MIOPEN_USER_DB_PATH", _ROCM),  # what Find has stored there decides which kernel runs
    Flag("MIOPEN_DEBUG_CONV_WINOGRAD", _ROCM, ("0",), bears_on="conv"),
    # Without these solvers too, what is left may be too slow to tell from a hang.
    Flag("MIOPEN_DEBUG_CONV_GEMM", _ROCM, ("0",), experimental=True, bears_on="conv"),
    Flag("MIOPEN_DEBUG_CONV_IMPLICIT_GEMM", _ROCM, ("0",), experimental=True, bears_on="conv"),
    Flag("MIOPEN_DEBUG_CONV_DIRECT", _ROCM),  # see `last_resorts`
    Flag(MIOPEN_CHANNELS_LAST, _ROCM, ("1",), experimental=True, bears_on="conv"),
    Flag("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", _ROCM, ("1",), experimental=True),
    Flag("TORCH_ROCM_FA_PREFER_CK", _ROCM, ("1",), experimental=True, bears_on="attention"),
    Flag("NCCL_PROTO", _ROCM, ("Simple",), bears_on=_COLLECTIVES),
    Flag(
        "RCCL_CHEAP_POST_SEND_FENCE_OFF",
        _ROCM,
        ("1",),
        bears_on=_COLLECTIVES,
        older_names=("RCCL_GFX9_CHEAP_FENCE_OFF", "RCCL_GFX942_CHEAP_FENCE_OFF"),
    ),
    Flag("NCCL_LAUNCH_ORDER_IMPLICIT", _ROCM, ("1",), bears_on=_COLLECTIVES),
    Flag("NCCL_P2P_DISABLE", _GPU, ("1",), bears_on=_COLLECTIVES),
    Flag("PYTORCH_HIP_ALLOC_CONF", _ROCM),
    Flag("PYTORCH_NO_HIP_MEMORY_CACHING", _ROCM),
    Flag("PYTORCH_NO_CUDA_MEMORY_CACHING", _GPU, ("1",), serialises=True),  # ROCm reads this spelling too
    Flag("PYTORCH_ALLOC_CONF", _GPU),
    Flag("PYTORCH_TUNABLEOP_ENABLED", _GPU),  # setting it is slow, and writes files
    Flag("DISABLE_ADDMM_CUDA_LT", _GPU, ("1",)),
    Flag("CUBLAS_WORKSPACE_CONFIG", _GPU, (":4096:8",)),
    Flag("TORCHDYNAMO_DISABLE", _GPU),
    Flag("PYTORCH_CUDA_ALLOC_CONF", _CUDA, ("expandable_segments:True",)),  # for ROCm, see `last_resorts`
    Flag("CUDA_LAUNCH_BLOCKING", _CUDA, ("1",), serialises=True),
    Flag("CUDA_MODULE_LOADING", _CUDA, ("EAGER",), bears_on=_NO_SINGLE_OP),  # it slows start-up by seconds
    Flag("OMP_NUM_THREADS", _CPU, ("1",)),
    Flag("OMP_THREAD_LIMIT", _CPU),
    Flag("MKL_NUM_THREADS", _CPU),
    Flag("ATEN_CPU_CAPABILITY", _CPU, ("default",)),
    Flag("ONEDNN_MAX_CPU_ISA", _CPU, ("AVX2",)),
)

NAMES = frozenset({*SELECTORS, *gfx.NODE_OVERRIDES, *(name for flag in CATALOGUE for name in flag.names)})
# Families with too many members to list. One that is set is recorded, and tried unset.
_FAMILIES = ("HSA_*", "MIOPEN_DEBUG_*", "RCCL_*", "*_TENSILE_LIBPATH", "FLASH_ATTENTION_TRITON_AMD_*")
SERIALISING = frozenset(flag.name for flag in CATALOGUE if flag.serialises)
EXPERIMENTAL = frozenset(flag.name for flag in CATALOGUE if flag.experimental)


def recorded(named: Iterable[str]) -> frozenset[str]:
    """Return the names and patterns of the environment variables that a run records, including `named`."""
    return NAMES.union(_FAMILIES, named)


def is_selector(name: str) -> bool:
    return name.endswith("_VISIBLE_DEVICES")


def is_name(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text) is not None


def does_nothing(name: str, machine: Machine) -> bool:
    """Return whether the library that reads this flag is known not to run on the machine.

    Trying it would waste a hang.
    """
    if machine.is_windows and _READ_BY_NCCL.match(name):
        return True
    return machine.backend == "rocm" and bool((_READ_BY_ROCR if machine.uses_pal else _READ_BY_PAL).match(name))


def worth_unsetting(names: Iterable[str], machine: Machine) -> list[str]:
    return [name for name in names if not is_selector(name) and not does_nothing(name, machine)]


def remedies(machine: Machine, op_names: str | None = None) -> list[Change]:
    """Return the flags worth trying as a cure for these ops or, if `op_names` is None, for any op."""
    catalogued = [
        change
        for flag in CATALOGUE
        if machine.backend in flag.backends and (op_names is None or re.search(flag.bears_on, op_names))
        if not does_nothing(flag.name, machine)
        for change in flag.changes
    ]
    target = machine.true_target if machine.backend == "rocm" else None
    if target is None or (machine.torch_has_code_for(target) and not machine.missing_code):
        return catalogued
    return catalogued + _overriding(machine, gfx.suitable_overrides(target))


def remedies_just_for(backend: Backend, op_name: str) -> list[Change]:
    """Return the flag settings that are specific to this kind of op, except experimental ones."""
    return [
        change
        for flag in CATALOGUE
        if backend in flag.backends
        and flag.bears_on
        and re.search(flag.bears_on, op_name)
        and not flag.experimental
        for change in flag.changes
    ]


def last_resorts(machine: Machine, op_names: str = "") -> list[Change]:
    """Return the flag settings to try last, since they have cured some machines and harmed others."""
    if machine.backend != "rocm":
        return []
    target = machine.true_target or ""
    overrides = [] if machine.torch_has_code_for(target) else gfx.risky_overrides(target)
    # Not tried earlier, because with the other solvers off as well MIOpen would have none.
    solvers = [Change({"MIOPEN_DEBUG_CONV_DIRECT": "0"}, {})] if "conv" in op_names else []
    # Expandable segments hang on ROCm 7.2 and 7.14. ROCm reads CUDA's spelling before its own.
    hangs = re.match(r"7\.(2|14)\b", machine.rocm_version or machine.rocm or machine.system_rocm or "")
    is_of_use = not hangs and not machine.is_windows  # Windows lacks expandable segments
    allocator = [Change({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, {})] if is_of_use else []
    return [*_overriding(machine, overrides), *solvers, *allocator]


def _overriding(machine: Machine, values: Iterable[str]) -> list[Change]:
    return [] if machine.uses_pal else [Change({machine.override_name: value}, {}) for value in values]
