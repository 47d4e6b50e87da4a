"""`trace --save-inputs`: saves an op's tensors in a file that loads without running code.

The file is one line of JSON, and then the values. The line lists the tensors in the order of the arguments: `{"op":
NAME, "tensors": [{"dtype", "shape", "stride", "at"}]}`. Each tensor's values begin `at` bytes after the line, in
row-major order. Along an axis of stride 0 only one is stored.
"""

from __future__ import annotations

import json
import os
from typing import Any

import torch as torch

from ..os import disk
from .reference.tensors import is_plain, tensors_in

MOST_BYTES = 256 * 2**20


def save_inputs(path: str, func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    """Save the op's tensors, and return None once they are on the disk. Otherwise return why, and leave no file."""
    tensors = tensors_in([args, list(kwargs.values())])
    try:
        problem = _why_not_saved(tensors)
        if problem is None:
            _write(path, str(func), tensors)
    except (OSError, RuntimeError) as error:
        problem = f"they could not be saved: {error}".partition("\n")[0]
    if problem and os.path.isfile(path):
        os.unlink(path)  # it holds the inputs of an earlier call
    return problem


def _stored(tensor: Any) -> Any:
    return tensor.detach()[tuple(slice(None if step else 1) for step in tensor.stride())]


def _bytes(tensor: Any) -> int:
    return int(_stored(tensor).numel() * tensor.element_size())


def _why_not_saved(tensors: list[Any]) -> str | None:
    if not all(map(is_plain, tensors)):
        return "one of them is not a plain dense tensor"
    total = sum(map(_bytes, tensors))
    return f"they take {total / 2**20:.1f} MiB, over the limit of 256 MiB" if total > MOST_BYTES else None


def _write(path: str, op: str, tensors: list[Any]) -> None:
    listed, at = [], 0
    for tensor in tensors:
        listed.append({"dtype": str(tensor.dtype)[6:], "shape": tensor.shape, "stride": tensor.stride(), "at": at})
        at += _bytes(tensor)
    partial = f"{path}.{os.getpid()}"
    with open(partial, "wb") as file:
        file.write(json.dumps({"op": op, "tensors": listed}).encode() + b"\n")
        for tensor in (_stored(tensor) for tensor in tensors if tensor.numel()):
            values = bytearray(_bytes(tensor))
            torch.frombuffer(values, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
            file.write(values)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)
    disk.sync_folder(os.path.dirname(os.path.abspath(path)))
