"""Python runs this at start-up. It runs the program's own sitecustomize, then starts any tracer."""

import importlib
import os
import sys
import types


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        package = sys.modules["hangbisect_traced"] = types.ModuleType("hangbisect_traced")
        package.__path__ = [os.path.dirname(os.path.dirname(here))]
        importlib.import_module("hangbisect_traced.os").this_process.write_as_to_a_console()
        if config := os.environ.get("HANGBISECT_TRACE"):
            importlib.import_module("hangbisect_traced.tracer.hooks").install(config)


if __name__ == "sitecustomize":
    _start()
