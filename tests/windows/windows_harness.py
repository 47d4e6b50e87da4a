"""Running hangbisect as a user of Windows does. Every fault that the tests plant is simulated."""

import base64
import contextlib
import json
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import time
from pathlib import Path

from hangbisect.under_test.os import processes

EXAMPLES = Path(__file__).parents[2] / "examples"
TOOL = [sys.executable, "-m", "hangbisect"]
NO_CPU_FLAGS = ("--keep=OMP_NUM_THREADS", "--keep=ATEN_CPU_CAPABILITY", "--keep=ONEDNN_MAX_CPU_ISA")
_SECONDS = 1500  # a whole search, under Wine on a loaded machine


def run(command, **more):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "errors": "replace", **more}
    done = subprocess.run(command, timeout=_SECONDS, **options)
    print(done.stdout, done.stderr)  # for a test that fails
    return done


def hangbisect(*args):
    return run([*TOOL, *map(str, args)])


def in_cmd(line):
    return run(line, shell=True)


def in_powershell(line, passing="Windows"):
    """Under Wine it needs a console. `passing` is how it quotes a program's arguments."""
    script = f"$PSNativeCommandArgumentPassing = '{passing}'\n{line}"
    encoded = base64.b64encode(script.encode("utf-16-le")).decode()
    return run(["pwsh", "-NoProfile", "-EncodedCommand", encoded], creationflags=subprocess.CREATE_NO_WINDOW)


def in_powershell_as_version_5_quotes(line):
    return in_powershell(line, "Legacy")


def as_json(command, *args):
    return json.loads(hangbisect(command, "--json", *args).stdout)


@contextlib.contextmanager
def started(*command, **more):
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **more) as process:
        try:
            yield process
        finally:
            process.kill()


def write(name, text):
    """With CRLF, as Notepad writes."""
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8", newline="\r\n")
    return path


def program(body, name="fault.py"):
    """A torch-free program with its first argument as `n`. It logs each call in calls.log."""
    head = """\
        import ctypes, os, subprocess, sys, time
        n = int(sys.argv[1]) if sys.argv[1:] else 0
        with open("calls.log", "a") as log:
            print(n, os.getpid(), file=log)
        """
    return write(name, textwrap.dedent(head) + textwrap.dedent(body))


def calls():
    """(n, pid) for each call of the program so far."""
    text = Path("calls.log").read_text() if Path("calls.log").exists() else ""
    return [tuple(map(int, line.split())) for line in text.split("\n")[:-1]]


def alive(pid):
    return processes.state_of(pid) is not None


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)


def embedded_python(*, imports_site=True):
    """A Python in the working folder with a ._pth file, as ComfyUI's portable one has. It borrows our libraries."""
    ours, folder = Path(sys.base_prefix), Path("python_embeded").absolute()
    (folder / "Lib/site-packages").mkdir(parents=True)
    for file in (ours / "python.exe", *ours.glob("*.dll"), *ours.glob("Library/bin/*.dll")):  # the last are conda's
        shutil.copy(file, folder)
    lines = [ours / "Lib", ours / "DLLs", sysconfig.get_path("purelib"), "import site" * imports_site]
    write(folder / f"python3{sys.version_info.minor}._pth", "\n".join(map(str, lines)))
    return folder
