"""The text of `workaround.py`: what it is for, the calls that apply it, and the part of runtime/ that they need."""

import ast
import functools
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files

from hangbisect.case import SwitchValue, merged
from hangbisect.machine import switches
from hangbisect.machine.facts import Machine
from hangbisect.ops.source import indented
from hangbisect.scripts import sealed
from hangbisect.workarounds.families import BATCHED_PRODUCTS, PRODUCTS
from hangbisect.workarounds.workaround import Step, Workaround

_RUNTIME = ("dispatch", "methods", "pieces", "axes", "conv", "replaced", "start")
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
    summary = "; ".join(f"{workaround.subject}, now {workaround.words}" for workaround in workarounds)
    card = machine.gpu if machine.backend != "cpu" else None
    settings = _switch_lines(change.switches)
    apply = [
        "global torch",
        "import torch",
        "",
        f"notice_changes({machine.torch!a}, {card!a})",
        *(["set_switches()"] if settings else []),
        *_mending(workarounds, "cpu" if machine.backend == "cpu" else "cuda"),
    ]
    functions = ["\n".join(["def apply():", *indented(apply)])]
    if settings:
        functions.append("\n".join(["def set_switches():", *indented(settings)]))
    last_line = _call("start", ["apply", sealed.literal(change.env), ascii(summary)])
    imports, definitions = _needed_by("\n".join([*functions, last_line]))
    opening = "\n".join([*_heading(workarounds, machine), "", "from __future__ import annotations", "", *imports])
    return "\n\n\n".join([opening, *functions, *definitions, *sealed.helper_for(change.env), last_line]) + "\n"


def _heading(workarounds: Sequence[Workaround], machine: Machine) -> Iterator[str]:
    yield "# Written by hangbisect; it needs only torch. It works around:\n#"
    for workaround in workarounds:
        yield _comment(workaround.subject, "#   ")
        yield _comment(f"now {workaround.words}", "#       ")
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


def _mending(workarounds: Sequence[Workaround], device: str) -> Iterator[str]:
    steps = [step for workaround in workarounds for step in workaround.steps]
    # Pieces are cut last, so that no other method takes them over their limits again.
    for step in sorted(steps, key=lambda step: "in_pieces" in step.method):
        for one in (step, *_into_out(step)):
            when = [f"when={one.when}"] if one.when else []
            yield _call("mend", [ascii(list(one.ops)), ascii(device), one.method, *when])
    for op in dict.fromkeys(op for step in steps for op in step.ops):
        yield from (f"wrap_if_replaced({arguments})" for arguments in _WRAPPERS.get(op, ()))


def _into_out(step: Step) -> list[Step]:
    if step.ops not in (PRODUCTS, BATCHED_PRODUCTS):
        return []
    return [Step(tuple(f"{op}.out" for op in step.ops), f"partial(into_out, method={step.method})", step.when)]


def _call(function: str, arguments: Sequence[str]) -> str:
    line = f"{function}({', '.join(arguments)})"
    return (
        line if len(line) <= _WIDTH - 4 else "\n".join([f"{function}(", *indented(f"{a}," for a in arguments), ")"])
    )


def _needed_by(source: str) -> tuple[list[str], list[str]]:
    """The imports and the definitions that this source names, and those that they name in turn."""
    modules, definitions = _runtime()
    needed: set[str] = set()
    unread = [source]
    while unread:
        names = {node.id for node in ast.walk(ast.parse(unread.pop())) if isinstance(node, ast.Name)} - needed
        needed |= names
        unread += (definitions[name] for name in names if name in definitions)
    members = defaultdict(list)
    for name in sorted(needed & modules.keys()):
        members[modules[name]].append(name)
    imports = [
        line if line.startswith("import") else f"{line} {', '.join(names)}" for line, names in members.items()
    ]
    imports.sort(key=lambda line: (line.startswith("from"), line))
    return imports, [text for name, text in definitions.items() if name in needed]


@functools.cache
def _runtime() -> tuple[dict[str, str], dict[str, str]]:
    """By name: how each import from the standard library begins, and the text of each definition."""
    modules, definitions = {}, {}
    for module in _RUNTIME:
        source = files("hangbisect.workarounds.runtime").joinpath(f"{module}.py").read_text("utf-8")
        for node in ast.parse(source).body:
            text = "\n".join(source.split("\n")[node.lineno - 1 : node.end_lineno])
            match node:
                case ast.Import([alias]) if alias.name != "torch":
                    modules[alias.name.partition(".")[0]] = text
                case ast.ImportFrom(origin, aliases, 0) if origin in sys.stdlib_module_names:
                    modules |= {alias.name: f"from {origin} import" for alias in aliases}
                case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Assign([ast.Name(name)]):
                    definitions[name] = text
    return modules, definitions
