"""What the machine says of itself without a GPU being started."""

from __future__ import annotations

import glob
import importlib.util
import os
import platform
import re
from typing import Any

from . import amd
from .linux import read

_TORCH_VERSIONS = {
    "__version__": "torch",
    "git_version": "torch_git",
    "hip": "rocm",
    "rocm": "rocm_release",
    "cuda": "cuda",
}
# A machine is often named after its system or its job, and those words are also in facts, stacks and messages.
_ORDINARY_WORD = re.compile(
    r"localhost|linux|ubuntu|debian|fedora|arch|docker|amd|nvidia|radeon|rocm|cuda|hip|[cg]pu|(?:py)?torch|python"
    r"|gfx\w+|mi\d+x?|[ahv]100|b?fp?\d+|model|test|train|dev|main|host|node|server|client|worker|master|machine"
    r"|desktop|workstation|home|work|user|root|admin|local|build|runner|run|data|device|driver|kernel|memory"
    r"|process|thread|system|default|compute|tensor|linear|conv|attention|probe|hang|error|case|file|app|ai|ml",
    re.IGNORECASE,
)


def describe(root: str = "/") -> dict[str, Any]:
    def first(pattern: str, path: str) -> str | None:
        match = re.search(pattern, read(os.path.join(root, path)) or "", re.MULTILINE)
        return match.group(1) if match else None

    def exists(pattern: str) -> bool:
        return bool(glob.glob(os.path.join(glob.escape(root), pattern)))

    spec = importlib.util.find_spec("torch")
    torch_folder = os.path.dirname(spec.origin) if spec and spec.origin else None
    versions, cards = torch_versions(torch_folder), amd.cards(root)
    has_nvidia = exists("dev/nvidia[0-9]*") or exists("usr/lib/wsl/lib/libcuda.so*")
    # WSL2 shows one device for any vendor's card, so only the software says whose it is.
    wsl = exists("dev/dxg")
    has_amd = bool(cards["targets"]) or exists("dev/kfd") or (wsl and ("rocm" in versions or exists("opt/rocm*")))
    amd_comes_first = "rocm" in versions or (cards["targets"] and "cuda" not in versions)
    vendor = "nvidia" if has_nvidia and not (has_amd and amd_comes_first) else "amd" if has_amd else None
    nvidias = first(r"^NVRM version:.*? (\d+\.\d+[.\d]*)", "proc/driver/nvidia/version")
    amds = first("(.+)", "sys/module/amdgpu/version")
    driver, other_driver = (amds, nvidias) if vendor == "amd" else (nvidias, amds)
    return {
        "os": first(r'^PRETTY_NAME="?([^"\n]*)', "etc/os-release"),
        "kernel": platform.release(),
        "cpu": first(r"^model name\s*: (.*)", "proc/cpuinfo") or platform.machine(),
        "memory": min(
            int(first(r"^MemTotal:\s*(\d+) kB", "proc/meminfo") or 2**40) * 1024,
            int(first(r"^(\d+)$", "sys/fs/cgroup/memory.max") or 2**60),
        ),
        "python": platform.python_version(),
        "vendor": vendor,
        "driver": driver,
        "other_driver": other_driver,
        "system_rocm": first("(.+)", "opt/rocm/.info/version"),
        "wsl": wsl,
        **cards,
        **(amd.software(root, torch_folder) if vendor == "amd" else {}),
        **versions,
    }


def torch_versions(folder: str | None) -> dict[str, str]:
    """Read, not imported, so that they are known even where importing torch hangs."""
    source = read(os.path.join(folder, "version.py")) if folder else None
    found = re.findall(r"^(\w+)(?:: [^=]+)? = ['\"](.*)['\"]$", source or "", re.MULTILINE)
    return {_TORCH_VERSIONS[name]: value for name, value in found if name in _TORCH_VERSIONS}


def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id") or ""


def oom_kills() -> list[str]:
    return re.findall(r"^oom_kill (\d+)", read("/proc/vmstat") or "", re.MULTILINE)


def home_pattern() -> re.Pattern[str]:
    home = os.path.expanduser("~").rstrip("/")
    return re.compile(rf"(?<![\w.-]){re.escape(home)}(?![\w-]|\.\w)" if home else "(?!)")


def without_identity(text: str) -> str:
    """Take the home folder and the host's name out of text that may end up in a bug report."""
    text = re.sub(r"(?<![\w.-])(?:/var)?/(?:home|Users)/[\w.@-]+", "~", home_pattern().sub("~", text))
    for name in filter(None, (platform.node(), platform.node().partition(".")[0])):
        text = re.sub(_host_pattern(name), "HOST", text)
    return text


def _host_pattern(name: str) -> str:
    if name == "localhost":
        return "(?!)"
    host = re.escape(name)
    # After a user or a scheme, before a port, or as NCCL begins its lines.
    as_a_host = rf"(?:(?<=\w@)|(?<=://)){host}(?![\w-])|(?<![\w./-]){host}(?=:\d\d+\b)"
    if _ORDINARY_WORD.fullmatch(name) or name.isdigit() or len(name) < 2:
        return as_a_host
    if name.isalpha():  # it may be a word all the same, so it stays where it is part of a path or of code
        return rf"{as_a_host}|(?<![\w./-]){host}(?![\w/(\[=-]|\.\w| =)"
    return rf"(?<![\w-]){host}(?![\w-])"
