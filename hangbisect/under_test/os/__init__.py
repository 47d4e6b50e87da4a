"""The one interface to the operating system: `interface.py` says what each of these names does.

Another system is another package beside `linux`, chosen here. Nothing else names a system.
"""

import sys

from . import interface

if sys.platform != "linux":
    raise SystemExit("hangbisect runs on Linux or WSL2 only.")

from . import linux as _system

descriptors: interface.Descriptors = _system.descriptors
disk: interface.Disk = _system.disk
exits: interface.Exits = _system.exits
foreground: interface.Foreground = _system.foreground
hardware: interface.Hardware = _system.hardware
inspection: interface.Inspection = _system.inspection
pipes: interface.Pipes = _system.pipes
processes: interface.Processes = _system.processes
starting: interface.Starting = _system.starting
system_log: interface.SystemLog = _system.system_log
this_process: interface.ThisProcess = _system.this_process
