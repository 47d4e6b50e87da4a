"""Cases that run the user's own code: a command, a `.py` file or a function."""

import re
import textwrap
from collections.abc import Mapping, Sequence

from hangbisect.codegen.bundle import needed_by
from hangbisect.codegen.opening import Script, preamble, setup_lines
from hangbisect.codegen.sealed import literal
from hangbisect.model.case import Case
from hangbisect.model.errors import UsageError
from hangbisect.ops.shapes import LARGEST_SIZE
from hangbisect.ops.source import phase
from hangbisect.ops.spec import ScriptContext

RUN = "run"
FUNCTION = "function"
PLACEHOLDER = re.compile(r"\{(\w+)\}")

_STACKS_IN_ANY_PYTHON = 'import os\nos.environ["PYTHONFAULTHANDLER"] = "1"  # for any Python below\n'

_COMMAND = """\
import os, signal, sys
command = {argv}
for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(ignored, signal.SIG_DFL)
print("[phase] op", flush=True)
try:
    os.execvp(command[0], command)
except OSError as error:
    print("cannot start", command[0] + ":", error.strerror, file=sys.stderr)
    sys.exit(125)
"""

_COMMAND_ON_WINDOWS = """\
import ctypes, os, subprocess, sys
command = {argv}
print("[phase] op", flush=True)
try:
    line = windows_command_line(command, os.environ)
    status = subprocess.run(line, input=keys_for(command), close_fds=False).returncode
except OSError as error:
    print("cannot start", command[0] + ":", error.strerror, file=sys.stderr)
    sys.exit(125)
sys.exit(ctypes.c_int(status).value)
"""

# Importing torch here would come before any flags that the user's code sets for it.
_TIMED_IMPORT = """\
def announce_import(during):
    \"\"\"Give `import torch` a phase of its own, whenever it comes.\"\"\"
    import builtins, sys
    real = builtins.__import__

    def first_import(name, *args, **kwargs):
        if name.partition(".")[0] != "torch":
            return real(name, *args, **kwargs)
        builtins.__import__ = real
        print("[phase] import", flush=True)
        try:
            return real(name, *args, **kwargs)
        finally:
            print("[phase]", during[0], flush=True)

    if "torch" not in sys.modules:
        builtins.__import__ = first_import


hangbisect_phase = ["setup"]
announce_import(hangbisect_phase)
"""

_FILE = """\
import os, runpy, sys
sys.argv = {argv}
sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
os.stat(sys.argv[0])
hangbisect_phase[0] = "op"
print("[phase] op", flush=True)
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as leaving:
    if leaving.code:
        raise
print("[phase] exit", flush=True)
"""

_FUNCTION = """\
import base64, sys
from multiprocess.reduction import ForkingPickler
path, pickled = ForkingPickler.loads(base64.b64decode(
{payload}
))
sys.path[:0] = path
function, values = ForkingPickler.loads(pickled)
hangbisect_phase[0] = "op"
print("[phase] op", flush=True)
function(**{dims}, **{{name: values[name][text] for name, text in {choices}.items()}})
print("[phase] exit", flush=True)
"""


def user_case(
    op: str,
    dims: Mapping[str, int | tuple[int, int]],
    choices: Mapping[str, Sequence[str]],
    **params: object,
) -> Case:
    """Make a case of the user's code.

    A dim is a size or (minimum, size), and a choice starts at its first value.
    """
    ranges = {name: size if isinstance(size, tuple) else (min(1, size), size) for name, size in dims.items()}
    for name in (*dims, *choices):
        if not name.isidentifier():
            raise UsageError(f"{name!r} cannot name a dim or a choice: use letters, digits and underscores")
    for name, (floor, start) in ranges.items():
        if not (isinstance(start, int) and isinstance(floor, int) and 1 <= floor <= start <= LARGEST_SIZE):
            raise UsageError(f"dim {name} must be whole numbers with 1 <= floor <= start, not {floor}..{start}")
    if both := dims.keys() & choices.keys():
        raise UsageError(f"{min(both)} is both a dim and a choice")
    if empty := [name for name, values in choices.items() if not values or isinstance(values, str)]:
        raise UsageError(f"choice {empty[0]} needs a list of values")
    params["floors"] = {name: floor for name, (floor, _) in ranges.items() if floor > 1}
    params["alternatives"] = {name: list(values) for name, values in choices.items()}
    starts = {name: start for name, (_, start) in ranges.items()}
    firsts = {name: values[0] for name, values in choices.items()}
    return Case(op, starts, firsts, {}, {name: value for name, value in params.items() if value})


def command_line(case: Case) -> list[str]:
    """Return the command with the case's values filled in.

    One pass is made, so no value is taken for a placeholder.
    """
    values = {**case.dims, **case.choices}
    return [
        PLACEHOLDER.sub(lambda name: str(values.get(name[1], name[0])), word) for word in case.params["command"]
    ]


def is_python(case: Case) -> bool:
    """Return whether the user's code runs inside the script's own process, as a function or a `.py` file does."""
    return case.op == FUNCTION or (case.op == RUN and case.params["command"][0].endswith(".py"))


def render_command(case: Case, context: ScriptContext) -> Script:
    """Return the script that runs the user's command or `.py` file."""
    argv = literal(command_line(case))
    if context.is_windows and not is_python(case):
        imports, definitions = needed_by("windows_command_line, keys_for")
        work = "\n\n".join(["\n".join(imports), *definitions, _COMMAND_ON_WINDOWS.format(argv=argv)])
    else:
        work = (_FILE if is_python(case) else _COMMAND).format(argv=argv)
    return Script(_opening("A command. Written by hangbisect.", case, context), work)


def render_function(case: Case, context: ScriptContext) -> Script:
    """Return the script that unpickles the user's function and calls it."""
    payload = "\n".join(f'    "{row}"' for row in textwrap.wrap(context.function or "", 100))
    work = _FUNCTION.format(payload=payload, dims=ascii(case.dims), choices=literal(case.choices))
    return Script(_opening("A function, pickled by multiprocess. Written by hangbisect.", case, context), work)


def _opening(title: str, case: Case, context: ScriptContext) -> str:
    start = [_TIMED_IMPORT, phase("setup")] if is_python(case) else [_STACKS_IN_ANY_PYTHON]
    return "\n".join([*preamble(title, case, context), *start, *setup_lines(context)])
