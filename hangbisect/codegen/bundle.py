"""Copies definitions from our source into a script for another Python, which cannot import them from us.

Every file in a set of folders is searched, so no two of those may define one name. The script imports torch itself.
"""

import ast
import functools
import graphlib
import symtable
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple

WORKAROUND_CODE = ("hangbisect.under_test.workaround", "hangbisect.ops.under_test")
CHECKING_CODE = ("hangbisect.under_test.checks.reference",)


class _Import(NamedTuple):
    module: str | None  # None for a plain `import`
    alias: str  # such as `partial`, or `importlib.util`


@dataclass(frozen=True)
class _Source:
    """The top-level names of some packages, each with the import or the definition that binds it."""

    imports: dict[str, set[_Import]]
    definitions: dict[str, str]  # in an order in which they can run


def needed_by(source: str, packages: tuple[str, ...] = WORKAROUND_CODE) -> tuple[list[str], list[str]]:
    """Return the imports and the definitions that this source needs, directly or indirectly."""
    available = _read(packages)
    needed: set[str] = set()
    unread = [source]
    while unread:
        names = _global_names(unread.pop()) - needed
        needed |= names
        unread += (available.definitions[name] for name in names if name in available.definitions)
    imports = {one for name in needed for one in available.imports.get(name, ())}
    definitions = (text for name, text in available.definitions.items() if name in needed)
    return _import_lines(imports), list(dict.fromkeys(definitions))  # one statement may bind several names


@functools.lru_cache(maxsize=1024)
def _global_names(source: str) -> frozenset[str]:
    """Return the global names that the source uses, leaving out its functions' local variables."""
    names: set[str] = set()
    scopes = [symtable.symtable(source, "<bundle>", "exec")]
    while scopes:
        scope = scopes.pop()
        names |= {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
        scopes += scope.get_children()
    return frozenset(names)


def _import_lines(imports: set[_Import]) -> list[str]:
    by_module = defaultdict(list)
    for module, alias in imports:
        by_module[module].append(alias)
    plain = [f"import {alias}" for alias in sorted(by_module.pop(None, []))]
    return plain + sorted(f"from {module} import {', '.join(sorted(names))}" for module, names in by_module.items())


@functools.cache
def _read(packages: tuple[str, ...]) -> _Source:
    imports: dict[str, set[_Import]] = defaultdict(set)
    definitions: dict[str, str] = {}
    for module, source in _in_import_order(packages):
        lines = source.split("\n")
        for node in ast.parse(source).body:
            for name, one in _standard_imports(node):
                imports[name].add(one)
            for name in _defined_names(node):
                if name in definitions:
                    raise ValueError(f"{module} defines {name}, and so does another file that is copied with it")
                definitions[name] = _text_of(node, lines)
    return _Source(dict(imports), definitions)


def _in_import_order(packages: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return each module's name and source, ordered so that a module comes after those that it imports."""
    sources = {
        f"{package}.{file.name.removesuffix('.py')}": file.read_text("utf-8")
        for package in packages
        for file in sorted(files(package).iterdir(), key=lambda file: file.name)
        if file.name.endswith(".py")
    }
    imported = {
        module: [
            f"{module.rpartition('.')[0]}.{node.module}" if node.level else node.module or ""
            for node in ast.parse(source).body
            if isinstance(node, ast.ImportFrom)
        ]
        for module, source in sources.items()
    }
    order = graphlib.TopologicalSorter(imported).static_order()
    return [(module, sources[module]) for module in order if module in sources]


def _standard_imports(node: ast.stmt) -> Iterator[tuple[str, _Import]]:
    """Yield each name that the statement imports from the standard library, with its import."""
    if isinstance(node, ast.ImportFrom) and node.level:
        return
    if isinstance(node, ast.Import | ast.ImportFrom):
        module = node.module if isinstance(node, ast.ImportFrom) else None
        for alias in node.names:
            if module != "__future__" and (module or alias.name).partition(".")[0] in sys.stdlib_module_names:
                yield alias.asname or alias.name.partition(".")[0], _Import(module, ast.unparse(alias))


def _defined_names(node: ast.stmt) -> list[str]:
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.AnnAssign(ast.Name(name)):
            return [name]
        case ast.Assign(targets):
            return [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]
    return []


def _text_of(node: ast.stmt, lines: list[str]) -> str:
    """Return the statement as it is written, with its decorators and the comment above it."""
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
    while first and lines[first - 1].startswith("#"):
        first -= 1
    return "\n".join(lines[first : node.end_lineno])
