"""The options that commands share."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import typer

from hangbisect.ops import spec

Values = Mapping[str, Any]
Parameter = inspect.Parameter
# The prefix for the name of an op's own option, which could be a keyword (`async`) or the name of a setting.
OWN = "case_"


def option(name: str, kind: Any, flag: str, help: str, metavar: str | None = None, **more: Any) -> Parameter:
    """Declare an option that is None unless it is given, so that every default lives in one place."""
    info = typer.Option(flag, help=help, metavar=metavar, show_default=False, **more)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, info])


def argument(name: str, kind: Any, metavar: str, help: str, **more: Any) -> Parameter:
    # Hidden, and described in the command's own text, since Typer's list of arguments would show its Python type.
    info = typer.Argument(metavar=metavar, help=help, hidden=True, **more)
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=Annotated[kind, info])


def completing(words: Sequence[str]) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        return [word for word in words if word.startswith(incomplete)]

    return complete


def is_switch(given: spec.Dim | spec.Choice | spec.Param) -> bool:
    if isinstance(given, spec.Choice):
        return set(given.values) == set(spec.SWITCH)
    return given.default in spec.SWITCH


def op_option(given: spec.Dim | spec.Choice | spec.Param, *, with_default: bool = True) -> Parameter:
    name, flag = OWN + given.name, "--" + given.name.replace("_", "-")
    default = given.values[0] if isinstance(given, spec.Choice) else given.default
    help = f"{given.help}." + (f" Default: {default}." if default is not None and with_default else "")
    if is_switch(given):
        return option(name, bool, f"{flag}/--no-{given.name}", help)
    if isinstance(given, spec.Choice):
        return option(name, str, flag, help, "|".join(given.values), autocompletion=completing(given.values))
    return option(name, str, flag, help, "N")


PROBING = (
    option(
        "device", str, "--device", "cpu, cuda or cuda:N. Default: the GPU, or the CPU if there is none.", "DEVICE"
    ),
    option("timeout", float, "--timeout", "Seconds after which a case has hung. Default: 30.", "S"),
    option(
        "startup_timeout",
        float,
        "--startup-timeout",
        "Seconds for start-up. Default: 4 timeouts, at least 20 (Windows: 90).",
        "S",
    ),
    option("env", list[str], "--env", "A flag of the starting case. It is also tried unset.", "NAME=VALUE"),
    option("python", str, "--python", "The interpreter or venv under test. Default: our own.", "PATH"),
    option("setup", str, "--setup", "Python to run before every case. It goes into the repro.", "FILE"),
    option("cold", bool, "--cold", "Start a new Python for every probe."),
    option("no_spares", bool, "--no-spares", "Start no process before its case is due."),
    option("tries", int, "--tries", "Runs of the start before it counts as a pass. Default: 1.", "N"),
)
LAUNCHER = option("launchers", list[str], "--launcher", "What to start Python behind, such as 'ssh box'.", "PREFIX")
CHECK = option("check", bool, "--check", "Compare each result with a float64 reference on the CPU.")
SLOW_AFTER = option("slow_after", float, "--slow-after", "A case that takes longer than this is slow.", "S")
CONTROL = option("control", str, "--control", "A shell command that passes while the device is well.", "CMD")
ASSUME = option("assume_hangs", bool, "--assume-hangs", "Do not run the start: it is known to fail.")
SEARCHING = (
    option("flags", list[str], "--flag", "One more setting to try as a cure.", "NAME=VALUE"),
    option("keep", list[str], "--keep", "A flag that is never varied.", "NAME"),
    option("hang_cost", float, "--hang-cost", "What a failure costs, in passes. Default: measured.", "R"),
    option("no_confirm", bool, "--no-confirm", "Do not run the repro at the end."),
    option("no_shrink", bool, "--no-shrink", "Give a verdict only."),
)
REUSE = option(
    "reuse_process",
    bool,
    "--reuse-process",
    "Run the cases that should pass in one process. Claims are checked afresh.",
)
SOAK = option("soak", float, "--soak", "Repeat each case that passes for this long, in one process.", "S")
SOAK_REPLAY = option("soak", float, "--soak", "The time for all loops of a replay. Default: 1800.", "S")
TRACING = (
    option("stall_after", float, "--stall-after", "S seconds in which no process ends an op is a hang.", "S"),
    option("stop_after", float, "--stop-after", "A program that has not ended after S seconds is a hang.", "S"),
    option("check", bool, "--check", "Find the first op whose result is wrong, a NaN or an infinity."),
    option(
        "save_inputs",
        bool,
        "--save-inputs",
        "If shapes do not show it, run the program again and shrink the op's data.",
    ),
)
BUDGETS = (
    option("max_hangs", int, "--max-hangs", "Stop after this many failures, with the best so far.", "N"),
    option("max_time", float, "--max-time", "Start no probe after this many seconds.", "S"),
    option("recover", str, "--recover", "A shell command to run here if the device stays bad.", "CMD"),
    option("recover_timeout", float, "--recover-timeout", "Seconds to wait for a bad device. Default: 60.", "S"),
)
MAX_RUNS = option("max_runs", int, "--max-runs", "The most runs of the program under fix. Default: 12.", "N")
OUT = option("out", str, "--out", "The run's folder. Default: a new one under ./hangbisect-runs/.", "DIR")
FORMS = ("rocm", "pytorch")
OUTPUT = (
    option("json", bool, "--json", "Print the result as JSON."),
    option("junit", str, "--junit", "Also write JUnit XML to this file.", "FILE"),
    option(
        "form",
        str,
        "--format",
        "The issue form of report.md. Default: rocm.",
        "|".join(FORMS),
        autocompletion=completing(FORMS),
    ),
    option("plot", bool, "--plot", "Draw the probes in plot.png (needs the plot extra)."),
)
