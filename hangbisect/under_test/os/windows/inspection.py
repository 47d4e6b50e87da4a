"""Windows' GPU driver shows neither its queues nor its cards' state to another process."""

from __future__ import annotations

import subprocess
from typing import IO

from ...common.gpu_state import CardState
from ..interface import Memory

_NO_READER = "GPU queues cannot be read on Windows"


def has_rocm_driver() -> bool:
    return False


def uses_rocm(pid: int) -> bool:
    return False


def start_reader(argv: list[str], output: IO[bytes], pid: int | None) -> subprocess.Popen[bytes]:
    raise OSError(_NO_READER)


def memory_of(pid: int) -> Memory:
    raise OSError(_NO_READER)


def card_states() -> list[CardState]:
    return []


def evicted_ms(pid: int) -> int | None:
    return None
