"""Changing how torch.compile treats a program: a setting of its compiler, or a function left to run in eager."""

from __future__ import annotations

import importlib
import os
import re
from typing import Any

import torch


def name_of_compiled_function() -> str:
    """Return the name of the function that torch.compile is now compiling, such as `Block.forward in model.py`.

    The parts of a function between its graph breaks share the name. It has no line number, so it survives an edit.
    """
    frame = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    code = frame.f_code
    if code.co_filename == torch._dynamo.external_utils.__file__ and "fn" in frame.f_locals:  # torch's own wrapper
        wrapped = frame.f_locals["fn"]
        wrapped = getattr(wrapped, "__self__", wrapped)
        return str(
            type(wrapped).__name__ if isinstance(wrapped, torch.nn.Module) else getattr(wrapped, "__name__", "fn")
        )
    name = re.sub(r"(torch_dynamo_resume_in_)+(\w+?)(_at_\d+)+$", r"\2", getattr(code, "co_qualname", code.co_name))
    return f"{name.rpartition('<locals>.')[2]} in {os.path.basename(code.co_filename)}"


def run_in_eager(function: str | None = None) -> None:
    """Make torch.compile run this function's graphs op by op, or every graph if none is named.

    It still captures them, so a program that asks for `fullgraph` goes on working.
    """

    def leaving_out(compile_graph: Any) -> Any:
        def call(backend: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
            is_left_out = function is None or function == name_of_compiled_function()
            return graph.forward if is_left_out else compile_graph(backend, graph, *args, **kwargs)

        return call

    for backend in (torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper):
        backend.__call__ = leaving_out(backend.__call__)


def leave_callables_ungraphed() -> None:
    """Make `make_graphed_callables` return its callables unchanged, so that they run without a CUDA graph."""
    for module in (torch.cuda, torch.cuda.graphs):
        module.make_graphed_callables = lambda callables, *args, **kwargs: callables


def hold_inductor_settings(settings: dict[str, Any]) -> None:
    """Force these Inductor settings, whatever the program or a compile mode sets. Unknown ones are skipped.

    They are part of Inductor's cache keys, so nothing that was compiled without them is reused.
    """
    backend: Any = torch._TorchCompileInductorWrapper
    compile_graph = backend.__call__

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = importlib.import_module("torch._inductor.config")  # imported late, since that is slow
        for name in settings.keys() & config._config.keys():
            setattr(config, name, settings[name])
            self.config.pop(name, None)
            if hasattr(config._config[name], "env_value_force"):  # from torch 2.6, this overrides later changes
                config._config[name].env_value_force = settings[name]
        return compile_graph(self, *args, **kwargs)

    backend.__call__ = call
