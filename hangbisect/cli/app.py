"""The entry point. It loads no more than `--help` and shell completion need."""

import sys
from typing import Annotated

import typer

from hangbisect.cli import commands
from hangbisect.cli.options import Values
from hangbisect.cli.parser import parser
from hangbisect.version import VERSION


def _act(name: str, values: Values) -> None:
    from hangbisect.cli.actions import perform

    raise typer.Exit(perform(name, values))


def _version(asked: bool) -> None:
    if asked:
        print(f"hangbisect {VERSION}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Find the smallest PyTorch case that hangs a GPU, a workaround, and a script for the bug report.

    \b
    Example: hangbisect linear 3840x2560 --dtype fp16

    Exit codes: 0 all passed, 1 a failure was found, 2 bad usage or input, 3 the device is wedged (resume
    later), 125 nothing could be tested, 130 interrupted.
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    layout = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
    # Declaring the options of all the commands would take a third of the time that --help may take.
    chosen = [command for command in commands.ALL if [command.name] == sys.argv[1:2]]
    parser(chosen or commands.ALL, _act, callback=_root, no_args_is_help=True, context_settings=layout)(
        prog_name="hangbisect"
    )
