"""Processes that run the first part of a script, and wait for the rest: spares, and the one that cases share."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from typing import Callable, Mapping, Sequence

from ..common.protocol import ProcessState, RunScript, SpareKind
from ..os import processes, starting
from .pythons import Pythons

# An exception ends a shared process, just as it would end the script.
_GO_ON = '\n__import__("sys").stderr.flush(); print("[done] 0", flush=True)\n'
_END = "\nraise SystemExit\n"
# About how much of the machine's memory a Python with torch and a started GPU takes, with room to spare.
_BYTES_FOR_A_SPARE = 2 * 2**30


class WaitingProcess:
    def __init__(self, home: str, pythons: Pythons, kind: SpareKind, env: Mapping[str, str]) -> None:
        self.kind, self._pythons = kind, pythons
        self.folder = tempfile.mkdtemp(prefix="probe-", dir=home)
        self.scripts = [os.path.join(self.folder, name) for name in ("repro-opening.py", "repro.py")]
        self.is_used = False
        self._has_opened = bool(kind.opening)
        self._turns = starting.line_pipe(self.folder)
        write_script(self.scripts[0], kind.opening)
        parts = [*self.scripts, self._turns.path]
        self.child = pythons.start_in_parts(parts, env, fork=kind.fork, preload=kind.preload)

    @property
    def is_alive(self) -> bool:
        return self.child.poll() is None

    @property
    def may_have_started_the_device(self) -> bool:
        return self._has_opened or processes.open_gpu_device(self.child.pid) is not None

    def run(self, request: RunScript) -> None:
        """Have the waiting process run the script, skipping the opening if it has already run that."""
        # Blank lines stand for the opening, so that a traceback has the repro's line numbers.
        opening = "\n" * request.opening.count("\n") if self._has_opened else request.opening
        write_script(self.scripts[1], f"{opening}\n{request.work}{_GO_ON if request.share else _END}")
        self._has_opened = self.is_used = True
        self._turns.send_line()

    def end(self) -> ProcessState | None:
        """Kill the process and its descendants. Return one that survives, if any."""
        survivor = self.child.kill()
        self.close()
        return survivor

    def close(self) -> None:
        """Release the process's pipes and folder, once it has been killed."""
        self._pythons.release(self.child)
        self._turns.close()
        shutil.rmtree(self.folder, ignore_errors=True)


class SparePool:
    def __init__(self, start: Callable[[SpareKind], WaitingProcess]) -> None:
        self._start = start
        self._spares: list[WaitingProcess] = []  # oldest first

    @property
    def is_empty(self) -> bool:
        return not self._spares

    @property
    def has_several_lingering(self) -> bool:
        return sum(spare.is_used for spare in self._spares) > 1

    @property
    def room(self) -> int:
        """How many more spares fit in memory. The existing ones may still be growing, as may the running case."""
        return max(0, starting.free_memory() // _BYTES_FOR_A_SPARE - len(self._spares) // 2 - 1)

    def _unused(self, kind: SpareKind) -> list[WaitingProcess]:
        return [spare for spare in self._spares if spare.kind == kind and not spare.is_used]

    def take(self, kind: SpareKind) -> WaitingProcess | None:
        """Hand over the oldest spare of this kind. One that has died is no case's fault, and is dropped."""
        self.end(lambda spare: not spare.is_alive)
        spare = next(iter(self._unused(kind)), None)
        if spare:
            self._spares.remove(spare)
        return spare

    def retire(self, spare: WaitingProcess) -> None:
        """Take back a spare that has run its case. It is kept until the system has released its GPU."""
        self._spares.append(spare)

    def fill(self, wanted: Sequence[tuple[SpareKind, int]]) -> None:
        """Start the wanted spares that are missing, as far as memory allows."""
        missing = [kind for kind, count in wanted for _ in range(count - len(self._unused(kind)))]
        if missing:
            self._spares += map(self._start, missing[: self.room])

    def end_all_but(self, wanted: Sequence[tuple[SpareKind, int]]) -> None:
        kept = [spare for kind, count in wanted for spare in self._unused(kind)[:count]]
        self.end(lambda spare: spare not in kept and not (wanted and spare.is_used))

    def end(self, is_to_go: Callable[[WaitingProcess], bool] = lambda spare: True) -> ProcessState | None:
        """Kill the spares that `is_to_go` selects. Return a process that survives, if any."""
        going = list(filter(is_to_go, self._spares))
        self._spares = [spare for spare in self._spares if spare not in going]
        survivors = [spare.end() for spare in reversed(going)]  # the youngest has the least to tear down
        return next(filter(None, survivors), None)


def write_script(path: str, text: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)  # ext4 would flush a file to disk that is truncated and rewritten
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)
