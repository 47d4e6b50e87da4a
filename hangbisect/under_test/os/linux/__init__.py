"""Linux and WSL2. `../interface.py` says what each module's functions do."""

from . import disk, exits, hardware, pipes, processes, starting, system_log, this_process

__all__ = ["disk", "exits", "hardware", "pipes", "processes", "starting", "system_log", "this_process"]

allow_sampling_by = this_process.allow_sampling_by  # an old name, until its last user has moved
