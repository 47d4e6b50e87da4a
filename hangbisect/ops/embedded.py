"""The reference as text, for scripts. Our own process cannot import it, since it imports torch."""

import ast
import functools
import textwrap
from pathlib import Path

_FOLDER = Path(__file__).parent.parent / "under_test" / "checks" / "reference"
_MODULES = ("tensors", "schema", "formulas", "pieces", "comparison", "expectation")  # each needs those before it


@functools.cache
def reference_definition() -> str:
    """Defines `load_reference()`, which returns `expect`. Its other names stay inside it."""
    imports, bodies = set(), []
    for module in _MODULES:
        source = (_FOLDER / f"{module}.py").read_text()
        nodes = [node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)]
        imports |= {ast.unparse(node) for node in nodes if not getattr(node, "level", 0)}
        bodies.append("\n".join(source.split("\n")[nodes[-1].end_lineno :]))
    text = "\n".join([*sorted(imports), *bodies])
    return f"def load_reference():\n{textwrap.indent(text, '    ')}\n    return expect\n"


@functools.cache
def tolerances() -> dict[str, float]:
    """The reference's own table, by dtype."""
    _, _, rest = (_FOLDER / "comparison.py").read_text().partition("\nTOLERANCE = ")
    return dict(ast.literal_eval(rest.partition("\n")[0]))
