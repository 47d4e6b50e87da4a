"""Renders an op's case, or a sequence of them, as a script."""

from collections.abc import Sequence
from dataclasses import replace

from hangbisect.codegen import short_repro, verification
from hangbisect.codegen.loop import MARKER, looped
from hangbisect.codegen.opening import Script, preamble, setup_lines
from hangbisect.codegen.value_check import check_lines, checks_definition
from hangbisect.model import switches
from hangbisect.model.case import Case, Loop
from hangbisect.ops.catalogue import OPS, is_fed
from hangbisect.ops.naming import steps_label
from hangbisect.ops.source import indented, phase
from hangbisect.ops.spec import Body, ScriptContext


def render(case: Case, context: ScriptContext) -> Script:
    """Return the script that runs the case, announces each phase, and needs only torch."""
    if short_repro.SHORT in case.params:
        return short_repro.render(case, context)
    functions: list[str] = []
    verifying = verification.is_asked_for(case)
    if verifying:
        context = replace(context, check=True)
    if case.steps and case.loop:
        context = replace(context, check=False)
        functions, work = _cycle(case, case.loop, context)
    elif case.steps:
        work = []
        for number, step in enumerate(case.steps, 1):
            fed = is_fed(case, number)
            lines = _work(step, context, fed=fed)
            call = f"step_{number}({'device, y' if fed else 'device'})"
            if is_fed(case, number + 1):
                lines.append("return y")
                call = f"y = {call}"
            functions += [f"def step_{number}({'device, x' if fed else 'device'}):", *indented(lines), "", ""]
            work += [f'print("[step] {number}", flush=True)', call]
    elif verifying:
        work = _work(verification.warmed_up(case), context)
    else:
        work = _work(case, context)
    device = [f'device = torch.device("{context.device}")']
    start = ["torch.cuda.set_device(device)", *context.sync] if context.sync else []
    main = [
        phase("init"),
        *switches.statements(case.switches),
        *(verification.IMPORT if verification.WORKAROUND in case.files else []),
        *device,
        *start,
        "torch.manual_seed(0)",
        "",
        *work,
        phase("exit"),
    ]
    opening = [
        *preamble(f"{steps_label(case)}. Written by hangbisect; it needs only torch.", case, context),
        phase("import"),
        "import torch",
        *setup_lines(context),
    ]
    # The work goes in a function, so that none of our names replaces one from the setup file.
    functions += ["def repro():", *indented(main), "", ""]
    checks = checks_definition(functions) if context.check else []
    lines = ["from time import perf_counter", "", "", *functions, *checks, "repro()"]
    return Script("\n".join(opening), "\n".join(lines) + "\n")


def _cycle(case: Case, loop: Loop, context: ScriptContext) -> tuple[list[str], list[str]]:
    """Return source for a generator per step, which keeps its inputs, and the lines that run them in turn."""
    functions = []
    for number, step in enumerate(case.steps, 1):
        again = [line for lines in OPS[step.op].body(step, context).all_stages(step).values() for line in lines]
        lines = [*_work(step, context), "while True:", "    yield", *indented(again)]
        functions += [f"def step_{number}(device):", *indented(lines), "", ""]
    wait = context.sync if loop.wait_every == 1 else []
    return functions, [
        f"steps = [{', '.join(f'step_{number}(device)' for number in range(1, len(case.steps) + 1))}]",
        "for number, step in enumerate(steps, 1):",
        *indented(['print("[step]", number, flush=True)', "next(step)"]),
        "",
        phase("op"),
        "started = perf_counter()",
        *looped(["for step in steps:", *indented([MARKER, "next(step)", *wait])], loop, context),
        *context.sync,
    ]


def _work(case: Case, context: ScriptContext, fed: bool = False) -> list[str]:
    """Return the lines that make one op's inputs, run it, time it and check it."""
    op = OPS[case.op]
    body = op.body(case, context)
    # A step that takes the previous output as `x` skips making it. Not under --check, which needs values of known
    # size.
    alloc = body.alloc[1:] if fed and not context.check else body.alloc
    warmup = case.params.get("warmup", 0)
    lines = [phase("alloc"), *alloc, *context.sync, ""]
    if warmup:
        lines += [*_run(case, body, warmup), phase("sync"), *context.sync]
    run = _run(case, body, case.dims.get("repeat", 1))
    seconds = "(perf_counter() - started) / repeat" if case.loop else "perf_counter() - started"
    lines += [
        "started = perf_counter()",
        *(looped([MARKER, *run], case.loop, context) if case.loop else run),
        phase("sync"),
        *context.sync,
        f'print("[seconds]", {seconds}, flush=True)',
        "",
        phase("follow-up"),
        "(torch.ones(8, device=device) + 1).sum().item()  # a GPU reports its errors late",
    ]
    checks = list(body.verify)
    if context.check and body.reference:
        checks += check_lines(case, body.reference, op.flops(case), bool(context.sync))
    if verification.is_asked_for(case):
        checks = verification.with_gradients(checks, case, body, context)
    return lines + checks


def _run(case: Case, body: Body, times: int) -> Sequence[str]:
    """Return the op's stages, each under its phase, in a loop if they run more than once."""
    stages = body.all_stages(case)

    def repeated(lines: Sequence[str]) -> Sequence[str]:
        return lines if times == 1 else [f"for _ in range({times}):", *indented(lines)]

    if len(stages) == 1:  # printing in the loop would be timed with a short op
        ((name, lines),) = stages.items()
        return [phase(name), *repeated(lines)]
    return repeated([line for name, lines in stages.items() for line in (phase(name), *lines)])
