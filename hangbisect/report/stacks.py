"""Formats the stacks of many processes and threads, with equal ones merged."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hangbisect.diagnosis import frames
from hangbisect.under_test.common.protocol import ProcessStacks, ThreadStack

_MOST_NAMES = 4
# Libraries by the name that ROCm's issue form has for them. The runtime comes last, since all of them call it.
_LIBRARIES = {
    "libMIOpen": "MIOpen",
    "libhipblaslt": "hipBLASLt",
    "librocblas": "rocBLAS",
    "librccl": "RCCL",
    "libaotriton": "AOTriton",
    "librocsolver": "rocSOLVER",
    "librocfft": "rocFFT",
    "librocsparse": "rocSPARSE",
    "librocrand": "rocRAND",
    "librocprofiler": "ROCProfiler",
    "libamd_comgr": "comgr",
    "libhiprtc": "HIPRTC",
    "libhsa-runtime": "ROCR-Runtime (HSA)",
    "libamdhip": "HIP",
}


class Fold(NamedTuple):
    names: list[str]  # one for each thread
    python: tuple[str, ...]
    native: tuple[str, ...]


def folded(processes: Sequence[ProcessStacks]) -> list[Fold]:
    """Group the threads that have equal stacks, those in the user's code first."""
    alike: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = {}
    for process in processes:
        for thread in process.threads:
            if thread.python or thread.native:
                name = _name_of(process)
                own = name if thread is process.threads[0] else f"{name} ({thread.name})"
                alike.setdefault((thread.python, thread.native), []).append(own)
    folds = [Fold(names, python, native) for (python, native), names in alike.items()]
    return sorted(folds, key=lambda fold: not any(map(frames.is_users, fold.python)))


def _name_of(process: ProcessStacks) -> str:
    before_pid = " " if process.rank is None else ", pid "
    return f"{process.role or process.name}{before_pid}{process.pid}"


def _some(names: Sequence[str]) -> str:
    names = [name if count == 1 else f"{name} × {count}" for name, count in Counter(names).items()]
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def as_text(processes: Sequence[ProcessStacks]) -> str:
    blocks = []
    for fold in folded(processes):
        lines = [*map(frames.short, fold.python), *(f"native: {frame}" for frame in fold.native)]
        blocks.append("\n  ".join([f"{_some(fold.names)}:", *lines]))
    alike: dict[str, list[str]] = {}
    for process in processes:
        if bare := [thread for thread in process.threads if not thread.python and not thread.native]:
            kinds = sorted(set(map(_in_the_kernel, bare)))
            alike.setdefault(f"{len(bare)} without Python frames: {_some(kinds)}", []).append(_name_of(process))
    blocks += [f"{_some(names)}: {threads}" for threads, names in alike.items()]
    return "\n\n".join(blocks)


def _in_the_kernel(thread: ThreadStack) -> str:
    return (
        f"{thread.name} ({thread.state} in {thread.wchan})" if thread.wchan else f"{thread.name} ({thread.state})"
    )


def traceback_text(process: ProcessStacks) -> str:
    """Return the Python stacks as faulthandler would print them."""
    lines = []
    for thread in (thread for thread in process.threads if thread.python):
        lines.append(f"Thread {thread.name} (most recent call first):")
        lines += [re.sub(r"(.*):(\d+) in ", r'  File "\1", line \2 in ', frame) for frame in thread.python]
    return "\n".join(lines)


def rocm_components(processes: Iterable[ProcessStacks]) -> list[str]:
    """Return ROCm's libraries on the stacks of Python's threads, each thread's innermost first."""
    # On Windows most of their names lack the "lib".
    native = (
        re.sub(r"\((?!lib)(?=\S+\.dll\)$)", "(lib", frame)
        for process in processes
        for thread in process.threads
        for frame in thread.native
    )
    return list(
        dict.fromkeys(name for frame in native for library, name in _LIBRARIES.items() if f"({library}" in frame)
    )
