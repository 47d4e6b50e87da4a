"""What the tracer is told, and the files that it writes. The supervisor and hangbisect read them."""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import Any, NamedTuple, Sequence

CONFIG_VARIABLE = "HANGBISECT_TRACE"  # the path of a Config, as JSON

CASES = "cases.jsonl"  # each distinct case, synced before it first runs
EVENTS = "events.jsonl"
PROGRAM = "process.json"  # the interpreter and the flags
# Each of these is followed by a pid.
OPS = "ring-"
COLLECTIVES = "collectives-"
DUMP = "dump-"  # faulthandler's
INPUTS = "inputs-"
VALUES = "values-"  # the bad values that have not proved healthy

# What a ring holds besides torch's ops.
IMPORT = "import torch"
UNSEEN = "unseen GPU work"
JOIN = "init_process_group"

# How every workaround.py begins. Its lines are never taken for the program's.
WORKAROUND_HEADING = "# Written by hangbisect; it needs only torch. It works around:"

_LARGEST_EVENTS = 8 * 2**20


class Config(NamedTuple):
    folder: str
    supervisor: int
    flags: list[str]  # the names of those to record
    switches: list[tuple[str, str, Any, str, bool]]  # see machine/switches.py
    setup: str | None = None
    check: bool = False
    save: dict[str, Any] | None = None  # the `op`, `lines` and `module` of the call whose inputs are kept
    # Lines (`path:number`), or names of ops. Each distinct case that ends well there is a `completed` event.
    watched: Sequence[str] = ()
    only_setup: bool = False  # run the setup after torch's import, and leave the program untraced


def log_event(folder: str, event: str, *, needed: bool = True, **fields: Any) -> None:
    """A full disk must not break the program, and events that are not `needed` must not fill it."""
    line = json.dumps({"event": event, "pid": os.getpid(), "time": time.monotonic(), **fields}) + "\n"
    with contextlib.suppress(OSError), open(os.path.join(folder, EVENTS), "ab", buffering=0) as file:
        if needed or file.tell() < _LARGEST_EVENTS:
            file.write(line.encode())
