"""A trace's folder, from our side: preparing it, watching it, and reading what the program left."""

import contextlib
import json
import mmap
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from hangbisect.store.journal import cannot_write, sync_folder
from hangbisect.supervisor import processes
from hangbisect.tracer import ring

_STARTUP = Path(ring.__file__).parent / "startup"
_MOST_IDLE_RINGS = 8
# An op that raised is to blame only if the program did little more before it failed.
_OPS_AFTER_AN_ERROR = 32


class Call(msgspec.Struct, frozen=True):
    """One recorded op. `args` is None if they did not fit in the record."""

    op: str
    launches: bool = False
    lines: tuple[str, ...] = ()  # that called it, innermost first
    args: list[Any] | None = None
    kwargs: dict[str, Any] = {}
    backends: list[str] = []  # of attention, that were switched on
    state: int = ring.DONE
    began: float = 0.0
    error: str | None = None

    @property
    def line(self) -> str | None:
        return self.lines[0] if self.lines else None


class Program(msgspec.Struct, frozen=True):
    python: str | None = None
    flags: dict[str, str] = {}


class Recording:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def prepare(self, flag_names: Iterable[str], setup: str | None) -> dict[str, str]:
        """Begin afresh. Returns the environment that makes a Python record here."""
        try:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir()
            (self.folder / ring.CONFIG).write_text(json.dumps({"flags": sorted(flag_names), "setup": setup}))
            (self.folder / ring.CASES).touch()
            (self.folder / ring.STACK).touch()
        except OSError as error:
            raise cannot_write(self.folder, error) from None
        sync_folder(self.folder)
        sync_folder(self.folder.parent)
        path = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
        return {"HANGBISECT_TRACE": str(self.folder), "PYTHONPATH": path}

    def overdue(self, timeout: float, startup: float) -> bool:
        """Whether a live process has had an op in flight for too long."""
        idle = []
        for path in self._rings():
            flying = list(_calls(path, only=ring.IN_FLIGHT))
            if processes.describe(int(path.name.partition("-")[2])):
                if any(time.monotonic() - c.began > (startup if c.op == ring.IMPORT else timeout) for c in flying):
                    return True
            elif not flying:
                idle.append(path)
        # A program may start any number of processes, and the folder must not grow with them.
        for path in sorted(idle, key=os.path.getmtime)[:-_MOST_IDLE_RINGS]:
            path.unlink()
        return False

    def cases(self) -> list[Call]:
        """Each distinct case, in the order in which it first ran."""
        calls = []
        for line in (processes.read(str(self.folder / ring.CASES)) or "").splitlines():
            began, _, record = line.partition(" ")
            with contextlib.suppress(ValueError, msgspec.DecodeError):  # a power cut tears the last line
                calls.append(replace(msgspec.json.decode(record, type=Call), began=float(began)))
        return calls

    def last_ops(self, *, after_power_cut: bool = False) -> tuple[list[Call], Call | None]:
        """The ops up to the one that is to blame, and that one if there is one."""
        rings = [sorted(_calls(path), key=lambda call: call.began) for path in self._rings()]
        flying = [(call, calls) for calls in rings for call in calls if call.state == ring.IN_FLIGHT]
        raised = [(c, calls) for calls in rings for c in calls[-_OPS_AFTER_AN_ERROR:] if c.state == ring.RAISED]
        blamed = min(flying, key=_began, default=None) or max(raised, key=_began, default=None)
        if after_power_cut and (cases := self.cases()) and (not blamed or blamed[0].began < cases[-1].began):
            blamed = cases[-1], cases  # the rings were not synced, and what is left of them is older
        if blamed is None:
            return max(rings, key=lambda calls: calls[-1].began if calls else 0, default=[]), None
        suspect, calls = blamed
        return [call for call in calls if call.began <= suspect.began], suspect

    def program(self) -> Program:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((self.folder / ring.PROCESS).read_bytes(), type=Program)
        return Program()

    def stack(self) -> str:
        return processes.read(str(self.folder / ring.STACK)) or ""

    def _rings(self) -> list[Path]:
        return list(self.folder.glob("ring-*"))


def _began(blamed: tuple[Call, list[Call]]) -> float:
    return blamed[0].began


def _calls(path: Path, only: int | None = None) -> Iterator[Call]:
    """A slot that is being written, or a ring that is being made, is passed over."""
    with (
        contextlib.suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory,
    ):
        for slot in range(0, len(memory) - ring.SLOT_BYTES + 1, ring.SLOT_BYTES):
            state, length, _, began = ring.HEADER.unpack_from(memory, slot)
            if state and only in (None, state):
                data = memory[slot + ring.HEADER.size : slot + ring.HEADER.size + length]
                record, _, error = data.decode(errors="replace").partition("\n")
                with contextlib.suppress(msgspec.DecodeError):
                    call = msgspec.json.decode(record, type=Call)
                    yield replace(call, state=state, began=began, error=error.partition("\n")[0] or None)
