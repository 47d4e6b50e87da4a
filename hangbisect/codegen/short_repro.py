"""A repro of about ten lines, as a person would write it, and the script that runs just those lines."""

import re
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from hangbisect.codegen.loop import MARKER, waits_of
from hangbisect.codegen.opening import Script, plain_flags, preamble, split_setup
from hangbisect.model import switches
from hangbisect.model.case import Case, Loop
from hangbisect.model.outcome import Outcome
from hangbisect.ops.catalogue import OPS, is_fed
from hangbisect.ops.source import indented, phase
from hangbisect.ops.spec import Body, ScriptContext
from hangbisect.under_test.common.protocol import ThreadStack
from hangbisect.under_test.common.secrets import names_in

SHORT = "short"  # a key of the case's params. Its value is the phase in which the case has failed
FILE_NAME = "short_repro.py"
SETUP_BEGINS, SETUP_ENDS = "# The --setup file:", "# End of the --setup file."

_MOST_LINES = 26  # not counting the setup file
_LONGEST_FORMULA = 4
_MOST_REFERENCE_VALUES = 2**26
# A frame of the script that runs the short repro, which no user has: in a stack's text, and by itself.
_RUNNERS_LINES = re.compile(r'^  File "(?:[^"]*[/\\])?repro\.py", line.*(?:\n|$)(?:    .*\n)*', re.MULTILINE)
_RUNNERS_FRAME = re.compile(r"(?:^|/)repro\.py:\d+ in ")
_RUNNER = """\
def run_announced(text, announcements):
    import ast

    for statement in ast.parse(text).body:
        said = announcements.get(statement.lineno, "")
        print(end=said, flush=True)
        try:
            exec(compile(ast.Module([statement], []), {name!r}, "exec"), globals())
        except AssertionError as error:
            if "check" in said:
                error.args = ("wrong values: " + " ".join(str(error).split()),)
            raise


SHORT_REPRO = {text!a}
run_announced(SHORT_REPRO, {announcements})
"""

# A part of the script: the phase markers to print for the supervisor, and the lines that follow them.
_Part = tuple[str, Sequence[str]]


def as_short(case: Case, failure: Outcome) -> Case:
    """Return the case whose script runs the short repro of this one."""
    return msgspec.structs.replace(case, params=case.params | {SHORT: failure.phase})


def render(case: Case, context: ScriptContext) -> Script:
    """Return a script that runs the short repro's statements in turn, and announces each phase between them.

    Its `short` is empty if the case cannot be written in a few lines.
    """
    futures, setup = split_setup(context.setup or "")
    last_lines = _check(case.parts[-1], context) if case.params[SHORT] == "check" else []
    start = [f'device = "{context.device}"', *(["torch.cuda.set_device(device)"] if context.sync else [])]
    follow_up = ["torch.ones(8, device=device).sum().item()", *_body(case.parts[-1], context).verify]
    parts: list[_Part] = [
        ("", [*futures, *plain_flags(case, context)]),
        (_marker("import"), ["import torch"]),
        (_marker("setup"), ["", SETUP_BEGINS, setup.strip("\n"), SETUP_ENDS] if setup else []),
        ("", [""]),
        (_marker("init"), [*switches.statements(case.switches), *start, "torch.manual_seed(0)"]),
        *(_looped(case, case.loop, context) if case.loop else _steps(case, context)),
        (_marker("follow-up"), follow_up if case.params[SHORT] == "follow-up" else []),
        *((_marker("check"), [line]) for line in last_lines or ()),
    ]
    if last_lines is None or names_in(context.setup) or sum(len(lines) for _, lines in parts) > _MOST_LINES:
        return Script("", "")
    text, announcements = "", {}
    for markers, lines in parts:
        for line in "\n".join(lines).split("\n") if lines else ():
            text += f"{line}\n"
            if markers and line.strip() and not line.startswith("#"):
                announcements[text.count("\n")], markers = markers, ""
    work = _RUNNER.format(name=FILE_NAME, text=text, announcements=announcements) + phase("exit") + "\n"
    return Script("\n".join(preamble(f"Runs {FILE_NAME}.", case, context)), work, text)


def without_the_runner(outcome: Outcome) -> Outcome:
    """Return the outcome of a short repro's run, less the frames of the script around it."""

    def cleaned(thread: ThreadStack) -> ThreadStack:
        return replace(thread, python=tuple(frame for frame in thread.python if not _RUNNERS_FRAME.search(frame)))

    snapshot = outcome.snapshot
    if snapshot:
        processes = (replace(one, threads=tuple(map(cleaned, one.threads))) for one in snapshot.processes)
        snapshot = replace(snapshot, processes=tuple(processes))
    return msgspec.structs.replace(outcome, stack=_RUNNERS_LINES.sub("", outcome.stack), snapshot=snapshot)


