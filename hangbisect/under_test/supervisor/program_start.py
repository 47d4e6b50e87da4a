"""Starting the user's program, with the tracer or without, and clearing up after it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
from typing import Mapping

from ..common import protocol, secrets, trace_files
from ..common.protocol import Observation, RunProgram
from ..common.reading import read
from ..os import starting
from ..workaround.on_windows import add_startup_folder
from . import transfer
from .channel import Channel
from .program_watch import ProgramWatch, cannot_record
from .trace_folder import RING_BYTES, TraceFolder
from .tree import StartedTree

_STARTUP = os.path.join(os.path.dirname(os.path.dirname(__file__)), "tracer", "startup")


def run_program(
    home: str, channel: Channel, sampler: str | None, request: RunProgram, env: dict[str, str]
) -> tuple[Observation, Mapping[int, str]]:
    """Run the program to its end. Return what was seen, and the names of its processes by pid."""
    config = os.path.join(home, "tracer.json")
    try:
        folder = TraceFolder(request.folder)
    except OSError as error:
        return cannot_record(request, error.strerror), {}
    if request.is_traced and (problem := folder.lack_of_room(RING_BYTES)):
        return cannot_record(request, problem), {}
    try:
        with open(config, "w", encoding="utf-8") as file:
            json.dump({**request.tracer, "folder": request.folder, "supervisor": os.getpid()}, file)
        for path, digest in request.files.items():
            transfer.place(home, digest, path)
        child = starting.start(_command(request), _environment(request, env, config), request.stdin_and_stdout)
    except OSError as error:
        return Observation(refusal=f"cannot start {error.filename or request.argv[0]}: {error.strerror}"), {}

    def pass_on(stream: int, data: bytes) -> None:
        channel.send(protocol.Output(stream, protocol.pack(data)))

    def learn_secrets() -> None:
        for line in (read(secrets.late_secrets_path(config)) or "").splitlines():
            with contextlib.suppress(ValueError):
                channel.secrets.learn(json.loads(line))

    tree = StartedTree(child, channel, sampler, pass_on)
    try:
        return ProgramWatch(tree, folder, request, learn_secrets).until_end(), tree.names
    finally:
        child.close()
        learn_secrets()
        with contextlib.suppress(OSError):
            os.unlink(secrets.late_secrets_path(config))
        folder.remove_empty_dumps()
        folder.hide_in_dumps(channel.secrets)


def _environment(request: RunProgram, given: Mapping[str, str], config: str) -> dict[str, str]:
    """Return the program's environment. It has only as much of ours as this run needs."""
    env = {
        name: value for name, value in given.items() if request.is_traced or not name.startswith(secrets.CARRIER)
    }
    if request.tracer:
        env[trace_files.CONFIG_VARIABLE] = config
    if request.tracer or starting.stands_in_for_a_console(request.stdin_and_stdout):
        add_startup_folder(_STARTUP, env)
    if request.under_own_python:
        env["PATH"] = os.pathsep.join(filter(None, (os.path.dirname(sys.executable), env.get("PATH"))))
    return env


def _command(request: RunProgram) -> list[str]:
    program, *arguments = request.argv
    if request.under_own_python and re.fullmatch(r"python[\d.]*(\.exe)?", program):
        return [sys.executable, *arguments]
    is_source = program.endswith(".py") and not shutil.which(program)
    return [sys.executable, *request.argv] if is_source else request.argv
