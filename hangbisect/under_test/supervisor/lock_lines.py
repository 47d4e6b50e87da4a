"""Finds the threads that sleep at a line which takes a lock, on a system that does not say what they wait for."""

from __future__ import annotations

import linecache
import re

from .sampling import Dump

# A call in a `with` line may be what the thread waits in.
_TAKES_A_LOCK = re.compile(r"^[^#]*\.acquire\(|^\s*with [^(#]*(#|$)")


def threads_at_a_lock(sleepers: Dump) -> set[int]:
    """Return the ids of those among these threads. This reads the program's source files, and so may block."""
    innermost = {
        thread["os_thread_id"]: next((frame for frame in thread["frames"] if not frame["module"]), None)
        for thread in sleepers
    }
    return {
        thread
        for thread, frame in innermost.items()
        if frame and _TAKES_A_LOCK.search(linecache.getline(frame["filename"], frame["line"]))
    }
