"""What is done around an op besides recording it: checking its result, and saving its inputs."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from typing import TYPE_CHECKING, Any, Callable

from ..common import trace_files
from ..os import this_process
from .recorder import Inspect

if TYPE_CHECKING:
    from ..checks.checker import Checker

__tracebackhide__ = True  # so that pytest places an op's error in the program
_MOST_KEPT = 16


def inspection_for(config: trace_files.Config) -> tuple[Inspect | None, Checker | None]:
    """Return the function to run each op through for `--check` or `--save-inputs`, and the checker, if any."""
    values = _BadValues(config.folder)
    check, checker = _checking(values) if config.check else (None, None)
    return _saving(config.folder, config.save, check, values) if config.save else check, checker


class _BadValues:
    """Keeps on disk the bad values that have not proved harmless.

    The rest are dropped: some programs mask a NaN every step.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._unresolved: dict[int, dict[str, Any]] = {}
        this_process.after_fork_in_child(self._unresolved.clear)

    @property
    def has_a_wrong_one(self) -> bool:
        return any(value["kind"] == "wrong" for value in list(self._unresolved.values()))

    def report(self, event: dict[str, Any]) -> None:
        if event["event"] == "value":
            self._unresolved[event["id"]] = {**event, "pid": os.getpid(), "time": time.monotonic()}
        elif event["event"] == "harmless":
            self._unresolved.pop(event["id"], None)
        if event["event"] == "reference" or event.get("kind") == "wrong":
            trace_files.log_event(self._folder, **event)
        if event["event"] != "reference":
            self._write()

    def _write(self) -> None:
        path = os.path.join(self._folder, f"{trace_files.VALUES}{os.getpid()}")
        with contextlib.suppress(OSError):
            with open(f"{path}.{threading.get_ident()}", "wb") as file:
                kept = list(self._unresolved.values())[:_MOST_KEPT]
                file.writelines(trace_files.encoded(value) + b"\n" for value in kept)
            os.replace(file.name, path)


def _checking(values: _BadValues) -> tuple[Inspect, Checker]:
    from ..checks.checker import Checker

    checker = Checker(values.report)

    def check(func: Any, args: Any, kwargs: Any, is_new: bool, record: bytes, launch: Callable[[], Any]) -> Any:
        return checker.run(func, args, kwargs, is_new, lambda: {"call": json.loads(record)}, launch)

    return check, checker


def _saving(folder: str, wanted: dict[str, Any], check: Inspect | None, values: _BadValues) -> Inspect:
    """Return an inspection that saves the wanted call's inputs each time, so that the failing call's remain."""
    from ..checks.saving import save_inputs

    def save(func: Any, args: Any, kwargs: Any, is_new: bool, record: bytes, launch: Callable[[], Any]) -> Any:
        if str(func) == wanted["op"] and not values.has_a_wrong_one:
            described = json.loads(record)
            if all(described.get(name) == value for name, value in wanted.items()):
                why = save_inputs(os.path.join(folder, f"{trace_files.INPUTS}{os.getpid()}"), func, args, kwargs)
                if why:
                    trace_files.log_event(folder, "unsaved", needed=False, why=why)
        return check(func, args, kwargs, is_new, record, launch) if check else launch()

    return save
