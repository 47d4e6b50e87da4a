"""The reference as text, for scripts. Our own process cannot import it, since it imports torch."""

import ast
import functools
import textwrap
from pathlib import Path

_REFERENCE = Path(__file__).parent.parent / "values" / "reference.py"


@functools.cache
def reference_definition() -> str:
    """Defines `load_reference()`, which returns `expect`. Its other names stay inside it."""
    return f"def load_reference():\n{textwrap.indent(_REFERENCE.read_text(), '    ')}\n    return expect\n"


@functools.cache
def tolerances() -> dict[str, float]:
    """The reference's own table, by dtype."""
    _, _, rest = _REFERENCE.read_text().partition("\nTOLERANCE = ")
    return dict(ast.literal_eval(rest.partition("\n")[0]))
