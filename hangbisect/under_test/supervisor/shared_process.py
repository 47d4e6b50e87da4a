"""One process in which scripts run one after another, until the first of them fails."""

from __future__ import annotations

import contextlib
import os
from typing import Callable

from ..os import starting
from ..os.interface import Child

# An exception ends it, just as it would end the script. The globals stay, so the opening runs only once.
_DRIVER = """\
def serve(turns, path):
    import sys
    scope = {{"__name__": "__main__", "__file__": path}}
    for _ in open(turns):
        with open(path, encoding="utf-8") as file:
            code = compile(file.read(), path, "exec")
        exec(code, scope)
        sys.stderr.flush()
        print("[done] 0", flush=True)

serve({turns!r}, {script!r})
"""


class SharedProcess:
    def __init__(self, script: str, start: Callable[[], Child]) -> None:
        """`start` runs whatever is in the file `script` in a new process."""
        self._script = script
        self._turns = starting.line_pipe(os.path.dirname(script))
        with open(script, "w", encoding="utf-8") as file:
            file.write(_DRIVER.format(turns=self._turns.path, script=self.case_script))
        self.child = start()
        self._has_opened = False

    @property
    def case_script(self) -> str:
        return os.path.join(os.path.dirname(self._script), "shared.py")

    def run(self, opening: str, work: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.case_script)  # ext4 would write a file to disk that is cut and written again
        with open(self.case_script, "w", encoding="utf-8") as file:
            # Blank lines stand for the opening, so that a traceback has the repro's line numbers.
            file.write(("\n" * opening.count("\n") if self._has_opened else opening) + "\n" + work)
        self._has_opened = True
        self._turns.send_line()

    def close(self) -> None:
        self.child.kill()
        self._turns.close()
