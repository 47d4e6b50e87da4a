"""The one interface to the operating system: `interface.py` says what each of these names does.

Each system is a package, chosen here.
"""

import sys

from . import exits as exits
from . import interface

if sys.platform == "linux":
    from . import linux as _system
elif sys.platform == "win32":
    from . import windows as _system
else:
    raise SystemExit("hangbisect runs on Linux and Windows only.")

descriptors: interface.Descriptors = _system.descriptors
disk: interface.Disk = _system.disk
foreground: interface.Foreground = _system.foreground
hardware: interface.Hardware = _system.hardware
inspection: interface.Inspection = _system.inspection
pipes: interface.Pipes = _system.pipes
processes: interface.Processes = _system.processes
shell: interface.Shell = _system.shell
starting: interface.Starting = _system.starting
system_log: interface.SystemLog = _system.system_log
this_process: interface.ThisProcess = _system.this_process
