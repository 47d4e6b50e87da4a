"""What the terminal and the bug report say of a machine."""

from collections.abc import Mapping

from hangbisect.model.machine import Machine


def environment_name(machine: Machine) -> str:
    """Return the device with its identifying details, as in "cuda:0 (gfx1100, ROCm 6.4, torch 2.9.0)"."""
    of_the_gpu = () if machine.device == "cpu" else (machine.true_target or machine.gpu, machine.runtime)
    known = ", ".join(filter(None, (*of_the_gpu, machine.torch and f"torch {machine.torch}")))
    device = "the GPU" if machine.device == "cuda" else machine.device or "an unknown device"
    return f"{device}{f' ({known})' if known else ''}"


def card_and_versions(machine: Machine) -> str:
    """Return the GPU, and the runtime, driver, torch, Python, OS and kernel versions, on one line."""
    card = ", ".join(filter(None, (machine.gpu, machine.true_target)))
    mes = machine.card and machine.card.firmware.get("mes_fw_version")
    is_overridden = machine.true_target and machine.arch and machine.arch.partition(":")[0] != machine.true_target
    parts = (
        card or ", ".join(machine.targets) or "no GPU was identified",
        is_overridden and f"run as {machine.arch}",
        machine.runtime or _hip_of_the_system(machine),
        machine.driver and f"driver {machine.driver}",
        mes and f"MES firmware {mes}",
        machine.torch and f"torch {machine.torch}",
        machine.python and f"Python {machine.python}",
        operating_system(machine),
        machine.kernel and f"kernel {machine.kernel}",
        " ".join(word for word in machine.boot_parameters if word.startswith("amdgpu.")),
    )
    return ", ".join(part for part in parts if part)


def _hip_of_the_system(machine: Machine) -> str | None:
    """Return the system's ROCm or HIP package, for a program whose own is not known."""
    if machine.system_rocm:
        return f"system ROCm {machine.system_rocm}"
    return next((f"{name} {version}" for name, version in machine.packages.items() if "hip" in name), None)


def facts(machine: Machine) -> list[tuple[str, str]]:
    """Return a labelled line for each fact that is known."""
    firmware = {name for card in machine.cards for name in card.firmware}
    lines = [
        ("Device", machine.device),
        ("GPU", machine.gpu and f"{machine.gpu}, {(machine.gpu_memory or 0) / 2**30:.1f} GiB"),
        ("True target", machine.true_target or ", ".join(machine.targets)),
        ("Reported target", machine.arch),
        ("torch", machine.torch),
        ("torch has code for", " ".join(machine.arch_list)),
        ("rocBLAS has code for", " ".join(machine.rocblas_targets)),
        ("Runtime", machine.runtime),
        ("HIP", machine.rocm),
        ("System ROCm", machine.system_rocm),
        ("BLAS", machine.blas),
        ("Driver", machine.driver),
        ("GPU resets", _pairs(machine.tdr) if machine.backend != "cpu" else ""),
        ("Firmware", _firmware(machine)),
        ("amdgpu", _pairs({name: value for name, value in machine.amdgpu.items() if name not in firmware})),
        ("Kernel", machine.kernel),
        ("Boot parameters", " ".join(machine.boot_parameters)),
        ("OS", operating_system(machine)),
        ("CPU", machine.cpu and f"{machine.cpu}, {(machine.memory or 0) / 2**30:.1f} GiB"),
        ("Python", machine.python),
        ("Flags", _pairs(machine.flags) or "none set"),
    ]
    return [(name, text) for name, text in lines if text]


def operating_system(machine: Machine) -> str | None:
    return f"{machine.os or 'Linux'} under WSL2" if machine.wsl else machine.os


def rocm_version(machine: Machine) -> str:
    """Return the report's "ROCm Version". A torch wheel has its own ROCm, so the system's is labelled."""
    if machine.cuda:
        return f"None ({machine.runtime})"
    hip, system = machine.rocm and f"HIP {machine.rocm}", machine.system_rocm
    if machine.rocm_version:
        return f"{machine.rocm_version} ({hip})" if hip else machine.rocm_version
    known = "; ".join(filter(None, (hip and f"torch has {hip}", system and f"the system has ROCm {system}")))
    if known or machine.vendor == "amd":
        return known or "Not known, but for the packages below"
    return "None (no GPU runtime)"


def _firmware(machine: Machine) -> str:
    if machine.card:
        return _pairs(machine.card.firmware)
    each = [f"node {card.node}: {_pairs(card.firmware)}" for card in machine.cards]
    return "; ".join(each) if machine.backend == "rocm" else ""


def _pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())
