"""The facts of one environment and its machine, as the run records them."""

import contextlib
import re
from collections.abc import Mapping
from typing import Literal

import msgspec
from msgspec.structs import replace

from hangbisect.model import gfx

Backend = Literal["rocm", "cuda", "cpu"]
PAL_SWITCH = "GPU_ENABLE_PAL"
_BLUE_SCREEN_LEVEL = 1  # TdrLevelBugcheck

# What `resume` compares: evidence from before and after a change in one of these cannot be mixed.
_MUST_NOT_CHANGE = ("torch", "torch_git", "rocm", "cuda", "driver", "gpu", "device")


class Card(msgspec.Struct, frozen=True):
    """An AMD card, as sysfs shows it."""

    node: int
    firmware: dict[str, str] = {}


class Machine(msgspec.Struct, frozen=True):
    """The system, GPU and torch that a run tested.

    A fact that could not be read, as after a hang at import, is None.
    """

    os: str | None = None
    kernel: str | None = None
    cpu: str | None = None
    memory: int | None = None
    python: str | None = None
    vendor: str | None = None  # the vendor of the GPU that the kernel shows
    targets: tuple[str, ...] = ()  # AMD's true targets, from sysfs: no override changes them
    driver: str | None = None
    system_rocm: str | None = None
    amdgpu: dict[str, str] = {}  # the module's parameters, and the firmware of the card that the run began on
    torch: str | None = None
    torch_git: str | None = None
    rocm: str | None = None  # HIP's version, which is not ROCm's
    cuda: str | None = None
    arch_list: tuple[str, ...] = ()
    device: str | None = None
    gpu: str | None = None
    gpu_memory: int | None = None
    arch: str | None = None  # as the runtime reports it, so after any override
    blas: str | None = None
    flags: dict[str, str] = {}
    rocm_release: str | None = None  # the ROCm version that torch was built for, if torch says
    cards: tuple[Card, ...] = ()  # one for each of `targets`
    rocblas_targets: tuple[str, ...] = ()  # the targets that rocBLAS has kernels for
    other_driver: str | None = None  # the other vendor's driver, on a machine with both vendors' cards
    boot_parameters: tuple[str, ...] = ()  # only those for amdgpu and the IOMMU
    installation: str | None = None  # how ROCm was installed
    packages: dict[str, str] = {}  # ROCm's and torch's packages, with their versions
    wsl: bool = False
    tdr: dict[str, int] = {}  # the settings by which Windows resets a GPU that does not answer
    workarounds: tuple[str, ...] = ()  # hangbisect's workarounds that were active, each with its file

    @property
    def is_windows(self) -> bool:
        return bool(self.tdr)

    @property
    def uses_pal(self) -> bool:
        """Whether HIP runs on AMD's PAL layer, as it does on Windows by default, instead of on ROCr."""
        return self.is_windows and self.backend == "rocm" and self.flags.get(PAL_SWITCH) != "0"

    def with_facts(self, printed: str) -> "Machine":
        """Return this machine with the facts that the control printed as JSON, or unchanged if they are garbled."""
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.convert(msgspec.to_builtins(self) | msgspec.json.decode(printed, type=dict), Machine)
        return self

    def under(self, env: Mapping[str, str]) -> "Machine":
        """Return this machine with these flags in place of its own. Those that choose the GPU are kept."""
        selectors = {name: value for name, value in self.flags.items() if name.endswith("_VISIBLE_DEVICES")}
        return replace(self, flags=selectors | dict(env))

    @property
    def backend(self) -> Backend:
        if self.device == "cpu" or not (self.device or self.vendor):
            return "cpu"
        return "rocm" if self.rocm or (self.vendor == "amd" and not self.cuda) else "cuda"

    @property
    def card(self) -> Card | None:
        """The AMD card under test, or None if sysfs does not tell which that is."""
        index = self._card_index
        return self.cards[index] if self.cards and index is not None else None

    @property
    def _card_index(self) -> int | None:
        if self._is_nvidias:
            return None
        visible = list(range(len(self.targets)))
        try:
            hip = self.flags.get("HIP_VISIBLE_DEVICES", self.flags.get("CUDA_VISIBLE_DEVICES"))
            for selector in filter(None, (self.flags.get("ROCR_VISIBLE_DEVICES"), hip)):
                visible = [visible[int(index)] for index in selector.split(",")]
            return visible[int((self.device or "").partition(":")[2] or 0)]
        except (ValueError, IndexError):
            return 0 if len(self.targets) == 1 else None

    @property
    def _is_nvidias(self) -> bool:
        return self.vendor == "nvidia" or (self.arch or "").startswith("sm_")

    @property
    def true_target(self) -> str | None:
        """The target of the AMD card under test, which no override changes."""
        if self._is_nvidias:
            return None
        if self._card_index is not None:
            return self.targets[self._card_index]
        if len(set(self.targets)) == 1:
            return self.targets[0]
        # WSL2 has no sysfs, and a UUID does not say which card it is.
        is_overridden = any(name.startswith(gfx.OVERRIDE) for name in self.flags) and not self.uses_pal
        return None if is_overridden else self.arch

    @property
    def override_name(self) -> str:
        """The variable that decides the target which this card reports."""
        own = f"{gfx.OVERRIDE}_{self.card.node}" if self.card else gfx.OVERRIDE
        return own if own in self.flags else gfx.OVERRIDE

    def torch_has_code_for(self, target: str) -> bool:
        """Whether torch is known to have kernels for this target."""
        return _has_code(target, self.arch_list)

    @property
    def missing_code(self) -> str | None:
        """A message if torch or rocBLAS is known to have no kernels for the card's reported target, else None."""
        override = None if self._is_nvidias or self.uses_pal else self.flags.get(self.override_name)
        target = (self.true_target or self.arch) if override is None else gfx.target_of(override)
        for library, built in (("this torch", self.arch_list), ("rocBLAS", self.rocblas_targets)):
            if target and built and not _has_code(target, built):
                return f"{library} has no code for {target}, only for {', '.join(built)}"
        return None

    @property
    def rocm_version(self) -> str | None:
        """The version of ROCm that torch was built for. An older torch gives it only in its version string."""
        named = re.search(r"\+rocm(\d+(?:\.\d+)+)", self.torch or "")
        return self.rocm_release or (named[1] if named else None)

    @property
    def runtime(self) -> str | None:
        if self.rocm:
            return f"ROCm {self.rocm_version}" if self.rocm_version else f"HIP {self.rocm}"
        return f"CUDA {self.cuda}" if self.cuda else None

    def warnings(self) -> list[str]:
        """Return a message for each setting that is likely to make the GPU fail, or to hide that it does."""
        found = []
        name, true = self.override_name, self.true_target
        override = self.flags.get(name)
        if override is not None and self.uses_pal:
            found.append(f"{name} does nothing on Windows")
        elif override is not None and gfx.target_of(override) is None:
            found.append(f"{name}={override} is not of the form 10.3.0, so no GPU will be found")
        elif override and true and not gfx.same_generation(true, gfx.target_of(override) or ""):
            found.append(
                f"{name}={override} is from another generation than this {true}: "
                "the GPU runs foreign machine code, which can hang it"
            )
        if self.backend == "rocm" and self.is_windows:
            found.append("Windows does not let the GPU's queues be read, so no stuck kernel can be named from them")
        if self.backend != "cpu" and self.tdr.get("TdrLevel") == _BLUE_SCREEN_LEVEL:
            found.append(
                "TdrLevel is 1, so Windows answers a GPU's timeout with a blue screen, and not with a reset"
            )
        if self.device != "cpu" and self.missing_code:
            found.append(self.missing_code)
        found += [f"a workaround is active, and may hide a failure: {active}" for active in self.workarounds]
        return found

    def differences(self, now: "Machine") -> list[str]:
        """Return a message for each fact that differs in `now`, among those that a resumed run depends on."""
        # amdgpu is part of the kernel, unless it is a module with a version of its own.
        names = (
            [*_MUST_NOT_CHANGE, "kernel"] if self.backend == "rocm" and not self.driver else list(_MUST_NOT_CHANGE)
        )
        pairs = ((name, getattr(self, name), getattr(now, name)) for name in names)
        return [f"{name} was {old} and is now {new}" for name, old, new in pairs if old and new and old != new]


def _has_code(arch: str, arch_list: tuple[str, ...]) -> bool:
    if not arch.startswith("sm_"):
        # A generic target, such as gfx10-3-generic, covers every target with that prefix.
        families = (built.removesuffix("-generic").replace("-", "") for built in arch_list if "generic" in built)
        return any(built.partition(":")[0] == arch for built in arch_list) or arch.startswith(tuple(families))
    ours = int(arch[3:])
    builds = [(kind, int(number.rstrip("af"))) for kind, _, number in (b.partition("_") for b in arch_list)]
    # Machine code runs on later chips of its major version, and PTX on any later chip.
    return any(built <= ours and (kind == "compute" or built // 10 == ours // 10) for kind, built in builds)
