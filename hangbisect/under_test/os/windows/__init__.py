"""64-bit Windows 10 and later. `../interface.py` says what each module's functions do."""

from . import (
    descriptors,
    disk,
    foreground,
    hardware,
    inspection,
    pipes,
    processes,
    shell,
    starting,
    system_log,
    this_process,
)

__all__ = [
    "descriptors",
    "disk",
    "foreground",
    "hardware",
    "inspection",
    "pipes",
    "processes",
    "shell",
    "starting",
    "system_log",
    "this_process",
]
