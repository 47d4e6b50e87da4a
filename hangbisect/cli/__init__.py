"""The command line: options in, one call, tables and progress out. Only this package prints or knows Typer."""

from hangbisect.cli.app import main

__all__ = ["main"]
