"""What the machine says of itself without a GPU being started."""

from __future__ import annotations

import glob
import importlib.util
import os
import platform
import re
from typing import Any

from .linux import listdir, read

_KFD_NODES = "sys/class/kfd/kfd/topology/nodes"
_AMDGPU_PARAMETERS = ("lockup_timeout", "gpu_recovery", "cwsr_enable")


def describe(root: str = "/") -> dict[str, Any]:
    def text(path: str) -> str:
        return read(os.path.join(root, path)) or ""

    def first(pattern: str, path: str) -> str | None:
        match = re.search(pattern, text(path), re.MULTILINE)
        return match.group(1) if match else None

    def exists(pattern: str) -> bool:
        return bool(glob.glob(os.path.join(glob.escape(root), pattern)))

    nodes = [
        dict(re.findall(r"^(\w+) (\d+)$", text(f"{_KFD_NODES}/{node}/properties"), re.MULTILINE))
        for node in sorted(listdir(os.path.join(root, _KFD_NODES)), key=lambda name: (len(name), name))
    ]
    gpus = [node for node in nodes if int(node.get("gfx_target_version", 0))]
    amd = bool(gpus) or exists("dev/kfd")
    nvidia = exists("dev/nvidia[0-9]*") or exists("usr/lib/wsl/lib/libcuda.so*")
    details = {name: text(f"sys/module/amdgpu/parameters/{name}") for name in _AMDGPU_PARAMETERS}
    details.update({name: gpus[0].get(name, "") for name in ("fw_version", "sdma_fw_version") if gpus})
    return {
        "os": first(r'^PRETTY_NAME="?([^"\n]*)', "etc/os-release"),
        "kernel": platform.release(),
        "cpu": first(r"^model name\s*: (.*)", "proc/cpuinfo") or platform.machine(),
        "memory": min(
            int(first(r"^MemTotal:\s*(\d+) kB", "proc/meminfo") or 2**40) * 1024,
            int(first(r"^(\d+)$", "sys/fs/cgroup/memory.max") or 2**60),
        ),
        "python": platform.python_version(),
        "vendor": "nvidia" if nvidia and not gpus else "amd" if amd else None,
        "targets": [gfx_name(int(node["gfx_target_version"])) for node in gpus],
        "driver": first(r"^NVRM version:.*? (\d+\.\d+[.\d]*)", "proc/driver/nvidia/version")
        or text("sys/module/amdgpu/version")
        or None,
        "system_rocm": text("opt/rocm/.info/version") or None,
        "amdgpu": {name: value for name, value in details.items() if value},
        **_torch_versions(),
    }


def _torch_versions() -> dict[str, str]:
    """Read, not imported, so that they are known even where importing torch hangs."""
    spec = importlib.util.find_spec("torch")
    source = read(os.path.join(os.path.dirname(spec.origin), "version.py")) if spec and spec.origin else None
    names = {"__version__": "torch", "git_version": "torch_git", "hip": "rocm", "cuda": "cuda"}
    found = re.findall(r"^(\w+)(?:: [^=]+)? = ['\"](.*)['\"]$", source or "", re.MULTILINE)
    return {names[name]: value for name, value in found if name in names}


def gfx_name(version: int) -> str:
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"


def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id") or ""


def oom_kills() -> list[str]:
    return re.findall(r"^oom_kill (\d+)", read("/proc/vmstat") or "", re.MULTILINE)


def without_identity(text: str) -> str:
    """Take the home folder and the host's name out of text that may end up in a bug report."""
    home = os.path.expanduser("~").rstrip("/")
    text = re.sub(r"(?<![\w.-])(?:/var)?/(?:home|Users)/[\w.@-]+", "~", text)
    if home:
        text = re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w-])", "~", text)
    for name in filter(None, (platform.node(), platform.node().partition(".")[0])):
        # A machine is often named after its system or its job, and those words are also in the facts.
        if name not in ("localhost", "rocm", "cuda", "gpu", "torch", "linux"):
            text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "HOST", text)
    return text
