"""Detects tensor subclasses that only wrap other tensors, as quantised weights and DTensor do.

An op on one of these launches nothing itself. The ops that it runs on the inner tensors are the ones to record.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from .arguments import tensors_among

# torch's compiler works with these, and they expect a mode of their own to be called before them.
_OF_THE_COMPILER = ("FakeTensor", "FunctionalTensor")
_MOST_CLASSES = 1024
_is_a_wrapper: dict[type, bool] = {}


def runs_other_ops(types: Any, args: Any, kwargs: Any) -> bool:
    """Return whether a wrapper subclass among the arguments will turn this op into other ops.

    `types` are their classes.
    """
    # A mode below ours would be passed over if we left the op to the subclass.
    if _get_current_dispatch_mode() is not None or any(kind.__name__ in _OF_THE_COMPILER for kind in types):
        return False
    types = [kind for kind in types if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__]
    if not all(kind in _is_a_wrapper for kind in types):
        with torch._C.DisableTorchFunction():
            _learn(types, [*args, *kwargs.values()])
    return any(_is_a_wrapper.get(kind, True) for kind in types)


def _learn(types: Any, values: Any) -> None:
    """Note which subclasses have no memory of their own. Any other may run the op with every mode turned off."""
    if len(_is_a_wrapper) >= _MOST_CLASSES:
        _is_a_wrapper.clear()
    for tensor in tensors_among(values):
        if type(tensor) in types and tensor.numel():
            try:
                _is_a_wrapper[type(tensor)] = tensor.data_ptr() == 0
            except RuntimeError:  # it has no storage at all
                _is_a_wrapper[type(tensor)] = True
