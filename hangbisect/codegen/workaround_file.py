"""The text of `workaround.py`: what it is for, the calls that apply it, and the definitions that they need."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from hangbisect.codegen import sealed
from hangbisect.codegen.bundle import needed_by
from hangbisect.model import switches
from hangbisect.model.case import Hook, SwitchValue, merged
from hangbisect.model.machine import Machine
from hangbisect.model.workaround import Workaround
from hangbisect.ops.families import BATCHED_PRODUCTS, PRODUCTS
from hangbisect.ops.source import indented

_WIDTH = 116
# The functions that Python code may have replaced, by the op that they lead to.
_WRAPPERS = {
    "addmm": ['torch.nn.functional, "linear", wrapped_linear'],
    "convolution": ['torch.nn.functional, "conv2d", wrapped_conv2d'],
    "_softmax": ['torch, "softmax", wrapped_softmax', 'torch.nn.functional, "softmax", wrapped_softmax'],
    "scaled_dot_product_attention": ['torch.nn.functional, "scaled_dot_product_attention", wrapped_attention'],
}
_USE = """\
# Put `import workaround` at the top of the program, or run it as:  python workaround.py -- COMMAND..."""


def workaround_text(workarounds: Sequence[Workaround], machine: Machine) -> str:
    change = merged(workaround.change for workaround in workarounds)
    summary = "; ".join(f"{workaround.subject}, now {workaround.description}" for workaround in workarounds)
    card = machine.gpu if machine.backend != "cpu" else None
    settings = _switch_lines(change.switches)
    apply = [
        "global torch",
        "import torch",
        "",
        f"notice_changes({machine.torch!a}, {card!a})",
        *(["set_switches()"] if settings else []),
        *_hook_lines(workarounds, "cpu" if machine.backend == "cpu" else "cuda"),
    ]
    functions = ["\n".join(["def apply():", *indented(apply)])]
    if settings:
        functions.append("\n".join(["def set_switches():", *indented(settings)]))
    last_line = _call("start", ["apply", sealed.literal(change.env), ascii(summary)])
    imports, definitions = needed_by("\n".join([*functions, last_line]))
    opening = "\n".join([*_heading(workarounds, machine), "", "from __future__ import annotations", "", *imports])
    return "\n\n\n".join([opening, *functions, *definitions, *sealed.helper_for(change.env), last_line]) + "\n"


def _heading(workarounds: Sequence[Workaround], machine: Machine) -> Iterator[str]:
    yield "# Written by hangbisect; it needs only torch. It works around:\n#"
    for workaround in workarounds:
        yield _comment(workaround.subject, "#   ")
        yield _comment(f"now {workaround.description}", "#       ")
    device = machine.cpu if machine.backend == "cpu" else machine.gpu
    stack = (machine.torch and f"torch {machine.torch}", machine.runtime, device, machine.arch)
    yield "#\n" + _comment(f"Seen on: {', '.join(filter(None, stack)) or 'a stack that is not known'}", "# ")
    yield _USE


def _comment(text: str, margin: str) -> str:
    """Escaping keeps a line break in a user's text from ending the comment."""
    return textwrap.fill(ascii(text)[1:-1], _WIDTH, initial_indent=margin, subsequent_indent=margin)


def _switch_lines(settings: Mapping[str, SwitchValue | None]) -> list[str]:
    values = {name: switches.BY_NAME[name].default if value is None else value for name, value in settings.items()}
    return switches.statements({name: value for name, value in values.items() if value is not None})


def _hook_lines(workarounds: Sequence[Workaround], device: str) -> Iterator[str]:
    hooks = [hook for workaround in workarounds for hook in workaround.hooks]
    # Pieces are cut last, so that no other method takes them over their limits again.
    for hook in sorted(hooks, key=lambda hook: "in_pieces" in hook.method):
        for one in (hook, *_into_out(hook)):
            when = [f"when={one.when}"] if one.when else []
            yield _call("add_hook", [ascii(list(one.ops)), ascii(device), one.method, *when])
    for op in dict.fromkeys(op for hook in hooks for op in hook.ops):
        yield from (f"wrap_if_replaced({arguments})" for arguments in _WRAPPERS.get(op, ()))


def _into_out(hook: Hook) -> list[Hook]:
    if hook.ops not in (PRODUCTS, BATCHED_PRODUCTS):
        return []
    return [Hook(tuple(f"{op}.out" for op in hook.ops), f"partial(into_out, method={hook.method})", hook.when)]


def _call(function: str, arguments: Sequence[str]) -> str:
    line = f"{function}({', '.join(arguments)})"
    return (
        line if len(line) <= _WIDTH - 4 else "\n".join([f"{function}(", *indented(f"{a}," for a in arguments), ")"])
    )
