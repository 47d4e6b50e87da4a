"""What `attach` and `watch` share: turning an observation of running processes into a result."""

from collections.abc import Sequence

from msgspec.structs import replace

from hangbisect.commands.steps.draft import ResultDraft
from hangbisect.diagnosis import stuck_queues
from hangbisect.diagnosis.live_verdict import LiveVerdict
from hangbisect.model.machine import Machine
from hangbisect.model.results import Trace
from hangbisect.readers import toml_list
from hangbisect.store import folder
from hangbisect.under_test.common.protocol import Observed

_OF_TORCH = ("torch", "torch_git", "rocm", "rocm_release", "cuda")


def as_the_processes_have_it(system: Machine, look: Observed | None) -> Machine:
    """Return the machine with the observed processes' torch and flags, and without the supervisor's own Python."""
    theirs = {name: look.torch.get(name) if look else None for name in _OF_TORCH}
    machine = replace(system, **theirs, python=None, flags=look.env if look else system.flags)
    if look and look.motion:
        has_a_gpu = any(one.has_a_gpu for one in look.motion) or (look.snapshot.gpu and look.snapshot.gpu.queues)
        machine = replace(machine, device="cuda" if has_a_gpu else "cpu")
    if machine.torch == system.torch:
        return machine
    return replace(machine, packages={}, rocblas_targets=(), installation=None)


def show(draft: ResultDraft, verdict: LiveVerdict, look: Observed, notes: Sequence[str] = ()) -> None:
    """Put the verdict in the draft, and write the stuck kernels as a shape list.

    `look` is from the verdict's machine.
    """
    stall, is_stuck = verdict.stall, verdict.stall.state == "stuck"
    draft.trace = trace = Trace(
        program=draft.run.job.program,
        verdict="hang" if is_stuck else "pass",
        message=f"no progress in {stall.silent_for:.0f} s" if is_stuck else f"seen for {look.seconds:.0f} s",
        stall=stall,
        kernel_log=look.kernel_log,
        notes=(*verdict.notes, *notes),
    )
    if is_stuck and (entries := stuck_queues.entries(stall.gpu)):
        shapes = draft.path / "shapes.toml"
        folder.write(shapes, toml_list.render(entries, "The products that were the oldest unfinished kernels."))
        draft.trace = replace(trace, shapes=str(shapes), distinct_cases=len(entries))
