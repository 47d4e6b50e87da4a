"""Starting the tracer in each Python of the program, once the program itself imports torch.

Importing torch any earlier would come before the flags that the program sets for it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import os
import platform
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

from ..common import secrets, trace_files
from ..common.flag_names import is_among
from ..common.ring import Ring
from ..common.torch_version import torch_versions
from ..os import this_process
from . import signal_handlers
from .exit_recorder import ExitRecorder
from .signal_handlers import uninterrupted
from .stack_dumps import StackDumps
from .threads import Threads

Execute = Callable[[ModuleType], None]
_setup_globals: dict[str, Any] = {}  # kept alive, along with any kernels that the setup registers


class _ImportHooks:
    """An import hook that wraps the execution of some modules, and finds no modules itself."""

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
        self._threads_at_fork: list[str] = []
        self._exit_recorder = ExitRecorder(config.folder)
        self._imports = _ImportHooks()
        self._threads = Threads()
        self._dumps = StackDumps(config.folder)
        signal_handlers.wrap_handlers(self._dumps.note_handler)
        self._introduce_process()
        this_process.before_fork(self._count_threads)
        this_process.after_fork_in_child(self._introduce_process)
        this_process.after_fork_in_child(self._dumps.open_for_this_process)
        self._imports.after("multiprocessing.process", self._exit_recorder.hook_workers)
        self._imports.after("multiprocessing.pool", self._exit_recorder.hook_pools)
        self._imports.after("_pytest.runner", functools.partial(self._exit_recorder.hook_pytest, config.watched))
        self._imports.around("torch", self._import_torch)

    def _count_threads(self) -> None:
        others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
        self._threads_at_fork = [thread.name for thread in others if not thread.name.startswith("hangbisect")]

    def _introduce_process(self) -> None:
        folder = self._config.folder
        this_process.allow_sampling_by(self._config.supervisor)
        fields = {
            "parent": os.getppid(),
            "rank": os.environ.get("RANK"),
            "forked_beside": self._threads_at_fork[:8],
        }
        trace_files.log_event(folder, "began", needed=False, **fields)

    def _describe_program(self) -> None:
        """Save the interpreter and the flags that a replay needs. The program may have set some itself."""
        seal = secrets.of_this_process().seal_variable
        flags = {
            name: seal(name, value) for name, value in os.environ.items() if is_among(name, self._config.flags)
        }
        path = os.path.join(self._config.folder, trace_files.PROGRAM)
        torch_folder = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", ""))
        facts = {"python": platform.python_version(), **torch_versions(torch_folder)}
        active = getattr(sys, "hangbisect_workarounds", [])
        with contextlib.suppress(OSError):
            with open(f"{path}.{os.getpid()}", "w", encoding="utf-8") as file:
                json.dump({"python": sys.executable, "flags": flags, "facts": facts, "workarounds": active}, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, path)

    def _import_torch(self, execute: Execute, torch: ModuleType) -> None:
        self._threads.stop_waiting()
        ring = uninterrupted(Ring, self._config.folder, trace_files.OPS)
        slot = ring.begin(trace_files.encoded({"op": trace_files.IMPORT}))
        try:
            uninterrupted(self._describe_program)
            execute(torch)
            enter_mode = uninterrupted(self._prepare, ring)
            _run_setup(self._config, torch)
            self._threads.enter_from_now_on(enter_mode)
        finally:
            ring.end(slot)

    def _prepare(self, ring: Ring) -> Callable[[], None]:
        """Hook into torch, and return the function that starts recording a thread's ops."""
        from . import compiler, composite, inspections, mode, regions, triton_kernels
        from .kernels import Kernels
        from .recorder import Recorder

        inspect, checker = inspections.inspection_for(self._config)
        recorder = Recorder(self._config, ring, self._describe_program, inspect)
        kernels = Kernels(recorder)

        def blame_a_composite(error: BaseException) -> None:
            call = None if str(error) == recorder.last_error else uninterrupted(composite.failed_call, error)
            if call:
                func, args, kwargs, caller = call
                recorder.log_failed_call(func, args, kwargs, caller, error)

        mode.stay_out_of_jit_traces()
        mode.stay_out_of_constructors()
        recorder.streams.notice_captures()
        self._exit_recorder.before = blame_a_composite
        for name in triton_kernels.LAUNCHERS:
            self._imports.after(name, functools.partial(triton_kernels.wrap_launcher, kernels))
        kernels.notice_replays()
        if compiler.is_supported():
            notice_regions = functools.partial(regions.notice_regions, recorder, checker)
            self._imports.after("torch._dynamo.output_graph", notice_regions)
            self._imports.after("torch._inductor.codecache", kernels.notice_cpp_kernels)
            if checker:
                from .region_checks import compare_inductors_graphs

                compare = functools.partial(compare_inductors_graphs, kernels, checker)
                self._imports.after("torch._inductor.compile_fx", compare)
        self._imports.after("torch.distributed.distributed_c10d", recorder.collectives.notice_joins)
        if compiler.needs_adapting():
            self._imports.after("torch._dynamo", functools.partial(compiler.adapt_older_compiler, mode.TracingMode))
        return functools.partial(mode.enter, recorder)


def _run_setup(config: trace_files.Config, torch: ModuleType) -> None:
    if config.setup is not None:
        _setup_globals.update(__name__="__main__", torch=torch)
        exec(compile(config.setup, "<setup>", "exec", dont_inherit=True), _setup_globals)


def install(config_path: str) -> None:
    """Start tracing this process, as the `Config` in that file says."""
    if sys.argv[1:2] == ["--"] and trace_files.is_a_workaround(sys.argv[0]):
        return  # it only starts the program, and on Windows would be taken for its main process
    secrets.follow_environment(config_path)
    with open(config_path, encoding="utf-8") as file:
        config = trace_files.Config(**json.load(file))
    if config.only_setup:
        _ImportHooks().after("torch", functools.partial(_run_setup, config))
    else:
        _Tracing(config)
