"""Starting the tracer in each Python of the program, once the program itself imports torch.

Importing torch any earlier would come before the flags that the program sets for it.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import importlib.util
import json
import os
import platform
import signal
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

from ..common import secrets, trace_files
from ..common.ring import Ring
from ..os import linux, system
from .last_words import LastWords

Execute = Callable[[ModuleType], None]
_setup_globals: dict[str, Any] = {}  # kept, and with them any kernels that the setup registers


class _ImportHooks:
    """A finder that finds nothing itself, and wraps the running of some modules."""

    def __init__(self) -> None:
        self._wrappers: dict[str, Callable[[Execute, ModuleType], None]] = {}
        self._finding = threading.local()
        sys.meta_path.insert(0, self)

    def around(self, name: str, wrapper: Callable[[Execute, ModuleType], None]) -> None:
        if name in sys.modules:
            wrapper(lambda module: None, sys.modules[name])
        else:
            self._wrappers[name] = wrapper

    def after(self, name: str, then: Callable[[ModuleType], None]) -> None:
        def wrapper(execute: Execute, module: ModuleType) -> None:
            execute(module)
            then(module)

        self.around(name, wrapper)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._wrappers or name in sys.modules or getattr(self._finding, "now", False):
            return None
        self._finding.now = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.now = False
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._wrappers[name], spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]


class _Tracing:
    def __init__(self, config: trace_files.Config) -> None:
        self._config = config
        self._enter_mode: Callable[[], None] | None = None
        self._threads_at_fork: list[str] = []
        self._dump: int | None = None
        self._last_words = LastWords(config.folder)
        self._imports = _ImportHooks()
        self._introduce_process()
        os.register_at_fork(before=self._count_threads, after_in_child=self._introduce_process)
        threading.setprofile(self._on_call)
        sys.setprofile(self._on_call)  # in case it is another thread that imports torch
        self._imports.after("multiprocessing.process", self._last_words.hear_workers)
        self._imports.around("torch", self._import_torch)

    def _on_call(self, *_: object) -> None:
        """A profile function, since only a thread itself can enter a dispatch mode."""
        if self._enter_mode:
            sys.setprofile(None)
            self._enter_mode()

    def _count_threads(self) -> None:
        others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
        self._threads_at_fork = [thread.name for thread in others if not thread.name.startswith("hangbisect")]

    def _introduce_process(self) -> None:
        folder = self._config.folder
        linux.allow_sampling_by(self._config.supervisor)
        fields = {
            "parent": os.getppid(),
            "rank": os.environ.get("RANK"),
            "forked_beside": self._threads_at_fork[:8],
        }
        trace_files.log_event(folder, "began", needed=False, **fields)
        with contextlib.suppress(OSError):
            own = os.open(
                os.path.join(folder, f"{trace_files.DUMP}{os.getpid()}"),
                os.O_WRONLY | os.O_CREAT | os.O_APPEND,
                0o666,
            )
            if self._dump is None:
                self._dump = own
                faulthandler.enable(own)
                faulthandler.register(signal.SIGURG, own)  # a signal that harms no process that ignores it
            else:
                os.dup2(own, self._dump, inheritable=False)
                os.close(own)

    def _describe_program(self) -> None:
        """The interpreter and the flags that a replay needs. The program may have set some itself."""
        seal = secrets.of_this_process().seal_variable
        flags = {name: seal(name, value) for name, value in os.environ.items() if name in self._config.flags}
        path = os.path.join(self._config.folder, trace_files.PROGRAM)
        torch_folder = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", ""))
        facts = {"python": platform.python_version(), **system.torch_versions(torch_folder)}
        with contextlib.suppress(OSError):
            with open(f"{path}.{os.getpid()}", "w", encoding="utf-8") as file:
                json.dump({"python": sys.executable, "flags": flags, "facts": facts}, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, path)

    def _import_torch(self, execute: Execute, torch: ModuleType) -> None:
        if sys.getprofile() == self._on_call:
            sys.setprofile(None)
        ring = Ring(self._config.folder, trace_files.OPS)
        slot = ring.begin(json.dumps({"op": trace_files.IMPORT}).encode())
        self._describe_program()
        try:
            execute(torch)
            self._arm(torch, ring)
        finally:
            ring.end(slot)

    def _arm(self, torch: ModuleType, ring: Ring) -> None:
        from . import composite, inspections, mode, triton_kernels
        from .recorder import Recorder

        recorder = Recorder(self._config, ring, self._describe_program, inspections.inspection_for(self._config))
        _run_setup(self._config, torch)

        def blame_a_composite(error: BaseException) -> None:
            call = None if str(error) == recorder.last_error else composite.failed_call(error)
            if call:
                recorder.log_failed_call(*call, error)

        mode.stay_out_of_jit_traces()
        self._last_words.before = blame_a_composite
        for name in triton_kernels.LAUNCHERS:
            self._imports.after(name, functools.partial(triton_kernels.wrap_launcher, recorder))
        self._imports.after("torch.distributed.distributed_c10d", recorder.collectives.notice_joins)
        self._enter_mode = functools.partial(mode.enter, recorder)
        self._enter_mode()


def _run_setup(config: trace_files.Config, torch: ModuleType) -> None:
    if config.setup is not None:
        _setup_globals.update(__name__="__main__", torch=torch)
        exec(compile(config.setup, "<setup>", "exec", dont_inherit=True), _setup_globals)


def install(config_path: str) -> None:
    with open(config_path, encoding="utf-8") as file:
        config = trace_files.Config(**json.load(file))
    if config.only_setup:
        _ImportHooks().after("torch", functools.partial(_run_setup, config))
    else:
        _Tracing(config)
