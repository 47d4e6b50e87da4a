"""What AMD's maintainers ask of a machine, read from its files."""

from __future__ import annotations

import glob
import os
import re
from typing import Any

from ...common.reading import listdir, read

_KFD_NODES = "sys/class/kfd/kfd/topology/nodes"
_PARAMETERS = ("lockup_timeout", "gpu_recovery", "cwsr_enable", "noretry", "mes", "sched_policy", "runpm")
_BOOT_PARAMETER = re.compile(r"amdgpu\.|(?:amd)?ttm\.|(?:amd_|intel_)?iommu[=.]")
_WHEEL = re.compile(r"((?:_?rocm|amd|torch|(?:pytorch_)?triton)\w*)-([^-]+)\.dist-info")
_DEBIAN_PACKAGE = re.compile(
    r"^Package: (rocm-core|amdgpu-dkms|hip-runtime-amd|hsa-rocr|rocblas|hipblaslt|miopen-hip|rccl|linux-firmware"
    r"|firmware-amd-graphics|lib(?:amdhip64|hsa-runtime64|rocblas|hipblaslt|miopen|rccl)-?\d+)\n"
    r"Status: \w+ ok installed\n(?:.+\n)*?Version: (.+)",
    re.MULTILINE,
)
_OWN_ROCBLAS = ("lib/rocblas/library", "../_rocm_sdk_libraries*/lib/rocblas/library")  # from torch's folder
_SYSTEM_ROCBLAS = ("opt/rocm/lib/rocblas/library", "usr/lib*/rocblas/library", "usr/lib/*/rocblas/*/library")


def cards(root: str) -> dict[str, Any]:
    """Return the cards' gfx targets and firmware, in the runtime's order, without those hidden from a container."""
    targets, found = [], []
    for node in sorted(int(name) for name in listdir(os.path.join(root, _KFD_NODES)) if name.isdigit()):
        text = read(os.path.join(root, _KFD_NODES, str(node), "properties")) or ""
        properties = dict(re.findall(r"^(\w+) (\d+)$", text, re.MULTILINE))
        version = int(properties.get("gfx_target_version", 0))
        if version:
            targets.append(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
            found.append({"node": node, "firmware": _firmware(root, properties)})
    return {"targets": targets, "cards": found}


def _firmware(root: str, properties: dict[str, str]) -> dict[str, str]:
    folder = os.path.join(root, f"sys/class/drm/renderD{properties.get('drm_render_minor')}/device/fw_version")
    versions = {name: properties.get(name) for name in ("fw_version", "sdma_fw_version")}
    for name in ("mes_fw_version", "mes_kiq_fw_version", "smc_fw_version"):
        versions[name] = read(os.path.join(folder, name))
    return {name: version for name, version in versions.items() if version}


def software(root: str, torch_folder: str | None) -> dict[str, Any]:
    def text(path: str) -> str:
        return read(os.path.join(root, path)) or ""

    parameters = {name: text(f"sys/module/amdgpu/parameters/{name}") for name in _PARAMETERS}
    beside_torch = sorted(listdir(os.path.dirname(torch_folder))) if torch_folder else []
    wheels = {match[1]: match[2] for match in map(_WHEEL.fullmatch, beside_torch) if match}
    own_rocblas = _found(torch_folder, *_OWN_ROCBLAS)
    is_in_wheels = bool(own_rocblas or _found(torch_folder, "lib/libamdhip64.so*", "../_rocm_sdk_core"))
    return {
        "amdgpu": {name: value for name, value in parameters.items() if value},
        "boot_parameters": list(filter(_BOOT_PARAMETER.match, text("proc/cmdline").split())),
        "installation": _installation(root, is_in_wheels),
        "packages": {**wheels, **dict(_DEBIAN_PACKAGE.findall(text("var/lib/dpkg/status")))},
        "rocblas_targets": _targets_in(own_rocblas if is_in_wheels else _found(root, *_SYSTEM_ROCBLAS)),
    }


def _installation(root: str, is_in_wheels: bool) -> str | None:
    if is_in_wheels:
        method = "Python wheels"
    elif _found(root, "opt/rocm"):
        method = "The system's, in /opt/rocm"
    elif _found(root, "usr/lib*/libamdhip64.so*", "usr/lib/*/libamdhip64.so*"):
        method = "The distribution's packages"
    else:
        return None
    return f"{method}, in a container" if _found(root, ".dockerenv", "run/.containerenv") else method


def _targets_in(folders: list[str]) -> list[str]:
    names = " ".join(name for folder in folders for name in listdir(folder))
    return sorted(set(re.findall(r"gfx[\d-]+generic|gfx[0-9a-f]+", names)))


def _found(folder: str | None, *patterns: str) -> list[str]:
    if folder is None:
        return []
    return [path for pattern in patterns for path in glob.glob(os.path.join(glob.escape(folder), pattern))]
