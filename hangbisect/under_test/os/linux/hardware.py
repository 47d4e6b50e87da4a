"""The machine's facts that can be read without starting a GPU."""

from __future__ import annotations

import glob
import importlib.util
import os
import platform
import re
from typing import Any

from ...common.reading import read
from ...common.torch_version import torch_versions
from . import amd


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


def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id") or ""
