"""A repro as the report shows it: without the name of the home folder, and still able to run."""

import ast
import itertools
import re
from collections.abc import Iterator

from hangbisect.under_test.common.identity import home_pattern


def without_home(script: str) -> str:
    """Return the script with each path in the home folder written as a call of `os.path.expanduser`."""
    home = home_pattern()
    if not home.search(script):
        return script
    try:
        literals = sorted(_literals(ast.parse(script)), key=lambda node: (node.lineno, node.col_offset))
    except SyntaxError:  # it was written for a later Python than ours
        return script
    source = script.encode()  # a node's columns count bytes
    starts = [0, *itertools.accumulate(map(len, source.splitlines(keepends=True)))]
    pieces, done = [], 0
    for node in literals:
        start = starts[node.lineno - 1] + node.col_offset
        end = starts[(node.end_lineno or 1) - 1] + (node.end_col_offset or 0)
        text = source[start:end].decode()
        if home.search(text):
            has_os = re.search(rb"^import os\b(?! as)", source[:start], re.MULTILINE)
            pieces += [source[done:start].decode(), _with_expanduser(text, "os" if has_os else "__import__('os')")]
            done = end
    return home.sub("~", "".join([*pieces, source[done:].decode()]))  # what is left is in comments


def _literals(node: ast.AST) -> Iterator[ast.expr]:
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
    if isinstance(node, ast.expr) and (is_text or isinstance(node, ast.JoinedStr)):
        yield node
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):  # a docstring
        for child in ast.iter_child_nodes(node):
            yield from _literals(child)


def _with_expanduser(literal: str, os_module: str) -> str:
    home = home_pattern()
    first, *others = home.finditer(literal)
    begins_with_it = re.fullmatch(r"[A-Za-z]{0,2}['\"]+", literal[: first.start()])
    if begins_with_it and not others and literal[first.end()] in "/'\"":
        return f"{os_module}.path.expanduser({home.sub('~', literal)})"
    prefix = "b" if re.match("[rR]?[bB]", literal) else ""
    return f"{home.sub('<home>', literal)}.replace({prefix}'<home>', {os_module}.path.expanduser({prefix}'~'))"
