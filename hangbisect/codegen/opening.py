"""How every script begins: its title, what it changes about its process, its flags and the setup file."""

import ast
import re
from dataclasses import dataclass

from hangbisect.codegen import sealed
from hangbisect.model.case import Case
from hangbisect.model.flags import MIOPEN_CHANNELS_LAST, is_selector
from hangbisect.ops.catalogue import rocm_libraries
from hangbisect.ops.source import phase
from hangbisect.ops.spec import ScriptContext
from hangbisect.under_test.common.secrets import names_in, placeholder

# The loader and the interpreter read these before a script can set them.
_READ_AT_EXEC = re.compile(r"LD_|PYTHON|MALLOC_|GLIBC_")
_PROCESS_SETTINGS = """\
import faulthandler, resource

faulthandler.enable()  # SIGABRT then prints the stack
# Under any other limit, ROCm spends minutes on a core dump, and aborts where it would have raised.
resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
"""
_ON_WINDOWS = """\
import atexit, contextlib, faulthandler, os, sys

faulthandler.enable()  # a crash then prints the stack
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))  # an embedded Python leaves it out


@atexit.register
def wait_for_the_gpu():  # or the process may hang as it exits
    with contextlib.suppress(Exception):
        if sys.modules["torch"].cuda.is_initialized():
            sys.modules["torch"].cuda.synchronize()

"""


@dataclass(frozen=True)
class Script:
    """A script's text, split into its opening and its work."""

    opening: str  # up to the end of the setup file. A process that is shared by cases runs it only once
    work: str
    short: str = ""  # the short repro, if that is what the work runs

    @property
    def text(self) -> str:
        return f"{self.opening}\n{self.work}"


def preamble(title: str, case: Case, context: ScriptContext) -> list[str]:
    """Return the lines that come before torch is imported."""
    future = sorted(split_setup(context.setup or "")[0])
    written = {name: value for name, value in case.env.items() if not _is_inherited(name, value)}
    flags = [f"os.environ[{name!r}] = {sealed.literal(value)}" for name, value in written.items()]
    flags += [
        f"# {name} was set too. Its value is private: set it yourself." for name in case.env if name not in written
    ]
    flags += [f"os.environ.pop({name!r}, None)" for name in context.unset if name not in case.env]
    if sends_channels_last_to_miopen(case, context):
        flags.append(f"os.environ[{MIOPEN_CHANNELS_LAST!r}] = '1'  # or MIOpen is given a contiguous copy")
    if any(map(_READ_AT_EXEC.match, (*case.env, *context.unset))):
        again = "    os.execv(sys.executable, [sys.executable, *sys.argv])  # some flags are read at start-up"
        if context.is_windows:
            again = (
                "    sys.exit(__import__('subprocess').call([sys.executable, *sys.argv]))  # flags read at start-up"
            )
        flags = ["import sys", "before = dict(os.environ)", *flags, "if os.environ != before:", again]
    return [
        f"# {title!a}".replace("'", ""),
        *future,
        _ON_WINDOWS if context.is_windows else _PROCESS_SETTINGS,
        *sealed.helper_for(written, case.choices, case.params.get("command"), context.setup),
        *(["import os", "", *flags] if flags else []),
        "",
    ]


def plain_flags(case: Case, context: ScriptContext) -> list[str]:
    """Return the lines that set the case's flags in a short repro.

    A flag that a script cannot set gets a comment.
    """
    env = {**case.env, **({MIOPEN_CHANNELS_LAST: "1"} if sends_channels_last_to_miopen(case, context) else {})}
    private = [name for name, value in env.items() if names_in(value)]
    outside = [name for name in env if name in private or _READ_AT_EXEC.match(name)]
    flags = [f"os.environ[{name!r}] = {value!a}" for name, value in env.items() if name not in outside]
    return [
        *(f"# Run it with {name}{' set' if name in private else f'={env[name]!a}'}" for name in outside),
        *(["import os", *flags] if flags else []),
    ]


def _is_inherited(name: str, value: str) -> bool:
    """Return whether the flag's value is a secret, which the script has to inherit from the environment."""
    return value == placeholder(name) or (is_selector(name) and bool(names_in(value)))


def sends_channels_last_to_miopen(case: Case, context: ScriptContext) -> bool:
    """Return whether the script must set MIOpen's channels-last flag.

    It must for a channels-last MIOpen op on ROCm, unless the case sets that flag or it is explicitly unset.
    """
    is_undecided = MIOPEN_CHANNELS_LAST not in (*case.env, *context.unset)
    is_channels_last = any(
        "MIOpen" in rocm_libraries(part) and part.choices.get("layout") == "channels-last" for part in case.parts
    )
    return context.backend == "rocm" and is_channels_last and is_undecided


def setup_lines(context: ScriptContext) -> list[str]:
    """Return the user's setup file under its own phase, or nothing if there is none."""
    if context.setup is None:
        return []
    return ["", phase("setup"), split_setup(context.setup)[1].strip("\n"), "# End of the setup file.", ""]


def split_setup(setup: str) -> tuple[list[str], str]:
    """Return the setup's `__future__` imports, which are legal only at the top of a script, and the rest."""
    if names_in(setup):
        return [], sealed.executed(setup)
    if "__future__" not in setup:
        return [], setup
    lines = setup.split("\n")
    futures = [n for n in ast.parse(setup).body if isinstance(n, ast.ImportFrom) and n.module == "__future__"]
    for node in reversed(futures):
        del lines[node.lineno - 1 : node.end_lineno]
    return list(map(ast.unparse, futures)), "\n".join(lines)
