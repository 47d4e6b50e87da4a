"""The entry point. It loads no more than `--help` and shell completion need."""

import os
import sys
from typing import Annotated

import typer

from hangbisect.cli import declarations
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
    """Find why a PyTorch program hangs or goes wrong, get it running again, and write the bug report.

    \b
    Examples: hangbisect fix -- python app.py
              hangbisect linear 3840x2560 --dtype fp16

    Exit codes: 0 all passed, 1 a failure was found, 2 bad usage or input, 3 the device is wedged (resume
    later), 125 nothing could be tested, 130 interrupted.
    """


def main() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # it is closed, and the next file to be opened would take its place
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    layout = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
    # Declaring the options of all the commands would take a third of the time that --help may take.
    chosen = [command for command in declarations.ALL if [command.name] == sys.argv[1:2]]
    parser(chosen or declarations.ALL, _act, callback=_root, no_args_is_help=True, context_settings=layout)(
        prog_name="hangbisect", windows_expand_args=False
    )
