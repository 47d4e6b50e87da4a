"""One op as the tracer recorded it."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from hangbisect.model.case import SwitchValue
from hangbisect.under_test.common import ring


class Region(msgspec.Struct, frozen=True):
    """One call of a graph that torch.compile has compiled."""

    function: str  # such as "Block.forward in model.py"
    size: int = 0  # the number of elements in its inputs, not counting parameters
    backward: bool = False


class Call(msgspec.Struct, frozen=True):
    """One recorded call of an op. `args` is None if the arguments did not fit in the record."""

    op: str
    launches: bool = False
    lines: tuple[str, ...] = ()  # the source lines that called it, innermost first
    args: list[Any] | None = None
    kwargs: dict[str, Any] = {}
    names: list[str] = []  # the names of `args` in the op's schema
    backends: list[str] = []  # the attention backends that were enabled
    switches: dict[str, SwitchValue] = {}
    module: str | None = None
    forward_lines: tuple[str, ...] = ()
    region: Region | None = None  # the compiled code that it is part of
    after: tuple[str, ...] = ()  # for GPU work that the tracer did not see: the line of the last op before it
    behind: bool = False  # it was queued behind a collective, and not waited for
    thread: int | None = None  # as threading.get_ident() gives it
    tid: int | None = None  # the thread's id in the OS, which for the main thread is the pid
    passed_before: int | None = None  # how often the same case had already succeeded in its process
    # Not in the record itself:
    pid: int = 0
    number: int = 0
    state: int = ring.DONE
    began: float = 0.0
    error: str | None = None

    @property
    def line(self) -> str | None:
        """The innermost line that called the op.

        For an op in a GPU's backward pass, the line of its forward call.
        """
        return next(iter(self.lines or self.forward_lines), None)

    @property
    def own_line(self) -> str | None:
        """The outermost line that was recorded, which is the user's own if any is."""
        return next(reversed(self.lines or self.forward_lines), None)


def tensors_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict) and "shape" in value:
        yield value


def device_of(call: Call) -> str:
    values = [*(call.args or ()), *call.kwargs.values()]
    places = [v["device"] for v in (*tensors_in(values), *values) if isinstance(v, dict) and "device" in v]
    return str(next((place for place in places if place != "cpu"), "cpu"))


def spelled_op(op: str) -> str:
    """Return an op's name for display. A custom op is spelled as its author spelled it: `sage::attn`."""
    recorded = re.fullmatch(r"(?!aten\.)(\w+)\.(\w+\.\w+)", op)
    return f"{recorded[1]}::{recorded[2].removesuffix('.default')}" if recorded else op


def spelled_call(call: Call) -> str:
    """Return the call for display, such as `aten.cumsum.default(float32[4, 300], 1)`."""
    if call.args is None:
        return spelled_op(call.op)
    named = (f"{name}={_spelled(value)}" for name, value in call.kwargs.items())
    return f"{spelled_op(call.op)}({', '.join([*map(_spelled, call.args), *named])})"


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        return f"{value['dtype']}{value['shape']}" if "shape" in value else str(next(iter(value.values())))
    return repr(value)
