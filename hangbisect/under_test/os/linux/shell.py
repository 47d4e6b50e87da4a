"""Command lines for a POSIX shell."""

from __future__ import annotations

import re
import shlex
import shutil
from typing import Callable, Mapping, Sequence

_QUOTED_WORD = re.compile(r"""'[^']*'(?:"'"'[^']*')*""")  # as shlex.quote writes one


def join(words: Sequence[str], env: Mapping[str, str] | None = None) -> str:
    return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in (env or {}).items()), shlex.join(words)])


def words_for(program: str) -> list[str]:
    return [program]


def is_a_program(word: str) -> bool:
    return bool(shutil.which(word))


def split(line: str) -> list[str]:
    return shlex.split(line)


def with_words_changed(line: str, change: Callable[[str], str]) -> str:
    return _QUOTED_WORD.sub(lambda word: shlex.quote(change(shlex.split(word[0])[0])), line)
