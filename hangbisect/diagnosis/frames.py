"""Classifies and shortens source lines (`path:number`) and stack frames (`path:number in function`)."""

import os
import re
from collections.abc import Sequence

_INSTALLED = re.compile(r"^.*/(?:site|dist)-packages/|^.*/lib(?:64)?/python[\d.]+t?/|^.*/Lib/")
_OURS = re.compile(
    r"/hangbisect_remote/|/hangbisect-\w+/probe/shared\.py|/workaround\w*\.py\.startup/|/hangbisect_workaround_"
)
_START_OF_A_CHILD = re.compile(r"multiprocessing/process\.py:\d+ in _bootstrap$")
_PLUMBING = re.compile(
    r"-packages/(?:torch|filelock)/|/(?:lib(?:64)?/python[\d.]+t?|Lib)/(?!(?:site|dist)-packages/)|^<frozen"
)
_NOT_THE_USERS = re.compile(r"^<(?:frozen|eval_with_key)|/bin/[^/.]+:|/torchinductor_")


def line_of(frame: str) -> str:
    return frame.rpartition(" in ")[0] or frame


def without_ours(frames: Sequence[str]) -> tuple[str, ...]:
    return tuple(frame for frame in frames if not _OURS.search(frame))


def of_its_own(frames: Sequence[str]) -> tuple[str, ...]:
    """Return a stack without our frames, and without those that a forked worker inherited from its parent."""
    stack = without_ours(frames)
    return stack[: next((depth for depth, frame in enumerate(stack) if _START_OF_A_CHILD.search(frame)), None)]


def is_users(frame: str) -> bool:
    return not (_INSTALLED.match(frame) or _OURS.search(frame) or _NOT_THE_USERS.search(frame))


def is_the_supervisors(frame: str) -> bool:
    return "/hangbisect_remote/supervisor/server.py:" in frame


def is_plumbing(frame: str) -> bool:
    """Return whether the frame is in torch, the standard library or filelock.

    Those say how a thread waits, not why.
    """
    return bool(_PLUMBING.search(frame))


def short(frame: str) -> str:
    """Shorten the path, so that it starts at the package's name or in the working folder."""
    here = os.getcwd().replace(os.sep, "/").rstrip("/") + "/"
    home = os.path.expanduser("~").replace(os.sep, "/").rstrip("/") + "/"
    inside = _INSTALLED.sub("", frame)
    return inside.removeprefix(here).removeprefix(here.replace(home, "~/", 1))


def at(line: str | None) -> str:
    """Return " at app.py:7" for the end of a sentence, or nothing if the line is not known."""
    return f" at {short(line)}" if line else ""
