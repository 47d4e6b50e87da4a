"""The machine's facts that can be read without starting a GPU. The registry is only ever read."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import sys
import winreg
from typing import Any

from ...common.torch_version import torch_versions
from . import win32

_CONTROL = r"SYSTEM\CurrentControlSet\Control"
_DISPLAY_ADAPTERS = rf"{_CONTROL}\Class\{{4d36e968-e325-11ce-bfc1-08002be10318}}"
_VENDORS = {"ven_1002": "amd", "ven_10de": "nvidia"}
_MOST_ADAPTERS = 32
_FIRST_BUILD_OF_11 = 22000
# As Microsoft documents them under "TDR registry keys". A value that is not set has its default.
_TDR_DEFAULTS = {"TdrLevel": 3, "TdrDelay": 2, "TdrDdiDelay": 5, "TdrLimitCount": 5, "TdrLimitTime": 60}


def _setting(key: str, name: str) -> Any:
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as opened:
            return winreg.QueryValueEx(opened, name)[0]
    except OSError:
        return None


def _drivers() -> dict[str, str]:
    """Return the version of each GPU vendor's driver. AMD's app shows another number than Windows does."""
    found = {}
    for key in (rf"{_DISPLAY_ADAPTERS}\{number:04}" for number in range(_MOST_ADAPTERS)):
        device, version = str(_setting(key, "MatchingDeviceId")).lower(), _setting(key, "DriverVersion")
        vendor = next((vendor for mark, vendor in _VENDORS.items() if mark in device), None)
        if vendor and version:
            in_the_app = _setting(key, "RadeonSoftwareVersion")
            found[vendor] = f"{version} (AMD Software {in_the_app})" if in_the_app else str(version)
    return found


def _tdr_settings() -> dict[str, int]:
    stored = {name: _setting(rf"{_CONTROL}\GraphicsDrivers", name) for name in _TDR_DEFAULTS}
    return {name: value if isinstance(value, int) else _TDR_DEFAULTS[name] for name, value in stored.items()}


def describe() -> dict[str, Any]:
    spec = importlib.util.find_spec("torch")
    versions, drivers = torch_versions(os.path.dirname(spec.origin) if spec and spec.origin else None), _drivers()
    preferred = ("amd", "nvidia") if "rocm" in versions else ("nvidia", "amd")
    vendor = next((vendor for vendor in preferred if vendor in drivers), None)
    build = sys.getwindowsversion().build
    cpu = _setting(r"HARDWARE\DESCRIPTION\System\CentralProcessor\0", "ProcessorNameString")
    return {
        "os": f"Windows {11 if build >= _FIRST_BUILD_OF_11 else 10}, build {build}",
        "cpu": str(cpu or platform.machine()).strip(),
        "memory": win32.memory_status().total,
        "python": platform.python_version(),
        "vendor": vendor,
        "driver": drivers.pop(vendor or "", None),
        "other_driver": next(iter(drivers.values()), None),
        "tdr": _tdr_settings(),
        **versions,
    }


def boot_id() -> str:
    machine = _setting(r"SOFTWARE\Microsoft\Cryptography", "MachineGuid")
    boots = _setting(rf"{_CONTROL}\Session Manager\Memory Management\PrefetchParameters", "BootId")
    return hashlib.sha256(f"{machine} {boots}".encode()).hexdigest()[:32]  # the journal must not name the machine
