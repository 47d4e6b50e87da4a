"""What is done around an op besides recording it: checking its result, and saving its inputs."""

from __future__ import annotations

import json
import os
from typing import Any, Callable

from . import layout
from .recorder import Inspect


def inspection_for(config: layout.Config) -> Inspect | None:
    found_wrong: list[bool] = []
    call = _checking(config.folder, lambda: found_wrong.append(True)) if config.check else None
    return _saving(config.folder, config.save, call, lambda: bool(found_wrong)) if config.save else call


def _checking(folder: str, on_wrong: Callable[[], None]) -> Inspect:
    from ..values.checker import Checker

    def report(event: dict[str, Any]) -> None:
        if event.get("kind") == "wrong":
            on_wrong()
        layout.log_event(folder, **event)

    checker = Checker(report)

    def call(func: Any, args: Any, kwargs: Any, is_new: bool, record: bytes) -> Any:
        return checker.run(func, args, kwargs, is_new, lambda: {"call": json.loads(record)})

    return call


def _saving(
    folder: str, wanted: dict[str, Any], inner: Inspect | None, has_gone_wrong: Callable[[], bool]
) -> Inspect:
    """Each call from the suspect's place replaces the file, so the last to be saved is the one that fails."""
    from ..values.saving import save_inputs

    def call(func: Any, args: Any, kwargs: Any, is_new: bool, record: bytes) -> Any:
        if str(func) == wanted["op"] and not has_gone_wrong():
            described = json.loads(record)
            if all(described.get(name) == value for name, value in wanted.items()):
                why = save_inputs(os.path.join(folder, f"{layout.INPUTS}{os.getpid()}"), func, args, kwargs)
                if why:
                    layout.log_event(folder, "unsaved", needed=False, why=why)
        return inner(func, args, kwargs, is_new, record) if inner else func(*args, **kwargs)

    return call
