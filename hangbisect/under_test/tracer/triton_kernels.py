"""Triton's kernels bypass the dispatcher, so their launchers are wrapped. Each is then recorded as an op is."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

import torch

from .compiler import hide_from_compiler
from .kernels import GENERATED, Kernels
from .signal_handlers import uninterrupted

Naming = Callable[[Any, Any, Any], "tuple[str, Any]"]  # from a launcher and its arguments, to a name and a grid


def _by_hand(kernel: Any, args: Any, kwargs: Any) -> tuple[str, Any]:
    """Return the name and grid of a hand-written kernel's launch.

    A grid that is a function is replaced in `kwargs` by its result, so that it is called only once.
    """
    if callable(kwargs.get("grid")):
        names = getattr(kernel, "arg_names", ())
        defaults = {p.name: p.default for p in getattr(kernel, "params", ()) if p.has_default}
        given = {**defaults, **dict(zip(names, args)), **kwargs}
        kwargs["grid"] = kwargs["grid"](given)
    return kernel.fn.__name__, kwargs.get("grid")


def _by_inductor(tuner: Any, args: Any, kwargs: Any) -> tuple[str, Any]:
    name = tuner.inductor_meta.get("kernel_name") or tuner.fn.__name__
    if not hasattr(tuner, "_interpret_args_grid") or len(tuner.launchers) != 1:  # it is not tuned yet
        return name, None
    return name, tuner._interpret_args_grid(args, tuner.launchers[0].config)[1]


# By module: its class whose `run` launches a kernel, and the function that names a launch.
LAUNCHERS: dict[str, tuple[str, Naming]] = {
    "triton.runtime.jit": ("JITFunction", _by_hand),
    "triton.runtime.interpreter": ("InterpretedFunction", _by_hand),
    "torch._inductor.runtime.triton_heuristics": ("CachingAutotuner", _by_inductor),
}


def wrap_launcher(kernels: Kernels, module: Any) -> None:
    class_name, naming = LAUNCHERS[module.__name__]
    launcher = getattr(module, class_name, None)
    if launcher is None:
        return
    real = launcher.run

    def launch(kernel: Any, args: Any, kwargs: Any, caller: Any) -> Any:
        try:
            name, grid = naming(kernel, args, kwargs)
            grid = None if grid is None else [int(size) for size in grid]
        except Exception:  # the launch itself will say what is wrong
            name, grid = type(kernel).__name__, None
        named = {word: value for word, value in kwargs.items() if word not in ("grid", "warmup", "stream")}
        described = kernels.describe(f"triton.{name}", args, {"grid": grid, **named} if grid else named)
        kind = GENERATED if naming is _by_inductor else f"the Triton kernel {name}"
        # The ops with which Triton tunes or interprets a kernel are not the program's, so they are not recorded.
        with torch._C._DisableTorchDispatch():
            return kernels.run(described, kind, real, (kernel, *args), kwargs, caller)

    @functools.wraps(real)
    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup"):
            return real(kernel, *args, **kwargs)
        return uninterrupted(launch, kernel, args, kwargs, sys._getframe(1))

    hide_from_compiler(run)
    launcher.run = run
