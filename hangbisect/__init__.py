"""Find the smallest PyTorch case that hangs a GPU. The names of `api.__all__` are the API: see docs/api.md."""

import importlib
from typing import TYPE_CHECKING

from hangbisect.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from hangbisect.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Load the API on first use, so that `--help` and shell completion do not wait for it."""
        api = importlib.import_module("hangbisect.api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module 'hangbisect' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return __getattr__("__all__")
