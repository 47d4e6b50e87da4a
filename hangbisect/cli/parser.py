"""Wiring commands to Typer."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import typer
from typer.core import TyperCommand

from hangbisect.cli.declarations import Command
from hangbisect.cli.grouped_help import GroupedCommands, write_options
from hangbisect.cli.options import Parameter, Values

_WORDS = "hangbisect.words"


class _Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        write_options(self.get_params(ctx), ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse the arguments, also accepting a switch spelled as a choice: `--bias off` means `--no-bias`."""
        switches = {param.opts[0]: param.secondary_opts[0] for param in self.params if param.secondary_opts}
        end = args.index("--") if "--" in args else len(args)
        spelled: list[str] = []
        for word in args[:end]:
            flag, _, value = word.partition("=")
            if word in ("on", "off") and spelled and spelled[-1] in switches:
                flag, value = spelled.pop(), word
            is_choice = flag in switches and value in ("on", "off")
            spelled.append((flag if value == "on" else switches[flag]) if is_choice else word)
        ctx.meta[_WORDS] = spelled
        return super().parse_args(ctx, spelled + args[end:])


def parser(commands: Iterable[Command], act: Callable[[str, Values], Any], **more: Any) -> typer.Typer:
    """Return the Typer app for these commands.

    Each calls `act` with its name and its values, among which `words` holds the arguments before any `--`.
    """
    # Without rich, whose import alone would take longer than all the rest of --help.
    app = typer.Typer(cls=GroupedCommands, rich_markup_mode=None, pretty_exceptions_enable=False, **more)
    for command in commands:
        app.command(
            command.name,
            cls=_Command,
            help=_help(command),
            short_help=command.summary.partition(". ")[0].rstrip(".") + ".",
        )(_callback(command, act))
    return app


def _help(command: Command) -> str:
    infos = (parameter.annotation.__metadata__[0] for parameter in command.parameters)
    arguments = [f"{info.metavar}: {info.help}" for info in infos if info.hidden]
    return "\n\n".join([command.summary, *arguments, f"\b\nExample: hangbisect {command.name} {command.example}"])


def _callback(command: Command, act: Callable[[str, Values], Any]) -> Callable[..., Any]:
    def callback(context: typer.Context, **values: Any) -> Any:
        return act(command.name, values | {"words": context.meta[_WORDS]})

    parameters = [Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context), *command.parameters]
    callback.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return callback
