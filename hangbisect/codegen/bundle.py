"""Copying definitions from our source into a script for another Python."""

import ast
import functools
import sys
from collections import defaultdict
from importlib.resources import files

_RUNTIME = (
    *(f"under_test/workaround/{name}" for name in ("dispatch", "same_size", "in_pieces")),
    *(f"ops/under_test/{name}" for name in ("axes", "conv_tiles")),
    *(f"under_test/workaround/{name}" for name in ("replaced", "start")),
)


def needed_by(source: str) -> tuple[list[str], list[str]]:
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
        source = files("hangbisect").joinpath(f"{module}.py").read_text("utf-8")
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
