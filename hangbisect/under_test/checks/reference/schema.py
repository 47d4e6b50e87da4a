"""An op and its arguments, by the names in its schema."""

import functools
import re
from typing import Any, Callable, Dict, List, NamedTuple

import torch

from .tensors import is_plain, leaves, tensors_in

Named = Dict[str, Any]  # an op's arguments, by their names in its schema


def any_of(names: str) -> Callable[[str], Any]:
    """Return a test of whether a name matches one of these regular expressions, which spaces separate."""
    return re.compile("|".join(names.split())).fullmatch


_IGNORES_SELF = any_of("copy fill zero .*_like new_.* _foreach_(copy|zero) normal uniform random exponential")
ORDERS = any_of("arg(max|min|sort) sort topk max min (nan)?median kthvalue cum(max|min)")


class OpSchema(NamedTuple):
    """An overload of an op, with what its schema says of its arguments."""

    func: Any
    name: str  # the same for its in-place form
    defaults: Named  # every argument, in order
    types: Dict[str, str]  # of the arguments that are not `out=`
    written: List[str]
    outs: List[str]

    def named(self, args: Any, kwargs: Named) -> Named:
        """Return a call's arguments by name, with the defaults filled in."""
        return {**self.defaults, **dict(zip(self.defaults, args)), **kwargs}

    def unread(self, a: Named) -> List[str]:
        """Return the arguments whose values the op ignores, and which may be uninitialised memory."""
        no_share = isinstance(a.get("beta"), (int, float)) and a["beta"] == 0 and "add" in self.name
        unread = [*self.outs, "logsumexp"]  # logsumexp has uninitialised padding
        if no_share or _IGNORES_SELF(self.name):
            return [*unread, "self"]
        return [*unread, "running_mean", "running_var"] if a.get("training") else unread

    def inputs(self, a: Named) -> List[Any]:
        """Return the values that the op reads, as one flat list."""
        unread = self.unread(a)
        return leaves([value for name, value in a.items() if name not in unread])

    def results(self, a: Named, result: Any) -> List[Any]:
        """Return the op's results in order, with None for by-products, which differ from one kernel to the next."""
        if result is None:
            return tensors_in([a[name] for name in self.written])
        found = leaves(result)
        wanted = a.get("output_mask") or a.get("grad_input_mask") or [True] * len(found)
        if isinstance(result, tuple) and "backward" not in self.name and not ORDERS(self.name):
            gave_up = self.name.startswith(("linalg", "_linalg")) and self.name.endswith("_ex") and found[-1].any()
            wanted = [False, True] if self.name.endswith("svd") else [not gave_up]
        return [t if keep and is_plain(t) else None for t, keep in zip(found, wanted)]

    def call(self, a: Named, func: Any = None, **outs: Any) -> Any:
        """Call the op, or another overload that takes the same arguments."""
        formals = self.func._schema.arguments
        args = [a[formal.name] for formal in formals if not formal.kwarg_only]
        return (func or self.func)(*args, **{f.name: a[f.name] for f in formals if f.kwarg_only}, **outs)


@functools.lru_cache(maxsize=None)
def schema_of(func: Any) -> OpSchema:
    formals = func._schema.arguments
    written = [formal for formal in formals if formal.alias_info is not None and formal.alias_info.is_write]
    name = re.sub(r"^aten::|(?<!_)_$", "", func._schema.name)
    defaults = {formal.name: formal.default_value for formal in formals}
    outs = [formal.name for formal in written if formal.kwarg_only]
    types = {formal.name: str(formal.type) for formal in formals if formal.name not in outs}
    return OpSchema(func, name, defaults, types, [formal.name for formal in written], outs)


def has_tag(op: OpSchema, tag: str) -> bool:
    return getattr(torch.Tag, tag, None) in op.func.tags
