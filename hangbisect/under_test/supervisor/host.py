"""The warm host: imports torch once, runs no op, and forks for each probe.

An op before the fork would start OpenMP's threads or the GPU runtime, and the child would then hang.
"""

from __future__ import annotations

import array
import atexit
import gc
import os
import pkgutil  # noqa: F401  (runpy would import it in every child)
import runpy
import socket
import sys
import threading
import traceback
import weakref
from typing import NoReturn

from ..os import linux

_GPU_DEVICES = ("/dev/kfd", "/dev/dri/", "/dev/nvidia", "/dev/dxg")


def serve(fd: int, script: str, preload: bool) -> None:
    """Answer "ready" or an objection, then for each pair of pipes a pid and, later, a status."""
    channel, supervisor = socket.socket(fileno=fd), os.getppid()
    sys.path[0] = os.path.dirname(script)
    gc.disable()  # it would take a quarter of the import's time
    torch = __import__("torch") if preload else None
    held = [path for path in linux.open_files(os.getpid()).values() if path.startswith(_GPU_DEVICES)]
    channel.send(f"importing torch opened {held[0]}".encode() if held else b"ready")
    for finalizer in weakref.finalize._registry:  # type: ignore[attr-defined]
        finalizer.atexit = False  # torch's own, which would triple the cost of a probe
    gc.freeze()
    gc.enable()
    while True:
        _, rights, _, _ = channel.recvmsg(1, socket.CMSG_SPACE(8))
        if not rights:
            os._exit(0)
        pipes = array.array("i", rights[0][2])
        pid = os.fork()
        if pid == 0:
            os.setsid()
            linux.allow_sampling_by(supervisor)
            channel.send(b"%d" % os.getpid())
            channel.close()
            for target, pipe in enumerate(pipes, 1):
                os.dup2(pipe, target)
                os.close(pipe)
            if hasattr(torch, "default_generator"):
                torch.default_generator.seed()  # type: ignore[union-attr]
            _finish(_run(script))
        for pipe in pipes:
            os.close(pipe)
        channel.send(str(linux.exit_status(pid, wait=True)).encode())
        os.waitpid(pid, 0)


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
    """The part of a normal exit that a script can notice. Tearing torch down would cost ten probes."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        gc.collect()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status & 0xFF)
