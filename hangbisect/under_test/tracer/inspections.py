"""What is done around an op besides recording it: checking its result, and saving its inputs."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from typing import Any, Callable

from ..common import trace_files
from .recorder import Inspect

_MOST_KEPT = 16


def inspection_for(config: trace_files.Config) -> Inspect | None:
    values = _BadValues(config.folder)
    check = _checking(values) if config.check else None
    return _saving(config.folder, config.save, check, values) if config.save else check


class _BadValues:
    """A program may make a NaN and mask it in every step, so only those that stand are kept on disk."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._standing: dict[int, dict[str, Any]] = {}
        os.register_at_fork(after_in_child=self._standing.clear)

    @property
    def has_a_wrong_one(self) -> bool:
        return any(value["kind"] == "wrong" for value in list(self._standing.values()))

    def report(self, event: dict[str, Any]) -> None:
        if event["event"] == "value":
            self._standing[event["id"]] = {**event, "pid": os.getpid(), "time": time.monotonic()}
        elif event["event"] == "forgiven":
            self._standing.pop(event["id"], None)
        if event["event"] == "reference" or event.get("kind") == "wrong":
            trace_files.log_event(self._folder, **event)
        if event["event"] != "reference":
            self._write()

    def _write(self) -> None:
        path = os.path.join(self._folder, f"{trace_files.VALUES}{os.getpid()}")
        with contextlib.suppress(OSError):
            with open(f"{path}.{threading.get_ident()}", "w", encoding="utf-8") as file:
                file.writelines(json.dumps(value) + "\n" for value in list(self._standing.values())[:_MOST_KEPT])
            os.replace(file.name, path)


def _checking(values: _BadValues) -> Inspect:
    from ..checks.checker import Checker

    checker = Checker(values.report)

    def check(func: Any, args: Any, kwargs: Any, is_new: bool, record: bytes, launch: Callable[[], Any]) -> Any:
        return checker.run(func, args, kwargs, is_new, lambda: {"call": json.loads(record)}, launch)

    return check


def _saving(folder: str, wanted: dict[str, Any], check: Inspect | None, values: _BadValues) -> Inspect:
    """Each call from the suspect's place replaces the file, so the last to be saved is the one that fails."""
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
