"""The warm host: imports torch once, runs no op, and forks for each probe.

An op before the fork would start OpenMP's threads or the GPU runtime, and the child would then hang.
"""

from __future__ import annotations

import atexit
import gc
import os
import pkgutil  # noqa: F401  (runpy would import it in every child)
import runpy
import sys
import threading
import traceback
import weakref
from typing import NoReturn

from ..os import processes, starting


def serve(handle: int, script: str, preload: bool) -> None:
    """Import torch if asked to, and then run whatever is in the file `script` in each fork."""
    sys.path[0] = os.path.dirname(script)
    gc.disable()  # it would take a quarter of the import's time
    torch = __import__("torch") if preload else None
    device = processes.open_gpu_device(os.getpid())
    for finalizer in weakref.finalize._registry:  # type: ignore[attr-defined]
        finalizer.atexit = False  # torch's own, which would triple the cost of a probe
    gc.freeze()
    gc.enable()
    starting.serve_forks(handle, f"importing torch opened {device}" if device else "")
    if hasattr(torch, "default_generator"):
        torch.default_generator.seed()  # type: ignore[union-attr]
    _finish(_run(script))


def _run(script: str) -> int:
    sys.argv = [script]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _finish(status: int) -> NoReturn:
    """Exit with only the steps that a script can notice. Tearing torch down would cost ten probes."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        gc.collect()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status & 0xFF)
