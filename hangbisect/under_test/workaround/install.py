"""Installs the workaround into a Python's environment, so that every program there gets it."""

from __future__ import annotations

import os
import sys

from .on_windows import for_both_shells


def install_or_uninstall(option: str) -> None:
    """Put a copy of this file into site-packages, with a .pth file that imports it, or remove both.

    The copy is named after a hash of its text, so several can be installed, and each can remove itself.
    """
    import hashlib
    import shlex
    import site
    import sysconfig
    from pathlib import Path

    def to_remove(copy: Path) -> str:
        join = for_both_shells if os.name == "nt" else shlex.join
        return "To remove it: " + join([sys.executable, str(copy), "--uninstall"])

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    text = Path(__file__).read_bytes()
    name = "hangbisect_workaround_" + hashlib.sha256(text).hexdigest()[:8]
    folders = [Path(sysconfig.get_path("purelib"))]
    if site.ENABLE_USER_SITE:
        folders.append(Path(site.getusersitepackages()))
    try:
        if option == "--uninstall":
            found = [path for folder in folders for path in sorted(folder.glob(name + ".*"))]  # the .pth first
            for path in found + [path for folder in folders for path in folder.glob(f"__pycache__/{name}.*")]:
                path.unlink()
            print(f"Removed from {found[0].parent}" if found else f"It is not installed for {sys.executable}")
            for other in (path for folder in folders for path in folder.glob("hangbisect_workaround_*.py")):
                print(f"Another is installed. {to_remove(other)}")
            return
        if "with_secrets" in globals():  # without its secret it would stop every Python there
            sys.exit("workaround.py: it takes a secret from the environment, so it cannot be installed")
        if sys.flags.no_site:
            sys.exit(
                "workaround.py: this Python reads no .pth files. If it has a ._pth file, add `import site` to that"
            )
        folder = next((folder for folder in folders if os.access(folder, os.W_OK)), folders[-1])
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.py").write_bytes(text)
        # The copy is imported just before torch is, so any other Python pays only for this line.
        (folder / f"{name}.pth").write_text(
            "import sys, types; sys.meta_path.insert(0, types.SimpleNamespace(find_spec=lambda name, *_: "
            f"__import__({name!r}).importlib.util.find_spec(name) "
            f"if name == 'torch' and {name!r} not in sys.modules else None))\n"
        )
        print(f"Installed for {sys.executable}. {to_remove(folder / (name + '.py'))}")
    except OSError as error:
        sys.exit(f"workaround.py: cannot change {error.filename}: {error.strerror}")
