"""Where the search may go from a case on a machine: its floors, and the cures to try."""

from hangbisect.case import Case, Change
from hangbisect.machine import flags, switches
from hangbisect.machine.facts import Machine
from hangbisect.ops import catalogue, spec
from hangbisect.ops.naming import op_name
from hangbisect.probing.obstacles import obstacle
from hangbisect.scripts.kinds import kind_of
from hangbisect.search.space import Space
from hangbisect.settings import Settings


def space_of(start: Case, machine: Machine, settings: Settings) -> Space:
    varied = [name for name in start.env if name not in settings.keep and not flags.is_selector(name)]
    unsets = [Change({name: None}, {}) for name in varied]
    named = [Change({name: value}, {}) for name, value in settings.flags]
    catalogued = [c for c in flags.remedies(machine) if not set(c.env) & set(settings.keep) and c not in named]
    choices, simplifications = _choice_changes(start)
    resets = [Change({}, {}, {name: None}) for name in start.switches]
    names = " ".join(op_name(part) for part in start.parts if part.op in catalogue.OPS)
    switched = switches.remedies(machine.backend, names)
    streams_may_wait = settings.setup is not None or kind_of(start).streams_may_wait
    return Space(
        floors=catalogue.floors(start),
        valid=lambda case: not catalogue.objection(case) and not obstacle(case, machine),
        remedies=(*choices, *named, *unsets, *resets, *switched, *catalogued),
        long_shots=tuple(catalogued),
        double_edged=tuple(c for c in catalogued if streams_may_wait and flags.SERIALISING & c.env.keys()),
        extras=(*unsets, *resets, *simplifications),
    )


def _choice_changes(start: Case) -> tuple[list[Change], list[Change]]:
    """The other values of each choice, and the defaults of those that only complicate a case."""
    values: dict[str, list[str]] = start.alternatives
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
    others = [Change({}, {name: value}) for name in values for value in values[name]]
    return others, [Change({}, {name: value}) for name, value in defaults.items()]
