"""The tracer's configuration, and the files that it writes for the supervisor and hangbisect to read."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import time
from typing import Any, NamedTuple, Sequence

from ..os import disk
from . import secrets

CONFIG_VARIABLE = "HANGBISECT_TRACE"  # the path of a Config, as JSON

CASES = "cases.jsonl"  # each distinct case, synced before it first runs
EVENTS = "events.jsonl"
PROGRAM = "process.json"  # the interpreter and the flags
# File name prefixes. Each is followed by a pid.
OPS = "ring-"
UNRECORDED = "unrecorded-"  # a ring that could not be made
COLLECTIVES = "collectives-"
DUMP = "dump-"  # faulthandler's stack dumps
OWN_SIGNAL = "own-signal-"  # an empty marker: the program itself handles the signal that asks for a dump
STATUS = "status-"  # one byte, the process's exit code
INPUTS = "inputs-"
VALUES = "values-"  # the bad values that have not proved harmless

# The names of records in a ring that are not torch's ops.
IMPORT = "import torch"
UNSEEN = "unseen GPU work"
JOIN = "init_process_group"
GRAPH_REPLAY = "CUDAGraph.replay"
# Further names that may appear in the list of cases, or with a bad value.
COMPILING = "torch.compile"
COMPILED_FORWARD, COMPILED_BACKWARD = "compiled forward", "compiled backward"

# How every workaround.py begins. Its lines are never taken for the program's.
WORKAROUND_HEADING = "# Written by hangbisect; it needs only torch. It works around:"

_LARGEST_EVENTS = 8 * 2**20


class Config(NamedTuple):
    folder: str
    supervisor: int
    flags: list[str]  # the names of the flags to record
    switches: list[tuple[str, str, Any, str, bool]]  # see model/switches.py
    setup: str | None = None
    check: bool = False
    save: dict[str, Any] | None = None  # the `op`, `lines` and `module` of the call whose inputs are kept
    # Lines (`path:number`), or names of ops, compiled functions or tests. Each distinct case that succeeds there
    # is logged as a `completed` event.
    watched: Sequence[str] = ()
    only_setup: bool = False  # run the setup after torch's import, and leave the program untraced


def prints_stacks_on_signal(folder: str, pid: int) -> bool:
    """Return whether that process's tracer dumps its stacks on a signal, which the program does not handle."""
    has_a_dump = os.path.exists(os.path.join(folder, f"{DUMP}{pid}"))
    return has_a_dump and not os.path.exists(os.path.join(folder, f"{OWN_SIGNAL}{pid}"))


def encoded(fields: dict[str, Any]) -> bytes:
    """Return the fields as one line of JSON, with secrets hidden in their values."""
    return json.dumps(secrets.of_this_process().hide_in(fields), separators=(",", ":")).encode()


def log_event(folder: str, event: str, *, needed: bool = True, **fields: Any) -> None:
    """Append an event to the events file.

    A full disk is ignored, and an event that is not `needed` is dropped past 8 MiB.
    """
    line = encoded({"event": event, "pid": os.getpid(), "time": time.monotonic(), **fields}) + b"\n"
    path = os.path.join(folder, EVENTS)
    with contextlib.suppress(OSError), open(path, "ab", buffering=0, opener=disk.open_to_append) as file:
        if needed or file.tell() < _LARGEST_EVENTS:
            file.write(line)


@functools.lru_cache(maxsize=4096)
def is_a_workaround(path: str) -> bool:
    """Return whether this file is one of our workaround.py files. Its first line tells, since its name varies."""
    heading = WORKAROUND_HEADING.encode()
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # to read a pipe would take the program's input
        return False
    with open(path, "rb", buffering=0) as file:
        return file.read(len(heading)) == heading
