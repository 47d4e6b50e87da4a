"""Running a command as a user would, with its time and its own peak memory."""

import contextlib
import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

TOOL = (sys.executable, "-m", "hangbisect")


def tool_in(checkout):
    """The command that runs another checkout's hangbisect, under this Python."""
    first = f"import sys; sys.path.insert(0, {str(Path(checkout).absolute())!r})"
    return sys.executable, "-c", f"{first}; import runpy; runpy.run_module('hangbisect', run_name='__main__')"


@dataclass(frozen=True)
class Measured:
    seconds: float
    megabytes: float  # of this one process: rusage would count its children too
    out: str


def measured(*argv, folder, code=0):
    out, began, peak = Path(folder, "stdout"), time.monotonic(), 0
    with (
        out.open("w") as file,
        Path(folder, "stderr").open("w") as narration,
        subprocess.Popen(list(map(str, argv)), stdout=file, stderr=narration) as process,
    ):
        while process.poll() is None:
            with contextlib.suppress(OSError, TypeError):
                peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
    if process.returncode != code:
        sys.exit(f"{argv} exited with {process.returncode}:\n{Path(folder, 'stderr').read_text()[-2000:]}")
    return Measured(time.monotonic() - began, peak * 1024 / 1e6, out.read_text())


def journal(run):
    return [json.loads(line) for line in Path(run, "journal.jsonl").read_text().splitlines()]
