"""From `import workaround`, or `python workaround.py -- COMMAND`, to the moment when torch is there."""

from __future__ import annotations

import importlib.util
import os
import shutil
import signal
import sys
import tempfile
from types import SimpleNamespace
from typing import Any, Callable, NoReturn

import torch


def start(apply: Callable[[], None], flags: dict[str, str | None], summary: str) -> None:
    if __name__ == "sitecustomize":
        run_next_sitecustomize()
    for name, value in flags.items():
        if os.environ.get(name) != value and "torch" in sys.modules:
            say_once(f"it may be too late to change {name}: import workaround before torch")
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    say_once(f"active: {summary}")
    if __name__ == "__main__":
        run_command(sys.argv[2:] if sys.argv[1:2] == ["--"] else sys.argv[1:])
    after_torch_import(apply)


def say_once(message: str) -> None:
    """Child processes inherit the note of what has been said."""
    said = os.environ.get("WORKAROUND_SAID", "")
    if message not in said:
        os.environ["WORKAROUND_SAID"] = said + message
        print("workaround.py:", message, file=sys.stderr, flush=True)


def run_command(command: list[str]) -> NoReturn:
    """Every Python that the command starts finds a copy of this file as its sitecustomize."""
    if not command:
        sys.exit("usage: python workaround.py -- COMMAND...")
    folder = os.path.abspath(__file__) + ".startup"
    if os.pathsep in folder or not os.access(os.path.dirname(folder), os.W_OK):
        folder = tempfile.mkdtemp()
    os.makedirs(folder, exist_ok=True)
    copy = shutil.copyfile(__file__, os.path.join(folder, str(os.getpid())))
    os.replace(copy, os.path.join(folder, "sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        say_once(f"cannot start {command[0]}: {error.strerror}")
        sys.exit(127)


def run_next_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    ours = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def after_torch_import(apply: Callable[[], object]) -> None:
    """Importing torch here would come before the program's own flags, and slow every other Python."""

    def find_spec(name: str, *_: object) -> Any:
        if name != "torch" or finder not in sys.meta_path:
            return None
        sys.meta_path.remove(finder)
        spec: Any = importlib.util.find_spec(name)
        sys.meta_path.insert(0, finder)  # the program may only be asking whether torch is installed
        if spec:
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), apply())
        return spec

    finder: Any = SimpleNamespace(find_spec=find_spec)
    if "torch" in sys.modules:
        apply()
    else:
        sys.meta_path.insert(0, finder)


def notice_changes(version: str | None, card: str | None) -> None:
    def look_at_cards() -> None:
        if card not in map(torch.cuda.get_device_name, range(torch.cuda.device_count())):
            say_once(f"it may no longer be needed: it was written for another card, {card}")

    if version and str(torch.__version__) != version:
        say_once(f"it may no longer be needed: it was written for torch {version}, and this is {torch.__version__}")
    if card:
        torch.cuda._lazy_call(look_at_cards)  # once the program itself has started the GPU
