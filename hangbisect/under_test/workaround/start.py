"""Start-up: from `import workaround`, or `python workaround.py -- COMMAND`, until torch has been imported."""

from __future__ import annotations

import importlib.util
import os
import sys
from types import SimpleNamespace
from typing import Any, Callable, NoReturn

import torch

from .holding import hold_flags
from .install import install_or_uninstall
from .on_windows import add_startup_folder, run_and_exit


def start(apply: Callable[[], None], flags: dict[str, str | None], summary: str) -> None:
    """Set the flags now, and call `apply` once the program has imported torch."""
    if __name__ == "__main__" and sys.argv[1:] in (["--install"], ["--uninstall"]):
        return install_or_uninstall(sys.argv[1])
    if __name__ == "sitecustomize":
        run_next_sitecustomize()
    for name, value in flags.items():
        if os.environ.get(name) != value and "torch" in sys.modules:
            say_once(f"it may be too late to change {name}: import workaround before torch")
    if flags:
        hold_flags(flags)
    vars(sys).setdefault("hangbisect_workarounds", []).append(f"{summary} ({__file__})")  # for hangbisect's reports
    is_installed = __name__.startswith("hangbisect_workaround_")
    say_once(f"active: {summary}" + (f" (installed as {__file__})" if is_installed else ""))
    if __name__ == "__main__":
        run_command(sys.argv[2:] if sys.argv[1:2] == ["--"] else sys.argv[1:])
    return after_torch_import(apply)


def say_once(message: str) -> None:
    """Print a message, unless this process or one that started it has done so."""
    said = os.environ.get("WORKAROUND_SAID", "")
    if message not in said:
        os.environ["WORKAROUND_SAID"] = said + message
        print("workaround.py:", message, file=sys.stderr, flush=True)


def run_command(command: list[str]) -> NoReturn:
    """Run the command, so that every Python that it starts finds a copy of this file as its sitecustomize."""
    import shutil
    import signal
    import tempfile

    if not command:
        sys.exit("usage: python workaround.py -- COMMAND... | --install | --uninstall")
    folder = os.path.abspath(__file__) + ".startup"
    if os.pathsep in folder or not os.access(os.path.dirname(folder), os.W_OK):
        folder = tempfile.mkdtemp()
    os.makedirs(folder, exist_ok=True)
    copy = shutil.copyfile(__file__, os.path.join(folder, str(os.getpid())))
    os.replace(copy, os.path.join(folder, "sitecustomize.py"))
    add_startup_folder(folder, os.environ)
    try:
        if sys.platform == "win32":
            run_and_exit(command, say_once)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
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
    """Call `apply` once torch has been imported. Importing it here would slow a Python that has no use for it."""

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
    """Print a notice if torch or the card is not the one that this file was written for."""

    def look_at_cards() -> None:
        if card not in map(torch.cuda.get_device_name, range(torch.cuda.device_count())):
            say_once(f"it may no longer be needed: it was written for another card, {card}")

    if version and str(torch.__version__) != version:
        say_once(f"it may no longer be needed: it was written for torch {version}, and this is {torch.__version__}")
    if card:
        torch.cuda._lazy_call(look_at_cards)  # once the program itself has started the GPU
