"""Where the search may go from a case on a machine: floors, cures to try, and what cannot run."""

from hangbisect.case import Case, Change
from hangbisect.machine import flags
from hangbisect.machine.facts import Machine
from hangbisect.ops import catalogue, spec
from hangbisect.outcome import Outcome
from hangbisect.scripts.kinds import kind_of
from hangbisect.search.space import Space
from hangbisect.settings import Settings


def obstacle(case: Case, machine: Machine) -> Outcome | None:
    """Why the case cannot be tested here, where that is known without running it."""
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


def space_of(start: Case, machine: Machine, settings: Settings, *, choices_matter: bool = True) -> Space:
    varied = [name for name in start.env if name not in settings.keep and not flags.is_selector(name)]
    unsets = [Change({name: None}, {}) for name in varied]
    named = [Change({name: value}, {}) for name, value in settings.flags]
    catalogued = [c for c in flags.remedies(machine) if not set(c.env) & set(settings.keep) and c not in named]
    switches, simplifications = _choice_changes(start) if choices_matter else ([], [])
    # None of our own ops has one stream wait for another.
    users_code = settings.setup is not None or kind_of(start).judged_by_exit_code
    return Space(
        floors=start.params.get("floors", {}),
        valid=lambda case: not catalogue.objection(case) and not obstacle(case, machine),
        remedies=(*switches, *named, *unsets, *catalogued),
        long_shots=tuple(catalogued),
        double_edged=tuple(c for c in catalogued if users_code and flags.SERIALISING & c.env.keys()),
        extras=(*unsets, *simplifications),
    )


def _choice_changes(start: Case) -> tuple[list[Change], list[Change]]:
    """The other values of each choice, and the defaults of those that only complicate a case."""
    values: dict[str, list[str]] = dict(start.params.get("alternatives", {}))
    defaults = {}
    ops = [catalogue.OPS[part.op] for part in start.parts if part.op in catalogue.OPS]
    for choice in catalogue.choices_of(ops[0]) if ops else ():
        if not all(choice in catalogue.choices_of(op) for op in ops):
            continue
        if choice.extra:
            defaults[choice.name] = choice.values[0]
        # Another way to lay out or make the inputs may be a cure. More work, such as a backward pass, is not.
        more_work = choice.extra and choice.values == spec.SWITCH
        values[choice.name] = list(choice.values[: 1 if more_work else 2 if choice.extra else None])
    switches = [Change({}, {name: value}) for name in values for value in values[name]]
    return switches, [Change({}, {name: value}) for name, value in defaults.items()]
