"""The lines that repeat a case in its process, and report how far they have got."""

from collections.abc import Sequence

from hangbisect.model.case import Loop
from hangbisect.ops.source import indented
from hangbisect.ops.spec import ScriptContext

# The supervisor gives the op's whole deadline to what follows this line.
MARKER = 'print("[repeat]", repeat, flush=True)'
_GPU_MEMORY = [
    "if repeat % 100 == 2:",
    "    free, total = torch.cuda.mem_get_info()",
    '    print("[gpu memory]", total - free)',
]


def looped(lines: Sequence[str], loop: Loop, context: ScriptContext) -> list[str]:
    """Return `lines` wrapped in the loop.

    They must print `MARKER`, and the script must have set `started` to the time.
    """
    end = [f"if perf_counter() - started > {loop.seconds:g}:", "    break"]
    body = [*lines, *waits_of(loop, context), *(_GPU_MEMORY if context.sync else []), *end]
    return [f"for repeat in range(1, {loop.times:_} + 1):", *indented(body)]


def waits_of(loop: Loop, context: ScriptContext) -> Sequence[str]:
    """Return the lines by which a repeat waits for the GPU, as often as the loop says. A CPU has none."""
    if not context.sync or loop.wait_every == 1:
        return context.sync
    return [f"if repeat % {loop.wait_every} == 0:", *indented(context.sync)]
