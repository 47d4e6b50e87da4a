"""Command lines that mean the same in cmd and in PowerShell.

The two agree only on bare words and on plain text in double quotes. Anything else is left to a line of Python.
"""

from __future__ import annotations

import ast
import ctypes
import os
import re
import shutil
import sys
from typing import Callable, Mapping, Sequence

from ...workaround.on_windows import for_both_shells
from . import win32

# Characters that cmd or PowerShell interprets even in double quotes. PowerShell takes curly quotes for straight
# ones.
_SPECIAL = r'["%!$`\x00-\x1f\u201c-\u201e]'
_CANNOT_BE_QUOTED = re.compile(rf"{_SPECIAL}|\\$|^$")
_BEFORE, _AFTER = "import os,subprocess;c,e=", ";os.environ.update(e);"
_CALL = "raise SystemExit(subprocess.call(c))"
# Neither PowerShell nor subprocess quotes an argument as a batch file needs it.
_CALL_OF_A_BATCH_FILE = (
    "from hangbisect.under_test.workaround.on_windows import windows_command_line as line;"
    "raise SystemExit(subprocess.call(line(c,os.environ)))"
)


def join(words: Sequence[str], env: Mapping[str, str] | None = None) -> str:
    is_batch = any(program.lower().endswith((".bat", ".cmd")) for program in words[:1])
    is_code_to_cmd = is_batch and any(re.search(r"[&|<>^()]", word) for word in words[1:])
    if env or is_code_to_cmd or any(map(_CANNOT_BE_QUOTED.search, words)):
        variables = ",".join(f"{_literal(name)}:{_literal(value)}" for name, value in (env or {}).items())
        code = f"{_BEFORE}[{','.join(map(_literal, words))}],{{{variables}}}{_AFTER}"
        code += _CALL_OF_A_BATCH_FILE if is_batch else _CALL
        words = ["python" if _CANNOT_BE_QUOTED.search(sys.executable) else sys.executable, "-c", code]
    return for_both_shells(words)


def words_for(program: str) -> list[str]:
    # A portable Python is on no PATH, and nor are the programs that were installed into it.
    found = os.path.normcase(shutil.which(program) or "")
    if found.startswith(os.path.normcase(os.path.join(sys.prefix, ""))):
        return [program]
    return [sys.executable] if program == "python" else [sys.executable, "-m", program]


def is_a_program(word: str) -> bool:
    return bool(shutil.which(word)) or (word.lower().endswith(".ps1") and os.path.isfile(word))


def _literal(text: str) -> str:
    escaped = re.sub(rf"{_SPECIAL}|'", lambda found: f"\\u{ord(found[0]):04x}", text.replace("\\", "\\\\"))
    return f"'{escaped}'"


def split(line: str) -> list[str]:
    # In the program's own path, a backslash before a quote is no escape.
    program = re.search(r'(?:"[^"]*"|[^\s"])+|$', line)
    assert program
    arguments = line[program.end() :]
    if '"' in line[: program.start()] or re.sub(r'\\[\\"]', "", arguments).count('"') % 2:
        raise ValueError("No closing quotation")
    to_words = ctypes.WinDLL("shell32").CommandLineToArgvW
    to_words.restype = ctypes.POINTER(ctypes.c_wchar_p)
    count = ctypes.c_int()
    found = to_words(f"program {arguments}", ctypes.byref(count))
    words: list[str] = found[1 : count.value]
    win32.LocalFree(found)
    return [program[0].replace('"', ""), *words] if program[0] else []


def with_words_changed(line: str, change: Callable[[str], str]) -> str:
    words, env = split(line), {}
    if words[-1].startswith(_BEFORE):
        words, env = ast.literal_eval(words[-1][len(_BEFORE) :].rpartition(_AFTER)[0])
    return join([change(word) for word in words], {name: change(value) for name, value in env.items()})
