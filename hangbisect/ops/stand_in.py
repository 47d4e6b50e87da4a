"""A backend's own op is chosen by the op that programs call, and only there can another way be taken."""

import re

from msgspec.structs import replace

from hangbisect.model.case import Case
from hangbisect.ops.aten import size_of, tensor_tables
from hangbisect.ops.catalogue import build

_FUSED_ATTENTION = re.compile(r"_?scaled_dot_product_(?:(flash|efficient|cudnn)_)?attention")
_LIBRARY_BATCH_NORM = re.compile(r"(?:cudnn|miopen)_batch_norm")


def stand_in(case: Case) -> Case:
    """A call of the same sizes to the op that chooses this one, or the case itself."""
    target, tensors = case.params.get("target", ""), tensor_tables(case)
    backward = "backward" in target
    if (fused := _FUSED_ATTENTION.match(target)) and all(len(t["tensor"]) == 4 for t in tensors[:3]):
        query, key = ([size_of(size, case.dims) for size in t["tensor"]] for t in tensors[backward : backward + 2])
        options = {"kv": key[2], "dtype": case.choices["dtype"], "backend": fused[1], "backward": backward}
        return replace(build("attention", query, options), env=case.env, switches=case.switches)
    if _LIBRARY_BATCH_NORM.match(target):
        image, weight = tensors[0], tensors[1 + backward]
        statistics = [{"none": True}] * 2 if backward or case.params["args"][5] else case.params["args"][3:5]
        args = [image, weight, weight, *statistics, "none" in statistics[0], 0.1, 1e-5, True]
        return replace(case, params={"target": "batch_norm.default", "args": args, "kwargs": {}})
    return case
