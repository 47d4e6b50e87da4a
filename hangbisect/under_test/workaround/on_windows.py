"""Starts a command on Windows. The supervisor starts programs with these functions too."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Callable, Iterator, MutableMapping, NoReturn, Sequence

CMD = ["cmd.exe", "/d", "/v:off", "/s", "/c"]
STARTUP_FOLDERS = "HANGBISECT_STARTUP"  # an environment variable: PYTHONPATH for a Python that ignores it
# The text of the .pth file. It does nothing without that variable. If a power cut leaves it behind, the next
# Python there removes it. Windows cannot remove an open file, so it lasts as long as a run needs it.
STARTUP_PTH = (
    "import atexit, contextlib, os, sys; "
    f"sys.path[:0] = [p for p in os.environ.get({STARTUP_FOLDERS!r}, '').split(';') if p and p not in sys.path]; "
    "atexit.register(exec, 'with contextlib.suppress(OSError): os.remove(path)', "
    "dict(contextlib=contextlib, os=os, path={path!a}))"
)


def add_startup_folder(folder: str, env: MutableMapping[str, str]) -> None:
    """Make every Python that is started with these variables find the sitecustomize in that folder."""
    for name in ("PYTHONPATH", STARTUP_FOLDERS) if os.name == "nt" else ("PYTHONPATH",):
        env[name] = os.pathsep.join(filter(None, (folder, env.get(name))))


def windows_command_line(command: Sequence[str], env: MutableMapping[str, str]) -> str:
    """Return a command line that passes exactly these arguments. This may add a variable to `env`."""
    import re
    import shutil
    import subprocess

    if command[:-1] == CMD:
        return f'{" ".join(CMD)} "{command[-1]}"'
    # Left to itself, Windows would look beside our own Python first, and for nothing but an .exe.
    program = shutil.which(command[0], path=env.get("PATH")) or command[0]
    extension = os.path.splitext(program)[1].lower()
    if extension == ".ps1":
        powershell = shutil.which("pwsh.exe", path=env.get("PATH")) or "powershell.exe"
        return subprocess.list2cmdline([powershell, "-Command", powershell_call(program, command[1:])])
    if extension not in (".bat", ".cmd"):
        interpreter = [sys.executable] if extension == ".py" else []
        return subprocess.list2cmdline([*interpreter, os.path.normpath(program), *command[1:]])
    os.stat(program)
    # cmd parses a batch file's arguments as code. Quotes disarm everything but %, so a variable supplies that.
    env["HANGBISECT_PERCENT"] = "%"

    def quoted(word: str) -> str:
        word = re.sub(r'(\\+)(?="|$)', r"\1\1", word)  # or the program would take the quote after them for text
        return '"' + word.replace('"', '""').replace("%", "%HANGBISECT_PERCENT%").replace("\n", " ") + '"'

    words = (os.path.abspath(program), *command[1:])
    line = " ".join(word if re.fullmatch(r"[\w./\\:=+-]+", word) else quoted(word) for word in words)
    # cmd's own status is that of the file's last command, such as `pause`, where ERRORLEVEL is still the program's.
    return windows_command_line([*CMD, f"{line} & call exit %^errorlevel%"], env)


def powershell_call(script: str, arguments: Sequence[str]) -> str:
    """Return PowerShell code that runs a script and exits as its last program did. `-File` would exit with 0."""
    import re

    def quoted(word: str) -> str:
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"

    # In quotes, the name of a parameter would be taken for a value.
    words = [word if re.fullmatch(r"-[A-Za-z]+", word) else quoted(word) for word in arguments]
    return f"& {quoted(os.path.abspath(script))} {' '.join(words)}; exit $LASTEXITCODE"


def for_both_shells(words: Sequence[str]) -> str:
    """Return a line for cmd and PowerShell, of words in which neither interprets anything inside double quotes."""
    import re

    def quoted(word: str) -> str:
        # PowerShell splits a word that begins with one dash at a dot or a colon.
        return word if re.fullmatch(r"(?!-[^-].*[.:])[\w./\\:=+-]+", word) else f'"{word}"'

    def program(path: str) -> str:
        # Each part is quoted by itself, since PowerShell takes a line that starts with a quote for a string.
        parts = "\\".join(part and quoted(part) for part in re.split(r"[/\\]", path))
        return f".\\{parts}" if parts.startswith('"') else parts

    return " ".join([*map(program, words[:1]), *map(quoted, words[1:])])


def keys_for(command: Sequence[str]) -> bytes:
    """Return the input that gets a batch file past its `pause`. Without it, the exit status would be 1."""
    return b"\r\n" if any(word.lower().endswith((".bat", ".cmd")) for word in command) else b""


def embedded_pythons(command: list[str]) -> list[str]:
    """Return the ._pth files of the Pythons that the command may start. Such a Python ignores PYTHONPATH."""
    import shutil
    from pathlib import Path

    is_python = os.path.basename(command[0]).lower().startswith("python")
    words = command if is_python else [*command, "python"]
    files = [shutil.which(word) or word for word in words]
    folders = {Path(os.path.abspath(file)).parent for file in files if os.path.isfile(file)}
    found = {path for folder in folders for path in folder.glob("python*._pth")}
    if not is_python:  # a script, which may keep its Python in a folder beside it
        found |= {path for folder in {*folders, Path.cwd()} for path in folder.glob("*/python*._pth")}
    return sorted(map(str, found))


@contextlib.contextmanager
def startup_for_embedded_pythons(
    command: list[str], env: dict[str, str], say: Callable[[str], object]
) -> Iterator[None]:
    """Within this context, keep a .pth file in each embedded Python, through which it finds our sitecustomize."""

    def remove(path: str) -> None:
        with contextlib.suppress(OSError):  # another run still has it open, and will remove it
            os.remove(path)

    with contextlib.ExitStack() as held:
        for settings in embedded_pythons(command) if env.get(STARTUP_FOLDERS) else ():
            folder = os.path.join(os.path.dirname(settings), "Lib", "site-packages")
            path = os.path.join(folder, "hangbisect_run.pth")
            try:
                with open(settings, "rb") as lines:
                    if b"import site" not in map(bytes.strip, lines):
                        say(f"the Python of {settings} cannot be reached: add the line `import site` to that file")
                        continue
                os.makedirs(folder, exist_ok=True)
                held.callback(remove, path)
                file = held.enter_context(open(path, "a"))
                if not file.tell():
                    print(STARTUP_PTH.format(path=path), file=file, flush=True)
                say(f"that Python ignores PYTHONPATH, so {path} is there until this run ends")
            except OSError as error:
                say(f"the Python of {settings} cannot be reached: {error.filename}: {error.strerror}")
        yield


def run_and_exit(command: list[str], say: Callable[[str], object]) -> NoReturn:
    """Run the command and exit with its status, which is as near as Windows comes to `exec`."""
    import ctypes
    import signal
    import subprocess

    env = dict(os.environ)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the command too, which decides what to do
    with startup_for_embedded_pythons(command, env, say):
        status = subprocess.call(windows_command_line(command, env), env=env, close_fds=False)
    sys.exit(ctypes.c_int(status).value)
