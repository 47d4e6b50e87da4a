"""--help in groups, with what most people need first."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from typer.core import TyperGroup

from hangbisect.cli.options import OWN
from hangbisect.ops import catalogue

_THE_CASE, _OTHERS = "The case", "Others"
_OPTIONS = {
    "Most used": (
        "--dim --choice --dtype --timeout --stall-after --check --python --list --all --job --kill --max-runs "
        "--max-hangs --retry-last"
    ),
    _THE_CASE: "",
    "Where it runs": "--device --launcher --env --setup",
    "What counts as a failure": "--tries --soak --slow-after --stop-after --startup-timeout --assume-hangs",
    "The search": "--flag --keep --save-inputs --no-shrink --no-confirm --hang-cost --max-time",
    "Processes": "--reuse-process --no-spares --cold",
    "A wedged device": "--control --recover --recover-timeout",
    "Output": "--out --json --junit --format --plot",
}
_COMMANDS = {
    "For a program": "fix trace attach watch",
    "For one op": " ".join(op.name for op in catalogue.COMMANDS),
    "For many cases or environments": "doctor scan run versions",
    "For an earlier run": "resume report",
}


def write_options(params: Iterable[Any], ctx: Any, formatter: Any) -> None:
    """Write a command's options under their headings."""
    shown = {param.opts[0]: param for param in params if not param.hidden}

    def otherwise(flag: str) -> str:
        return _THE_CASE if shown[flag].name.startswith(OWN) else _OTHERS

    _write_groups(
        {flag: param.get_help_record(ctx) for flag, param in shown.items()}, _OPTIONS, otherwise, formatter
    )


class GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        rows = {name: (name, command.short_help or "") for name, command in self.commands.items()}
        _write_groups(rows, _COMMANDS, lambda name: _OTHERS, formatter)


def _write_groups(
    rows: Mapping[str, tuple[str, str]], groups: Mapping[str, str], otherwise: Callable[[str], str], formatter: Any
) -> None:
    listed = " ".join(groups.values()).split()
    for title in (*groups, _OTHERS):
        names = [name for name in groups.get(title, "").split() if name in rows]
        names += [name for name in rows if name not in listed and otherwise(name) == title]
        if names:
            with formatter.section(title):
                formatter.write_dl([rows[name] for name in names])
