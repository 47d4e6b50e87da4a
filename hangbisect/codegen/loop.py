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
    wait = [f"if repeat % {loop.wait_every} == 0:", *indented(context.sync)]
    on_a_gpu = [*(context.sync if loop.wait_every == 1 else wait), *_GPU_MEMORY]
    end = [f"if perf_counter() - started > {loop.seconds:g}:", "    break"]
    body = [*lines, *(on_a_gpu if context.sync else []), *end]
    return [f"for repeat in range(1, {loop.times:_} + 1):", *indented(body)]
