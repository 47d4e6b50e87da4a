"""Linux and WSL2. `../interface.py` says what each module's functions do."""

from . import (
    descriptors,
    disk,
    exits,
    foreground,
    hardware,
    inspection,
    pipes,
    processes,
    starting,
    system_log,
    this_process,
)

__all__ = [
    "descriptors",
    "disk",
    "exits",
    "foreground",
    "hardware",
    "inspection",
    "pipes",
    "processes",
    "starting",
    "system_log",
    "this_process",
]
