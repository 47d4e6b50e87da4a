"""Builds the search space of a case on a machine: its minimum sizes, and the cures to try."""

from hangbisect.codegen.kinds import kind_of
from hangbisect.model import flags, switches
from hangbisect.model.case import Case, Change
from hangbisect.model.machine import Machine
from hangbisect.model.settings import Settings
from hangbisect.ops import catalogue, spec
from hangbisect.ops.naming import op_name
from hangbisect.ops.obstacles import obstacle
from hangbisect.search.space import Space

# A CPU makes random inputs so slowly that more than this would look like a hang.
_MOST_BYTES_TO_COPY = 2**30


def space_of(start: Case, machine: Machine, settings: Settings) -> Space:
    machine = machine.under(start.env)
    varied = [name for name in flags.worth_unsetting(start.env, machine) if name not in settings.keep]
    unsets = [Change({name: None}, {}) for name in varied]
    named = [Change({name: value}, {}) for name, value in settings.flags]

    def unnamed(changes: list[Change]) -> tuple[Change, ...]:
        return tuple(c for c in changes if not set(c.env) & set(settings.keep) and c not in named)

    names = " ".join(op_name(part) for part in start.parts if part.op in catalogue.OPS)
    streams_may_wait = kind_of(start).streams_may_wait
    catalogued = unnamed(flags.remedies(machine, None if streams_may_wait else names))
    choices, simplifications = _choice_changes(start)
    resets = [Change({}, {}, {name: None}) for name in start.switches]
    switched = switches.remedies(machine.backend, names)
    may_harm = flags.EXPERIMENTAL | flags.SERIALISING if streams_may_wait else flags.EXPERIMENTAL
    if machine.backend == "rocm":
        choices = [_reaching_miopen(choice, start, settings) for choice in choices]
    return Space(
        floors=catalogue.floors(start),
        valid=lambda case: not catalogue.objection(case) and not obstacle(case, machine),
        remedies=(*choices, *named, *unsets, *resets, *switched, *catalogued),
        long_shots=catalogued,
        asked_for=(*named, *(choices if start.alternatives else ())),
        is_risky=lambda remedy: remedy in catalogued and not may_harm.isdisjoint(remedy.env),
        last_resorts=unnamed(flags.last_resorts(machine, names)),
        extras=(*unsets, *resets, *simplifications),
    )


def _reaching_miopen(choice: Change, start: Case, settings: Settings) -> Change:
    """Add MIOpen's flag to a change to channels-last, since a cure must name all that a program would need."""
    is_new = choice.choices == {"layout": "channels-last"} and start.choices.get("layout") != "channels-last"
    if is_new and flags.MIOPEN_CHANNELS_LAST not in settings.keep:
        return Change({flags.MIOPEN_CHANNELS_LAST: "1"}, choice.choices)
    return choice


def _choice_changes(start: Case) -> tuple[list[Change], list[Change]]:
    """Return two lists of changes: the values to try for each choice, and a reset for each `extra` choice."""
    values: dict[str, list[str]] = start.alternatives
    defaults = {}
    ops = [catalogue.OPS[part.op] for part in start.parts if part.op in catalogue.OPS]
    for choice in catalogue.choices_of(ops[0]) if ops else ():
        if not all(choice in catalogue.choices_of(op) for op in ops):
            continue
        if choice.extra:
            defaults[choice.name] = choice.values[0]
        # Another way to lay out or make the inputs may be a cure. More work, such as a backward pass, is not.
        is_slow_to_copy = choice is spec.INPUTS and sum(catalogue.memory(start)) > _MOST_BYTES_TO_COPY
        more_work = is_slow_to_copy or (choice.extra and choice.values == spec.SWITCH)
        values[choice.name] = list(choice.values[: 1 if more_work else 2 if choice.extra else None])
    others = [Change({}, {name: value}) for name in values for value in values[name]]
    return others, [Change({}, {name: value}) for name, value in defaults.items()]
