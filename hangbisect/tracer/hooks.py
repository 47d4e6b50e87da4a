"""Starting the tracer once the program itself imports torch, and in every thread.

Importing torch any earlier would come before the flags that the program sets for it.
"""

from __future__ import annotations

import faulthandler
import importlib.util
import json
import os
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

from . import ring


class _Hooks:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.enter_mode: Callable[[], None] | None = None
        self._finding = False

    def on_call(self, *_: object) -> None:
        """A profile function. A dispatch mode belongs to one thread, and only that thread can enter it."""
        if self.enter_mode:
            sys.setprofile(None)
            self.enter_mode()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._finding or self.enter_mode:
            return None
        self._finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            real = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._import(real, module)
        return spec  # type: ignore[no-any-return]

    def _import(self, real: Callable[[ModuleType], None], module: ModuleType) -> None:
        if sys.getprofile() == self.on_call:
            sys.setprofile(None)
        record = ring.Ring(self.folder)
        slot = record.begin(json.dumps({"op": ring.IMPORT}).encode())
        self._describe_process()
        try:
            real(module)
        finally:
            record.end(slot)
        self.arm(record)

    def _config(self) -> Any:
        with open(os.path.join(self.folder, ring.CONFIG), encoding="utf-8") as file:
            return json.load(file)

    def _describe_process(self) -> None:
        """The interpreter and the flags that a replay needs. The program may have set some itself."""
        names = self._config()["flags"]
        flags = {name: value for name, value in os.environ.items() if name in names}
        partial = os.path.join(self.folder, f"{ring.PROCESS}.{os.getpid()}")
        with open(partial, "w", encoding="utf-8") as file:
            json.dump({"python": sys.executable, "flags": flags}, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, os.path.join(self.folder, ring.PROCESS))
        faulthandler.enable(os.open(os.path.join(self.folder, ring.STACK), os.O_WRONLY | os.O_APPEND))

    def arm(self, record: ring.Ring) -> None:
        from . import tracer

        setup = self._config()["setup"]
        if setup is not None:
            exec(
                compile(setup, "<setup>", "exec", dont_inherit=True),
                {"__name__": "__main__", "torch": tracer.torch},
            )
        self.enter_mode = tracer.Recorder(self.folder, record, self._describe_process).enter_mode
        self.enter_mode()


def install(folder: str) -> None:
    hooks = _Hooks(folder)
    threading.setprofile(hooks.on_call)
    if "torch" in sys.modules:
        hooks.arm(ring.Ring(folder))
    else:
        sys.meta_path.insert(0, hooks)
        sys.setprofile(hooks.on_call)  # in case it is another thread that imports torch
