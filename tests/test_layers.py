"""Imports point one way, and the tool's own process never loads torch."""

import ast
import subprocess
import sys

import pytest
from harness import ROOT

LAYERS = [
    "version",
    "under_test",
    "model",
    "ops",
    "codegen",
    "readers",
    "saved_inputs",
    "search",
    "remedies",
    "diagnosis",
    "report",
    "store",
    "execution",
    "commands",
    "api",
    "cli",
    "__init__",
    "__main__",
]
SOURCES = sorted(path.relative_to(ROOT / "hangbisect") for path in ROOT.glob("hangbisect/**/*.py"))


def imports(path):
    for node in ast.walk(ast.parse((ROOT / "hangbisect" / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down():
    upward = [
        (str(path), name)
        for path in SOURCES
        for name in imports(path)
        if (name[0] == "hangbisect" and LAYERS.index(name[1]) > LAYERS.index(path.parts[0].removesuffix(".py")))
        or (name[0] == "typer" and path.parts[0] != "cli")
    ]
    assert upward == []


@pytest.mark.parametrize(
    ("folder", "allowed"), [("common", set()), ("os", set()), ("supervisor", set()), ("", {"torch"})]
)
def test_what_runs_in_the_python_under_test_needs_nothing_of_ours(folder, allowed):
    used = {name[0] for path in SOURCES if path.is_relative_to(f"under_test/{folder}") for name in imports(path)}
    assert used - sys.stdlib_module_names == allowed


def test_a_run_never_imports_torch_here():
    script = (
        "import sys, hangbisect as h; print(h.bisect(h.make_case('linear', '8x4')).verdict, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "pass False\n"
