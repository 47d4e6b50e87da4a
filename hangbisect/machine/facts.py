"""The facts of one stack, as the run records them."""

from typing import Literal

import msgspec

from hangbisect.machine import gfx

Backend = Literal["rocm", "cuda", "cpu"]

# What `resume` compares: evidence from before and after a change in one of these cannot be mixed.
_STACK = ("torch", "torch_git", "rocm", "cuda", "driver", "gpu", "device")


class Machine(msgspec.Struct, frozen=True):
    """Whatever could not be learnt, such as all of torch's facts after a hang at import, is None."""

    os: str | None = None
    kernel: str | None = None
    cpu: str | None = None
    memory: int | None = None
    python: str | None = None
    vendor: str | None = None  # of the GPU that the kernel shows
    targets: tuple[str, ...] = ()  # AMD's true targets, from sysfs: no override changes them
    driver: str | None = None
    system_rocm: str | None = None
    amdgpu: dict[str, str] = {}
    torch: str | None = None
    torch_git: str | None = None
    rocm: str | None = None
    cuda: str | None = None
    arch_list: tuple[str, ...] = ()
    device: str | None = None
    gpu: str | None = None
    gpu_memory: int | None = None
    arch: str | None = None  # as the runtime reports it, so after any override
    blas: str | None = None
    flags: dict[str, str] = {}

    @property
    def backend(self) -> Backend:
        if self.device == "cpu" or not (self.device or self.vendor):
            return "cpu"
        return "rocm" if self.rocm or (self.vendor == "amd" and not self.cuda) else "cuda"

    @property
    def true_target(self) -> str | None:
        """The target of the card under test, where sysfs leaves no doubt which card that is."""
        targets = list(self.targets)
        try:
            hip = self.flags.get("HIP_VISIBLE_DEVICES", self.flags.get("CUDA_VISIBLE_DEVICES"))
            for selector in filter(None, (self.flags.get("ROCR_VISIBLE_DEVICES"), hip)):
                targets = [targets[int(index)] for index in selector.split(",")]
            return targets[int((self.device or "").partition(":")[2] or 0)]
        except (ValueError, IndexError):
            return self.targets[0] if len(set(self.targets)) == 1 else None

    @property
    def runtime(self) -> str | None:
        return f"ROCm {self.rocm}" if self.rocm else f"CUDA {self.cuda}" if self.cuda else None

    def warnings(self) -> list[str]:
        found = []
        true, override = self.true_target, self.flags.get(gfx.OVERRIDE)
        if override is not None and gfx.target_of(override) is None:
            found.append(f"{gfx.OVERRIDE}={override} is not of the form 10.3.0, so no GPU will be found")
        elif override and true and not gfx.same_generation(true, gfx.target_of(override) or ""):
            found.append(
                f"{gfx.OVERRIDE}={override} is from another generation than this {true}: "
                "the GPU runs foreign machine code, which can hang it"
            )
        if self.arch and self.arch_list and not _has_code(self.arch, self.arch_list):
            found.append(f"this torch has no code for {self.arch}, only for {', '.join(self.arch_list)}")
        return found

    def differences(self, now: "Machine") -> list[str]:
        # amdgpu is part of the kernel, unless it is a module with a version of its own.
        names = (*_STACK, "kernel") if self.backend == "rocm" and not self.driver else _STACK
        pairs = ((name, getattr(self, name), getattr(now, name)) for name in names)
        return [f"{name} was {old} and is now {new}" for name, old, new in pairs if old and new and old != new]


def _has_code(arch: str, arch_list: tuple[str, ...]) -> bool:
    if not arch.startswith("sm_"):
        return any(built.partition(":")[0] == arch or "generic" in built for built in arch_list)
    ours = int(arch[3:])
    builds = [(kind, int(number.rstrip("af"))) for kind, _, number in (b.partition("_") for b in arch_list)]
    # Machine code runs on later chips of its major version, and PTX on any later chip.
    return any(built <= ours and (kind == "compute" or built // 10 == ours // 10) for kind, built in builds)
