"""Keeps torch's optimizers off their fused or foreach kernels, whatever the program or its checkpoint asks for.

Only the step functions are replaced, so an optimizer's settings and saved state stay as they were.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any, Iterator


def optimizers_with(prefix: str) -> Iterator[tuple[Any, str]]:
    """Yield the module and the name of each optimizer that has a step function with this prefix."""
    for path, module in list(sys.modules.items()):
        name = path.rpartition(".")[2]
        if path.startswith("torch.optim.") and prefix + name.lstrip("_") in vars(module):
            yield module, name.lstrip("_")


def hold_foreach_optimizers_off() -> None:
    for module, name in optimizers_with("_multi_tensor_"):
        setattr(module, f"_multi_tensor_{name}", getattr(module, f"_single_tensor_{name}"))


def hold_fused_optimizers_off() -> None:
    for module, name in optimizers_with("_fused_"):
        setattr(module, f"_fused_{name}", partial(unfused_step, module, name))


def unfused_step(module: Any, name: str, params: list[Any], grads: list[Any], *state: Any, **named: Any) -> None:
    """Do a fused step without its kernel, including the skipping and unscaling that GradScaler leaves to it."""
    grad_scale, found_inf = named["grad_scale"], named["found_inf"]
    if found_inf is not None and found_inf.item():
        return
    for grad in grads if grad_scale is not None else ():
        grad.div_(grad_scale.to(grad.device).reshape(()))
    named.update(grad_scale=None, found_inf=None)
    on_gpu = all(param.is_cuda for param in params)
    if on_gpu and "capturable" in named:  # a fused optimizer keeps its step counts on the GPU
        named["capturable"] = True
    getattr(module, f"_multi_tensor_{name}" if on_gpu else f"_single_tensor_{name}")(params, grads, *state, **named)
