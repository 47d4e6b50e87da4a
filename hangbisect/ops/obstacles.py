"""Finds reasons why a machine cannot run a case, without running it."""

from hangbisect.model.case import Case
from hangbisect.model.machine import Machine
from hangbisect.model.outcome import Outcome
from hangbisect.ops import catalogue


def obstacle(case: Case, machine: Machine) -> Outcome | None:
    """Return `unsupported` or `oom` if the machine cannot run the case, and None if it may."""
    on_cpu = machine.backend == "cpu"
    if on_cpu and (part := catalogue.needs_gpu(case)):
        return Outcome("unsupported", message=f"{part} needs a GPU")
    device, host = catalogue.memory(case)
    needs = [(device + host, machine.memory, "the machine")]
    if not on_cpu:
        needs = [(device, machine.gpu_memory, "the GPU"), (host, machine.memory, "the machine")]
    for needed, there, place in needs:
        if there and needed > there:
            return Outcome(
                "oom", message=f"needs {needed / 2**30:.3g} GiB of memory, and {place} has {there / 2**30:.3g}"
            )
    return None