def _marker(name: str) -> str:
    return f"[phase] {name}\n"


def _body(case: Case, context: ScriptContext) -> Body:
    """Return the op's lines for a short repro: as under `--check`, unless those would need our checking code."""
    body = OPS[case.op].body(case, context)
    return OPS[case.op].body(case, replace(context, check=False)) if "value_checks" in str(body.alloc) else body


def _stages(case: Case, context: ScriptContext) -> list[_Part]:
    stages = _body(case, context).all_stages(case)
    times = case.dims.get("repeat", 1) + case.params.get("warmup", 0)
    if times == 1:
        return [(_marker(name), lines) for name, lines in stages.items()]
    lines = [line for stage in stages.values() for line in stage]
    return [(_marker(next(iter(stages))), [f"for _ in range({times}):", *indented(lines)])]


def _steps(case: Case, context: ScriptContext) -> list[_Part]:
    parts: list[_Part] = []
    for number, step in enumerate(case.parts, 1):
        alloc = list(_body(step, context).alloc)
        if is_fed(case, number) and not context.check:
            alloc[0] = "x = y"
        announced = f"[step] {number}\n{_marker('alloc')}" if case.steps else _marker("alloc")
        parts += [(announced, [""] * (number > 1) + alloc), *_stages(step, context)]
    return [*parts, (_marker("sync"), context.sync)]


def _looped(case: Case, loop: Loop, context: ScriptContext) -> list[_Part]:
    alloc: list[str] = []
    again = [MARKER]
    for number, step in enumerate(case.parts, 1):
        own = _body(step, context).alloc
        names = re.findall(r"^(\w+) = ", "\n".join(own), re.MULTILINE) if case.steps else []
        numbered = {name: f"{name}_{number}" for name in names}
        alloc += _replaced(own, numbered)
        for _, lines in _stages(step, context):
            again += _replaced(lines, numbered)
    again += waits_of(loop, context)
    # A loop that is limited only by time needs that limit here too, or it would never end if it passed.
    timed = loop.times == Loop(0).times
    alloc += ["import time", f"end = time.time() + {loop.seconds:g}"] if timed else []
    again += ["if time.time() > end:", "    break"] if timed else []
    return [
        (_marker("alloc"), alloc),
        (_marker("op"), [f"for repeat in range(1, {loop.times:_} + 1):", *indented(again)]),
    ]


def _replaced(lines: Sequence[str], names: dict[str, str]) -> list[str]:
    return [re.sub(r"(?<![\w.'\"])\w+\b(?!=)", lambda name: names.get(name[0], name[0]), line) for line in lines]


def _check(case: Case, context: ScriptContext) -> list[str] | None:
    """Return statements that compare `y` with float64 on the CPU, or None if that takes more than a few."""
    body = _body(case, context)
    reference = body.reference
    if body.changes_inputs or (
        reference and reference.groups * reference.rows * reference.row_values > _MOST_REFERENCE_VALUES
    ):
        return None
    calls = [line.strip() for lines in body.stages.values() for line in lines if " = " in line]
    # On a CPU the op may be broken in float64 too, so the reference formula is used instead.
    if reference and (len(calls) > 1 or (context.device == "cpu" and len(reference.want) <= _LONGEST_FORMULA)):
        names, got = ", ".join(reference.inputs), reference.got
        want = [
            f"{names} = {', '.join(f'{name}.cpu()' for name in reference.inputs)}",
            "some = rows = slice(None)",
            *reference.want,
        ]
    elif len(calls) == 1 and calls[0].startswith("y = "):
        made = re.findall(r"^(\w+) = (.*)", "\n".join(body.alloc), re.MULTILINE)
        on_the_cpu = {name: f"{name}.cpu(){'.double()' * ('float' in text)}" for name, text in made}
        got, want = "y", _replaced(calls, {"y": "want", "device": '"cpu"', **on_the_cpu})
    else:
        return None
    finite = [f"assert {name}.grad.isfinite().all()" for name in reference.inputs] if reference else []
    # Loose enough for TF32, and for a sum in half precision.
    tolerance = 0.01 if case.choices["dtype"] == "fp32" else 0.05
    limits = f"rtol={tolerance}, atol={tolerance}, check_device=False, check_dtype=False"
    gradients = finite if case.choices.get("backward") == "on" else []
    return [*gradients, *want, f"torch.testing.assert_close({got}, want, {limits})"]
