"""The text of `workaround.py`: what it is for, the calls that apply it, and the definitions that they need."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from hangbisect.codegen import sealed
from hangbisect.codegen.bundle import needed_by
from hangbisect.model import switches
from hangbisect.model.case import Hook, SwitchValue, merged
from hangbisect.model.machine import Machine
from hangbisect.model.workaround import Workaround
from hangbisect.ops.source import indented
from hangbisect.under_test.common.trace_files import WORKAROUND_HEADING

_WIDTH = 116
# By aten op: wrappers for the torch functions that call it, in case Python code has replaced those functions.
_WRAPPERS = {
    "addmm": ['torch.nn.functional, "linear", wrapped_linear'],
    "convolution": ['torch.nn.functional, "conv2d", wrapped_conv2d'],
    "_softmax": ['torch, "softmax", wrapped_softmax', 'torch.nn.functional, "softmax", wrapped_softmax'],
    "scaled_dot_product_attention": ['torch.nn.functional, "scaled_dot_product_attention", wrapped_attention'],
}
# The order of several workarounds on one op, after any that is not listed. Splitting undoes padding, both undo a
# layout, and the last four never reach the op's kernel on its device.
_METHOD_ORDER = (
    *("in_wider_dtype", "in_pieces", "padded", "contiguous", "laid_out"),
    *("native_batch_norm", "math_attention", "from_simpler_ops", "on_cpu"),
)
_ATTENTION_BACKENDS = ("flash_sdp", "mem_efficient_sdp", "cudnn_sdp", "math_sdp")
_NO_COMPILED_CACHE = [
    "# That cache would hand back a graph with the attention backend that was chosen in another run.",
    'os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"',
]
_USE = """\
# Put `import workaround` at the top of the program, or run it as:  python workaround.py -- COMMAND...
# To keep it for every program of that Python:  python workaround.py --install  (or --uninstall)"""


def workaround_text(workarounds: Sequence[Workaround], machine: Machine) -> str:
    """Return the text of a workaround.py that applies all of these."""
    change = merged(workaround.change for workaround in workarounds)
    summary = "; ".join(f"{workaround.subject}, now {workaround.description}" for workaround in workarounds)
    card = machine.gpu if machine.backend != "cpu" else None
    lines = [
        *_switch_lines(change.switches),
        *_hook_lines(workarounds, "cpu" if machine.backend == "cpu" else "cuda"),
    ]
    if any("attention" in line for line in lines):
        lines = [*_NO_COMPILED_CACHE, *lines]
    apply = ["global torch", "import torch", "", f"notice_changes({machine.torch!a}, {card!a})", *lines]
    functions = ["\n".join(["def apply():", *indented(apply)])]
    last_line = _call("start", ["apply", sealed.literal(change.env), ascii(summary)])
    imports, definitions = needed_by("\n".join([*functions, last_line]))
    opening = "\n".join([*_heading(workarounds, machine), "", "from __future__ import annotations", "", *imports])
    return "\n\n\n".join([opening, *functions, *definitions, *sealed.helper_for(change.env), last_line]) + "\n"


def _heading(workarounds: Sequence[Workaround], machine: Machine) -> Iterator[str]:
    yield f"{WORKAROUND_HEADING}\n#"
    for workaround in workarounds:
        yield _comment(workaround.subject, "#   ")
        yield _comment(f"now {workaround.description}", "#       ")
    device = machine.cpu if machine.backend == "cpu" else machine.gpu
    environment = (machine.torch and f"torch {machine.torch}", machine.runtime, device, machine.arch)
    yield "#\n" + _comment(
        f"Seen on: {', '.join(filter(None, environment)) or 'a machine that is not known'}", "# "
    )
    yield _USE


def _comment(text: str, margin: str) -> str:
    """Return the text as comment lines. Escaping keeps a line break in a user's text from ending the comment."""
    return textwrap.fill(ascii(text)[1:-1], _WIDTH, initial_indent=margin, subsequent_indent=margin)


def _switch_lines(settings: Mapping[str, SwitchValue | None]) -> list[str]:
    """Return the lines that set torch's switches, and then keep the program from setting them again."""
    wanted = {name: switches.usual_value(name) if value is None else value for name, value in settings.items()}
    values = {name: value for name, value in wanted.items() if value is not None}
    backends = [f"{name.removesuffix('_sdp')}={values.pop(name)}" for name in _ATTENTION_BACKENDS if name in values]
    setters = dict.fromkeys(setter for name in values for setter in switches.BY_NAME[name].setters)
    lines = [*switches.statements(values), *(_call("hold_switch", [*map(ascii, s.split())]) for s in setters)]
    return [*lines, _call("hold_attention_backends", backends)] if backends else lines


def _hook_lines(workarounds: Sequence[Workaround], device: str) -> Iterator[str]:
    """Yield the lines that add the hooks. A hook that names no op is a statement, which is yielded as it is."""
    hooks = list(dict.fromkeys(hook for workaround in workarounds for hook in workaround.hooks))
    for hook in sorted(hooks, key=_place):
        condition = [f"only_if={hook.when}"] if hook.when else []
        yield (
            _call("add_hook", [ascii(list(hook.ops)), ascii(device), hook.method, *condition])
            if hook.ops
            else hook.method
        )
    for op in dict.fromkeys(op for hook in hooks for op in hook.ops):
        yield from (f"wrap_if_replaced({arguments})" for arguments in _WRAPPERS.get(op, ()))


def _place(hook: Hook) -> int:
    """Return a hook's sort key among the hooks of its op. Each hook sees the calls that the earlier ones make."""
    return next((place for place, method in enumerate(_METHOD_ORDER) if method in hook.method), -1)


def _call(function: str, arguments: Sequence[str]) -> str:
    line = f"{function}({', '.join(arguments)})"
    return (
        line if len(line) <= _WIDTH - 4 else "\n".join([f"{function}(", *indented(f"{a}," for a in arguments), ")"])
    )
