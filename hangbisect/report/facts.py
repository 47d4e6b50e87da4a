"""What the terminal and the bug report say of a machine."""

from hangbisect.machine.facts import Machine


def stack_name(machine: Machine) -> str:
    parts = (machine.true_target or machine.gpu, machine.runtime, machine.torch and f"torch {machine.torch}")
    known = ", ".join(filter(None, parts[2:] if machine.device == "cpu" else parts))
    return f"{machine.device or 'an unknown device'}{f' ({known})' if known else ''}"


def facts(machine: Machine) -> list[tuple[str, str]]:
    lines = [
        ("Device", machine.device),
        ("GPU", machine.gpu and f"{machine.gpu}, {(machine.gpu_memory or 0) / 2**30:.1f} GiB"),
        ("True target", machine.true_target or ", ".join(machine.targets)),
        ("Reported target", machine.arch),
        ("torch", machine.torch),
        ("torch has code for", " ".join(machine.arch_list)),
        ("Runtime", machine.runtime),
        ("System ROCm", machine.system_rocm),
        ("BLAS", machine.blas),
        ("Driver", machine.driver),
        ("amdgpu", " ".join(f"{name}={value}" for name, value in machine.amdgpu.items())),
        ("Kernel", machine.kernel),
        ("OS", machine.os),
        ("CPU", machine.cpu and f"{machine.cpu}, {(machine.memory or 0) / 2**30:.1f} GiB"),
        ("Python", machine.python),
        ("Flags", " ".join(f"{name}={value}" for name, value in machine.flags.items()) or "none set"),
    ]
    return [(name, text) for name, text in lines if text]
