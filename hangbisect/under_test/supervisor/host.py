"""A Python that starts before its script is known: the warm host, each of its forks, and a spare.

The host imports torch once and runs no op. One before the fork would start OpenMP's threads or the GPU runtime, and
the child would then hang.
"""

from __future__ import annotations

import atexit
import gc
import json
import os
import pkgutil  # noqa: F401  (runpy would import it in every child that runs a file of the user's)
import sys
import threading
import traceback
import types
import weakref
from typing import Iterator, NoReturn, Sequence

from ..os import processes, starting


def serve(handle: int, preload: Sequence[str]) -> NoReturn:
    """Run as a warm host: import these parts of torch, and then fork for each script."""
    _load(preload)
    device = processes.open_gpu_device(os.getpid())
    scripts = starting.serve_forks(handle, f"importing torch opened {device}" if device else "")
    if preload:
        sys.modules["torch"].default_generator.seed()
    _run_and_exit(scripts)


def run(scripts: str, preload: Sequence[str]) -> NoReturn:
    """Run as a spare that is not a fork. `scripts` holds the arguments of `_run`, as JSON."""
    _load(preload)
    _run_and_exit(scripts)


def _load(preload: Sequence[str]) -> None:
    del sys.path[0]  # our own folder
    gc.disable()  # it would take a quarter of the import's time
    for module in preload:
        __import__(module)
    for finalizer in weakref.finalize._registry:  # type: ignore[attr-defined]
        finalizer.atexit = False  # torch's finalizers would triple the cost of a probe
    gc.freeze()
    gc.enable()


def _run(first: str, later: str | None = None, turns: str | None = None) -> int:
    """Run the file `first`, then `later` for each line in the pipe `turns`, as one script. Return the status."""

    def paths() -> Iterator[str]:
        yield first
        if later and turns:
            with open(turns) as lines:
                yield from (later for _ in lines)

    ours, main = sys.modules["__main__"], types.ModuleType("__main__")
    sys.modules["__main__"] = main
    sys.path.insert(0, os.path.dirname(first))
    try:
        for path in paths():
            sys.argv, main.__file__ = [path], path
            with open(path, "rb") as file:
                code = compile(file.read(), path, "exec", dont_inherit=True)
            exec(code, vars(main))
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.modules["__main__"] = ours  # so that the script's globals are collected, and its files closed
    return 0


def _run_and_exit(scripts: str) -> NoReturn:
    """Exit with only the shutdown steps that a script can notice. Tearing torch down would cost ten probes."""
    our_stdout = os.fstat(1)
    status = _run(*json.loads(scripts))
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        gc.collect()
        sys.stdout.flush()
        sys.stderr.flush()
        if status == 0 and os.path.samestat(our_stdout, os.fstat(1)):
            os.write(1, b"[leaving] %d\n" % os.getpid())
    finally:
        os._exit((status + 2**31) % 2**32 - 2**31)  # as a C int
